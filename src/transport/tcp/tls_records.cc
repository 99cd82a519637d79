#include "transport/tcp/tls_records.h"

#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include <algorithm>
#include <string_view>

#include "core/base/wire.h"

namespace towline::tcp {
namespace {

using core::Octets;
using core::RequireMemory;

// Every record claims to be application data of TLS 1.2. Its length follows, in network order.
constexpr std::array kHeaderStart{std::byte{23}, std::byte{3}, std::byte{3}};

constexpr std::array<std::byte, 5> KeyUpdate(bool asks) {
  return {std::byte{24}, std::byte{0}, std::byte{0}, std::byte{1}, std::byte{asks}};
}

// HKDF-Expand-Label of section 7.1, with no context.
void Expand(const core::Key& secret, std::string_view label, MutableBytes result) {
  const auto bytes = [](const char* name, Bytes value) {
    return OSSL_PARAM_construct_octet_string(name, const_cast<std::byte*>(value.data()),
                                             value.size());
  };
  int mode = EVP_KDF_HKDF_MODE_EXPAND_ONLY;
  const std::array parameters{
      OSSL_PARAM_construct_int(OSSL_KDF_PARAM_MODE, &mode),
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, const_cast<char*>("SHA256"), 0),
      bytes(OSSL_KDF_PARAM_KEY, secret),
      bytes(OSSL_KDF_PARAM_PREFIX, core::AsBytes("tls13 ")),
      bytes(OSSL_KDF_PARAM_LABEL, core::AsBytes(label)),
      OSSL_PARAM_construct_end()};
  const core::OpenSslCall call;
  EVP_KDF* const algorithm = EVP_KDF_fetch(nullptr, OSSL_KDF_NAME_TLS1_3_KDF, nullptr);
  EVP_KDF_CTX* const kdf = EVP_KDF_CTX_new(algorithm);
  const bool derived = EVP_KDF_derive(kdf, Octets(result), result.size(), parameters.data()) == 1;
  EVP_KDF_CTX_free(kdf);
  EVP_KDF_free(algorithm);
  RequireMemory(derived);
}

}  // namespace

std::optional<std::size_t> RecordProtection::RecordBytes(Bytes header) {
  const std::size_t size = kHeaderBytes + (std::to_integer<std::size_t>(header[3]) << 8) +
                           std::to_integer<std::size_t>(header[4]);
  const bool valid = std::ranges::equal(header.first(kHeaderStart.size()), kHeaderStart) &&
                     size >= kOverhead && size <= kMaxRecord;
  return valid ? std::optional(size) : std::nullopt;
}

void RecordProtection::Free::operator()(evp_cipher_ctx_st* cipher) const {
  const core::OpenSslCall call;
  EVP_CIPHER_CTX_free(cipher);
}

RecordProtection::RecordProtection(const core::Key& traffic_secret)
    : secret_(traffic_secret), cipher_(EVP_CIPHER_CTX_new()) {
  RequireMemory(cipher_ != nullptr);
  DeriveKeys();
}

RecordProtection::~RecordProtection() { OPENSSL_cleanse(secret_.data(), secret_.size()); }

void RecordProtection::DeriveKeys() {
  std::array<std::byte, 16> key{};
  Expand(secret_, "key", key);
  Expand(secret_, "iv", iv_);
  const core::OpenSslCall call;
  const int result =
      EVP_EncryptInit_ex2(cipher_.get(), EVP_aes_128_gcm(), Octets(Bytes(key)), nullptr, nullptr);
  OPENSSL_cleanse(key.data(), key.size());
  RequireMemory(result == 1);
  records_ = 0;
}

void RecordProtection::UpdateKeys() {
  Expand(secret_, "traffic upd", secret_);  // OpenSSL works on its own copy.
  DeriveKeys();
}

// The nonce is the IV with the record's number, and the header is authenticated too.
void RecordProtection::Begin(const std::byte* header, bool encrypt) {
  auto nonce = iv_;
  std::uint64_t number = records_++;
  for (auto at = nonce.rbegin(); number != 0; ++at, number >>= 8) {
    *at ^= static_cast<std::byte>(number);
  }
  int size = 0;
  RequireMemory(EVP_CipherInit_ex2(cipher_.get(), nullptr, nullptr, Octets(Bytes(nonce)),
                                   encrypt ? 1 : 0, nullptr) == 1 &&
                EVP_CipherUpdate(cipher_.get(), nullptr, &size, Octets(Bytes(header, kHeaderBytes)),
                                 kHeaderBytes) == 1);
}

std::byte* RecordProtection::Apply(Bytes from, std::byte* to) {
  int size = 0;
  RequireMemory(EVP_CipherUpdate(cipher_.get(), Octets(MutableBytes(to, from.size())), &size,
                                 Octets(from), static_cast<int>(from.size())) == 1);
  return to + from.size();
}

std::byte* RecordProtection::Seal(ContentType type, core::Gather content, std::size_t padding,
                                  std::byte* to) {
  const std::size_t length = content.size() + padding + kOverhead - kHeaderBytes;
  std::ranges::copy(kHeaderStart, to);
  to[3] = static_cast<std::byte>(length >> 8);
  to[4] = static_cast<std::byte>(length);
  Begin(to, /*encrypt=*/true);
  to += kHeaderBytes;
  while (!content.empty()) to = Apply(content.Next(), to);
  to[0] = static_cast<std::byte>(type);
  std::fill_n(to + 1, padding, std::byte{0});
  to = Apply({to, 1 + padding}, to);
  int size = 0;
  RequireMemory(EVP_CipherFinal_ex(cipher_.get(), nullptr, &size) == 1 &&
                EVP_CIPHER_CTX_ctrl(cipher_.get(), EVP_CTRL_AEAD_GET_TAG, kTagBytes, to) == 1);
  return to + kTagBytes;
}

std::byte* RecordProtection::Seal(core::Gather data, std::byte* to) {
  return Seal(ContentType::kApplicationData, data, 0, to);
}

std::byte* RecordProtection::SealPadding(std::byte* to) {
  return Seal(ContentType::kApplicationData, {}, kMaxPlaintext, to);
}

std::byte* RecordProtection::SealKeyUpdate(bool asks, std::byte* to) {
  const auto message = KeyUpdate(asks);
  to = Seal(ContentType::kHandshake, core::Gather(message), 0, to);
  UpdateKeys();
  return to;
}

std::optional<Bytes> RecordProtection::Open(MutableBytes record) {
  MutableBytes inner = record.subspan(kHeaderBytes, record.size() - kHeaderBytes - kTagBytes);
  Begin(record.data(), /*encrypt=*/false);
  std::byte* const tag = Apply(inner, inner.data());
  int size = 0;
  if (EVP_CIPHER_CTX_ctrl(cipher_.get(), EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag) != 1 ||
      EVP_CipherFinal_ex(cipher_.get(), nullptr, &size) != 1) {
    return std::nullopt;
  }
  // The content is followed by its type, and then by any number of zeros.
  while (inner.size() > 1 && inner.back() == std::byte{0}) inner = inner.first(inner.size() - 1);
  const auto type = static_cast<ContentType>(inner.back());
  const Bytes content = inner.first(inner.size() - 1);
  if (type == ContentType::kApplicationData) return content;
  const bool asks = std::ranges::equal(content, KeyUpdate(true));
  if (type != ContentType::kHandshake || !(asks || std::ranges::equal(content, KeyUpdate(false)))) {
    return std::nullopt;
  }
  asked_ |= asks;
  UpdateKeys();
  return Bytes();
}

}  // namespace towline::tcp
