#include "transport/tcp/tcp_acceptor.h"

#include <sys/socket.h>

#include <cerrno>
#include <climits>

#include "core/base/random.h"
#include "transport/tcp/tcp_lane.h"

namespace towline::tcp {
namespace {

sockaddr* AsAddress(sockaddr_storage& storage) { return reinterpret_cast<sockaddr*>(&storage); }

}  // namespace

Result<std::unique_ptr<core::Acceptor>> TcpAcceptor::Open(
    LaneSet& lanes, std::span<const ip::SocketAddress> addresses, Ports ports, Handler handler) {
  auto acceptor = std::make_unique<TcpAcceptor>(lanes, std::move(handler));
  const core::PortSet& allowed = lanes.runtime().settings.tcp_ports;
  const std::uint16_t port = addresses.front().port();
  const Status status = port == 0 && !allowed.any() && ports != Ports::kUnlisted
                            ? acceptor->BindAllWithin(addresses, allowed)
                            : acceptor->BindAll(addresses, ports, port);
  if (!status.ok()) return status;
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

Status TcpAcceptor::BindAll(std::span<const ip::SocketAddress> addresses, Ports ports,
                            std::uint16_t first_port) {
  Status first_failure;
  for (ip::SocketAddress address : addresses) {
    address.set_port(ports == Ports::kShared && !sockets_.empty() ? port() : first_port);
    Status status = Bind(address, addresses.size() == 1);
    if (status.ok()) continue;
    if (status.system_error() != EAFNOSUPPORT && status.system_error() != EADDRNOTAVAIL) {
      sockets_.clear();
      return status;
    }
    if (first_failure.ok()) first_failure = status;
  }
  return sockets_.empty() ? first_failure : Status();
}

// From a random start, so that the ranks of one host do not all try the same ports in turn. And
// twice round, because two that listen on one port at the same instant can both be refused.
Status TcpAcceptor::BindAllWithin(std::span<const ip::SocketAddress> addresses,
                                  const core::PortSet& allowed) {
  const std::span<const std::uint16_t> ports = allowed.ports();
  const std::size_t start = core::DrawRandom() % ports.size();
  Status status;
  for (std::size_t i = start; i < start + (2 * ports.size()); ++i) {
    status = BindAll(addresses, Ports::kShared, ports[i % ports.size()]);
    if (status.system_error() != EADDRINUSE && status.system_error() != EACCES) return status;
  }
  return {Code::kUnavailable,
          "cannot listen on any port of TOWLINE_TCP_PORTS, " + allowed.ToString(),
          status.system_error()};
}

Status TcpAcceptor::Bind(const ip::SocketAddress& address, bool alone) {
  Result<core::UniqueFd> socket = sockets::OpenStream(address.family());
  if (!socket.ok()) return socket.status();
  const int fd = socket->get();
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  // Otherwise "[::]" would claim the IPv4 port of its sibling.
  if (address.family() == AF_INET6 && !alone) {
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);
  }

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
