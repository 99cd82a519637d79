// The cryptography of the handshake, all of it OpenSSL's. If that runs out of memory, these throw
// std::bad_alloc.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>

#include "towline/status.h"
#include "towline/types.h"

struct evp_pkey_st;

namespace towline::core {

// While any exists, fork waits. Hold one around OpenSSL's calls that look up algorithms, or make or
// free its objects: they take locks of the whole process, which a child would inherit locked.
// Unlike a ForkLock it nests, and holds up no other thread.
class OpenSslCall {
 public:
  OpenSslCall();
  OpenSslCall(const OpenSslCall&) = delete;
  OpenSslCall& operator=(const OpenSslCall&) = delete;
  ~OpenSslCall();
};

using Key = std::array<std::byte, 32>;

// Must have succeeded before any of the rest is used.
Status StartCryptography();
// Empties this thread's queue of OpenSSL's errors, which the application may use too.
Status OpenSslFailure(Code code, std::string_view what, int system_error = 0);

// For a call of OpenSSL's that an earlier trial has shown to fail only for lack of memory.
void RequireMemory(bool succeeded);

// Bytes as OpenSSL takes them.
inline const unsigned char* Octets(Bytes bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}
inline unsigned char* Octets(MutableBytes bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

// HMAC-SHA-256, as a proof or as a key that is derived. Each use has a label of its own, and the
// sizes of the parts count too, so no result stands for another.
Key Mac(Bytes key, std::string_view label, std::initializer_list<Bytes> parts = {});
// In constant time, so that a proof cannot be guessed piece by piece.
bool Matches(const Key& expected, Bytes shown);

// Our side of one X25519 exchange.
class KeyShare {
 public:
  KeyShare();

  const Key& public_part() const { return public_part_; }
  // Nothing if the peer's part is one that would fix the result.
  std::optional<Key> AgreeWith(const Key& public_part) const;

 private:
  struct Free {
    void operator()(evp_pkey_st* key) const;
  };

  std::unique_ptr<evp_pkey_st, Free> private_part_;
  Key public_part_{};
};

}  // namespace towline::core
