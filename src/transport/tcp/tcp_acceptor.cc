#include "transport/tcp/tcp_acceptor.h"

#include <sys/socket.h>

#include <cerrno>
#include <climits>

#include "transport/tcp/tcp_lane.h"

namespace towline::tcp {
namespace {

sockaddr* AsAddress(sockaddr_storage& storage) { return reinterpret_cast<sockaddr*>(&storage); }

}  // namespace

Result<std::unique_ptr<core::Acceptor>> TcpAcceptor::Open(
    LaneSet& lanes, std::span<const ip::SocketAddress> addresses, Ports ports, Handler handler) {
  auto acceptor = std::make_unique<TcpAcceptor>(lanes, std::move(handler));
  Status first_failure;
  for (ip::SocketAddress address : addresses) {
    if (ports == Ports::kShared && !acceptor->sockets_.empty()) address.set_port(acceptor->port());
    const Status status = acceptor->Bind(address, addresses.size() == 1);
    if (status.ok()) continue;
    if (status.system_error() != EAFNOSUPPORT && status.system_error() != EADDRNOTAVAIL)
      return status;
    if (first_failure.ok()) first_failure = status;
  }
  if (acceptor->sockets_.empty()) return first_failure;
  return std::unique_ptr<core::Acceptor>(std::move(acceptor));
}

TcpAcceptor::TcpAcceptor(LaneSet& lanes, Handler handler)
    : lanes_(lanes), handler_(std::move(handler)) {}

std::vector<core::Contact> TcpAcceptor::contacts() const {
  std::vector<core::Contact> contacts;
  contacts.reserve(sockets_.size());
  for (const Socket& socket : sockets_) contacts.push_back(socket.address.ToContact());
  return contacts;
}

Status TcpAcceptor::Bind(const ip::SocketAddress& address, bool alone) {
  Result<core::UniqueFd> socket = sockets::OpenStream(address.family());
  if (!socket.ok()) return socket.status();
  const int fd = socket->get();
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  // Otherwise "[::]" would claim the IPv4 port of its sibling.
  if (address.family() == AF_INET6 && !alone)
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);

  sockaddr_storage bound{};
  socklen_t size = sizeof bound;
  if (bind(fd, address.get(), address.size()) != 0 || listen(fd, INT_MAX) != 0 ||
      getsockname(fd, AsAddress(bound), &size) != 0) {
    const int error = errno;
    return sockets::SystemFailure("cannot listen on " + address.ToString(), error);
  }
  const ip::SocketAddress local(AsAddress(bound));
  auto loop =
      std::make_unique<sockets::AcceptLoop>(lanes_.runtime(), *std::move(socket), local.ToString(),
                                            std::bind_front(&TcpAcceptor::Adopt, this));
  if (Status status = loop->Start(lanes_.loop()); !status.ok()) return status;
  sockets_.push_back({local, std::move(loop)});
  return {};
}

void TcpAcceptor::Adopt(core::UniqueFd socket, const sockaddr* peer) {
  Result<core::LanePtr> lane = TcpLane::Adopt(lanes_, std::move(socket), ip::SocketAddress(peer));
  if (lane.ok()) handler_(*std::move(lane));
}

}  // namespace towline::tcp
