#pragma once

#include <sys/socket.h>

#include <array>
#include <functional>
#include <list>

#include "support/raw_peer.h"
#include "transport/ip/socket_address.h"

namespace towline::test {

// Passes connections on to a port of loopback, and records them. It moves bytes when Pump is
// called.
class Relay {
 public:
  explicit Relay(std::string_view host_port)
      : to_(Must(ip::ResolveHostPort(host_port, ip::Purpose::kConnect)).front()) {}

  const std::string& host_port() const { return listener_.host_port(); }

  void Pump() {
    if (core::UniqueFd client(accept4(listener_.fd(), nullptr, nullptr, SOCK_CLOEXEC));
        client.valid()) {
      core::UniqueFd server(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
      ASSERT_EQ(connect(server.get(), to_.get(), to_.size()), 0);
      pairs_.push_back({{std::move(client), std::move(server)}});
    }
    std::erase_if(pairs_, [this](Pair& pair) { return !Pass(pair, 0) || !Pass(pair, 1); });
  }

  std::size_t bytes_per_pump = 16 * kKiB;  // Of each connection, each way.
  // Each of these is for what the dialers send, and then for what they are sent.
  std::array<Buffer, 2> recorded;
  std::array<std::size_t, 2> flips_at{SIZE_MAX, SIZE_MAX};  // In `recorded`.

 private:
  struct Pair {
    std::array<core::UniqueFd, 2> sockets;
    std::array<Buffer, 2> unsent{};
  };

  // Returns false once the connection has ended.
  bool Pass(Pair& pair, std::size_t from) {
    Buffer& unsent = pair.unsent[from];
    if (unsent.empty()) {
      unsent.resize(bytes_per_pump);
      const ssize_t size =
          recv(pair.sockets[from].get(), unsent.data(), unsent.size(), MSG_DONTWAIT);
      unsent.resize(static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
      if (size <= 0) return size < 0 && errno == EAGAIN;
      const std::size_t flip = flips_at[from] - recorded[from].size();
      recorded[from].insert(recorded[from].end(), unsent.begin(), unsent.end());
      if (flip < unsent.size()) unsent[flip] ^= std::byte{4};
    }
    const ssize_t size = send(pair.sockets[1 - from].get(), unsent.data(), unsent.size(),
                              MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size > 0) unsent.erase(unsent.begin(), unsent.begin() + size);
    return size >= 0 || errno == EAGAIN;
  }

  const ip::SocketAddress to_;
  RawListener listener_;
  std::list<Pair> pairs_;
};

}  // namespace towline::test
