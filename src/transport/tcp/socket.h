// Making sockets, and asking the kernel about their peers.
#pragma once

#include "core/base/unique_fd.h"
#include "towline/status.h"
#include "transport/ip/socket_address.h"

namespace towline::tcp {

// For a data socket, before it connects or just after it is accepted.
void Tune(int fd, const ip::SocketAddress& peer, Duration peer_timeout);

// Liveness (G6). The evidence is the peer's kernel, which answers whatever its application does.
// Keepalive covers an idle connection at no cost to us, but pauses while data is queued, and
// TCP_USER_TIMEOUT would kill a live peer whose window is full. So while data is queued the lane
// calls JudgeLiveness every LivenessInterval.
enum class Liveness : std::uint8_t {
  kIdle,      // Nothing is queued; keepalive has taken over.
  kWatching,  // Ask again.
  kSilent,
};
Liveness JudgeLiveness(int fd, Duration peer_timeout);
constexpr Duration LivenessInterval(Duration peer_timeout) { return peer_timeout / 8; }

}  // namespace towline::tcp
