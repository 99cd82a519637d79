#include "transport/tcp/tcp_acceptor.h"

#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <climits>

#include "transport/tcp/socket.h"
#include "transport/tcp/tcp_lane.h"

namespace towline::tcp {
namespace {

constexpr int kAcceptsPerPoll = 32;
constexpr Duration kPauseWhenExhausted = std::chrono::milliseconds(50);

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
  acceptor->Watch(true);
  return std::unique_ptr<core::Acceptor>(std::move(acceptor));
}

TcpAcceptor::TcpAcceptor(LaneSet& lanes, Handler handler)
    : lanes_(lanes),
      handler_(std::move(handler)),
      resume_(lanes.runtime().timers, [this] { Watch(true); }) {}

std::vector<core::Contact> TcpAcceptor::contacts() const {
  std::vector<core::Contact> contacts;
  contacts.reserve(sockets_.size());
  for (const Socket& socket : sockets_) contacts.push_back(socket.address.ToContact());
  return contacts;
}

Status TcpAcceptor::Bind(const ip::SocketAddress& address, bool alone) {
  Result<core::UniqueFd> socket = OpenSocket(address.family());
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
    return SystemFailure("cannot listen on " + address.ToString(), error);
  }
  Result<core::FdWatcher> watcher =
      core::FdWatcher::Create(lanes_.loop(), fd, [this, fd](auto) { AcceptSome(fd); });
  if (!watcher.ok()) return watcher.status();
  sockets_.push_back(
      {ip::SocketAddress(AsAddress(bound)), *std::move(socket), *std::move(watcher)});
  return {};
}

void TcpAcceptor::Watch(bool readable) {
  for (Socket& socket : sockets_) socket.watcher.Watch({.readable = readable, .writable = false});
}

void TcpAcceptor::AcceptSome(int fd) {
  for (int i = 0; i < kAcceptsPerPoll; ++i) {
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    core::UniqueFd socket(accept4(fd, AsAddress(peer), &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.valid()) {
      warned_ = false;
      Result<core::LanePtr> lane =
          TcpLane::Adopt(lanes_, std::move(socket), ip::SocketAddress(AsAddress(peer)));
      if (lane.ok()) handler_(*std::move(lane));
      continue;
    }
    const int error = errno;
    if (error == EAGAIN) return;
    if (error != EMFILE && error != ENFILE && error != ENOBUFS && error != ENOMEM) continue;
    // The callers keep their place in the backlog, and the loop does not spin on them.
    if (!std::exchange(warned_, true)) {
      lanes_.runtime().log(LogLevel::kWarning, "op=accept paused: %s",
                           SystemFailure("cannot accept on " + address(), error).ToString());
    }
    Watch(false);
    return resume_.Start(kPauseWhenExhausted);
  }
}

}  // namespace towline::tcp
