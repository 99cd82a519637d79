// Making sockets, and asking the kernel about their peers.
#pragma once

#include "core/base/unique_fd.h"
#include "towline/status.h"
#include "transport/ip/socket_address.h"
#include "transport/tcp/liveness.h"

namespace towline::tcp {

// For a data socket, before it connects or just after it is accepted.
void Tune(int fd, const ip::SocketAddress& peer, Duration peer_timeout);

ConnectionInfo QueryConnection(int fd);
// False if the peer reads so slowly that its window has nearly closed.
bool PeerHasRoom(int fd);

}  // namespace towline::tcp
