// The handshake of TLS 1.3 by libssl, under a pre-shared key and with an X25519 exchange for
// forward secrecy. No I/O happens here.
#pragma once

#include <memory>
#include <vector>

#include "core/base/crypto.h"
#include "towline/status.h"

struct ssl_ctx_st;
struct ssl_st;

namespace towline::tcp {

// If memory runs out, it throws std::bad_alloc.
class TlsHandshake {
 public:
  struct Free {
    void operator()(ssl_ctx_st* settings) const;
    void operator()(ssl_st* ssl) const;
  };
  using Settings = std::unique_ptr<ssl_ctx_st, Free>;

  // Any number of handshakes can share them.
  static Result<Settings> MakeSettings();

  TlsHandshake(const Settings& settings, const core::Key& key, bool is_client);
  TlsHandshake(const TlsHandshake&) = delete;
  TlsHandshake& operator=(const TlsHandshake&) = delete;
  ~TlsHandshake();

  // Steps `input` over what belongs to the handshake, and returns what the peer is to be sent. A
  // client begins with no input.
  Result<std::vector<std::byte>> Continue(MutableBytes& input);

  bool done() const { return done_; }
  // Once done: the secrets of the records that we send, and of those that we receive.
  const core::Key& our_secret() const { return our_secret_; }
  const core::Key& peers_secret() const { return peers_secret_; }

 private:
  struct Callbacks;

  const core::Key key_;
  std::unique_ptr<ssl_st, Free> ssl_;
  core::Key our_secret_{};
  core::Key peers_secret_{};
  int secrets_ = 0;  // Of those two, so far.
  bool done_ = false;
};

}  // namespace towline::tcp
