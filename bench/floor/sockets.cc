#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>

#include "floor.h"

namespace floor_bench {
namespace {

template <typename Call>
void MoveAll(std::span<char> data, Call call) {
  while (!data.empty()) {
    const ssize_t size = call(data);
    Require(size > 0 || (size < 0 && errno == EAGAIN), "floor: transfer");
    if (size > 0) data = data.subspan(static_cast<std::size_t>(size));
  }
}

struct SocketEnd {
  void Send(std::span<char> data) const {
    MoveAll(data, [this](auto rest) { return send(fd, rest.data(), rest.size(), MSG_DONTWAIT); });
  }
  void Receive(std::span<char> data) const {
    MoveAll(data, [this](auto rest) { return recv(fd, rest.data(), rest.size(), MSG_DONTWAIT); });
  }

  int fd;
};

int Socket(std::string_view congestion_control) {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  Require(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "floor: socket");
  Require(congestion_control.empty() ||
              setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, congestion_control.data(),
                         static_cast<socklen_t>(congestion_control.size())) == 0,
          "floor: congestion control");
  return fd;
}

}  // namespace

double TimeSockets(const Plan& plan, std::string_view congestion_control, const Place& server) {
  sockaddr_in place{};
  place.sin_family = AF_INET;
  place.sin_addr.s_addr = inet_addr(server.address);
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t length = sizeof place;
  // A socket stays in the namespace in which it was made.
  const int client_end = Socket(congestion_control);
  Require(server.network == nullptr || setns(open(server.network, O_RDONLY), CLONE_NEWNET) == 0,
          "floor: enter the server's namespace");
  const int listener = Socket(congestion_control);
  Require(bind(listener, address, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, address, &length) == 0,
          "floor: listen");
  Require(connect(client_end, address, length) == 0, "floor: connect");
  const int server_end = accept(listener, nullptr, nullptr);
  return Time(plan, [&](bool client, pid_t) {
    close(client ? server_end : client_end);
    return SocketEnd{client ? client_end : server_end};
  });
}

}  // namespace floor_bench
