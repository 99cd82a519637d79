#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "towline/detail/handle.h"
#include "towline/endpoint.h"
#include "towline/types.h"

namespace towline {

class Listener;

// Somebody who asks to connect. Answer now or later; destroying it unanswered rejects it.
class ConnectionRequest {
 public:
  ConnectionRequest() = default;

  explicit operator bool() const { return incoming_ != nullptr; }

  WorkerId peer() const;
  std::string peer_name() const;
  // From the caller's ConnectOptions. Valid until the request is answered.
  Bytes private_data() const;

  // Both empty the handle. If the caller has gone, the endpoint's status says so.
  [[nodiscard]] Endpoint Accept();
  // The caller fails with Code::kRejected and the first 1,024 bytes of `reason`.
  void Reject(std::string_view reason = {});

  // Passes the caller on to a listener that has no port, usually of another worker, whose callback
  // then gets the request. That worker may be running on another thread, shared or not. Success
  // empties the handle. Fails with Code::kAborted if that worker was shut down, or with
  // Code::kLimit.
  Status HandTo(const Listener& listener);

 private:
  friend core::Handles;

  core::Handle<core::IncomingConnection> incoming_;
};

// Listens until destroyed. Endpoints and requests that it has handed out carry on.
class Listener {
 public:
  Listener() = default;

  explicit operator bool() const { return core_ != nullptr; }

  // What was bound, in numbers and as Worker::Connect takes it, with the port that the system chose
  // for port 0. Empty and 0 if it has no port.
  std::string host_port() const;
  std::uint16_t port() const;

 private:
  friend ConnectionRequest;
  friend core::Handles;

  core::Handle<core::ListenerCore> core_;
};

}  // namespace towline
