#include "core/base/crypto.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <pthread.h>

#include <new>
#include <tuple>

#include "core/base/descriptors.h"
#include "core/base/format.h"
#include "core/base/random.h"
#include "core/base/text.h"
#include "core/base/wire.h"

namespace towline::core {
namespace {

// NOLINTNEXTLINE(*-non-const-global-variables)
pthread_rwlock_t calls = PTHREAD_RWLOCK_INITIALIZER;

bool Hmac(Bytes key, Bytes text, Key& result) {
  return HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), Octets(text), text.size(),
              Octets(MutableBytes(result)), nullptr) != nullptr;
}

}  // namespace

void RequireMemory(bool succeeded) {
  if (succeeded) return;
  ERR_clear_error();
  throw std::bad_alloc();
}

OpenSslCall::OpenSslCall() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    // The child cannot unlock it, since its thread has another id.
    pthread_atfork([] { pthread_rwlock_wrlock(&calls); }, [] { pthread_rwlock_unlock(&calls); },
                   [] { pthread_rwlock_init(&calls, nullptr); });
  });
  pthread_rwlock_rdlock(&calls);
}

OpenSslCall::~OpenSslCall() { pthread_rwlock_unlock(&calls); }

Status StartCryptography() {
  const ForkLock lock;
  const StandardDescriptorGuard guard;  // It reads its configuration.
  // A worker may outlive the handlers that run at exit.
  Key trial{};
  if (OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1 && Hmac(Key(), Key(), trial)) {
    return {};
  }
  return OpenSslFailure(Code::kUnavailable, "OpenSSL has no HMAC-SHA-256");
}

Status OpenSslFailure(Code code, std::string_view what, int system_error) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return {code, reason == nullptr ? std::string(what) : Formatted("%s: %s", what, reason),
          system_error};
}

Key Mac(Bytes key, std::string_view label, std::initializer_list<Bytes> parts) {
  WireWriter text;
  const auto add = [&text](Bytes part) {
    text.Put(static_cast<std::uint32_t>(part.size()));
    text.PutBytes(part);
  };
  add(AsBytes(label));
  for (const Bytes part : parts) add(part);
  Key result{};
  const OpenSslCall call;
  RequireMemory(Hmac(key, text.bytes(), result));
  return result;
}

bool Matches(const Key& expected, Bytes shown) {
  return shown.size() == expected.size() &&
         CRYPTO_memcmp(expected.data(), shown.data(), shown.size()) == 0;
}

void KeyShare::Free::operator()(evp_pkey_st* key) const {
  const OpenSslCall call;
  EVP_PKEY_free(key);
}

KeyShare::KeyShare() {
  Key drawn{};
  std::ignore = DrawSecret(drawn);  // As for DrawRandom.
  const OpenSslCall call;
  private_part_.reset(
      EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, Octets(Bytes(drawn)), drawn.size()));
  std::size_t size = public_part_.size();
  RequireMemory(private_part_ != nullptr &&
                EVP_PKEY_get_raw_public_key(private_part_.get(), Octets(MutableBytes(public_part_)),
                                            &size) == 1);
}

std::optional<Key> KeyShare::AgreeWith(const Key& public_part) const {
  const OpenSslCall call;
  const std::unique_ptr<EVP_PKEY, Free> peer(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, Octets(public_part), sizeof(Key)));
  const std::unique_ptr<EVP_PKEY_CTX, void (*)(EVP_PKEY_CTX*)> exchange(
      EVP_PKEY_CTX_new(private_part_.get(), nullptr), EVP_PKEY_CTX_free);
  RequireMemory(peer != nullptr && exchange != nullptr &&
                EVP_PKEY_derive_init(exchange.get()) == 1);
  Key shared{};
  std::size_t size = shared.size();
  if (EVP_PKEY_derive_set_peer_ex(exchange.get(), peer.get(), /*validate_peer=*/0) == 1 &&
      EVP_PKEY_derive(exchange.get(), Octets(MutableBytes(shared)), &size) == 1) {
    return shared;
  }
  ERR_clear_error();
  return std::nullopt;
}

}  // namespace towline::core
