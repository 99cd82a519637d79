#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/lane/transport.h"
#include "transport/ip/socket_address.h"
#include "transport/sockets/accept_loop.h"
#include "transport/tcp/lane_set.h"

namespace towline::tcp {

// Listening sockets, one for each address.
class TcpAcceptor final : public core::Acceptor {
 public:
  enum class Ports : std::uint8_t {
    kShared,    // All get the port that the first got.
    kSeparate,  // Each asks for its own.
    kUnlisted,  // The same, whatever ports the settings list.
  };

  // Skips addresses that this host cannot bind at all, such as IPv6 where it is off, as long as
  // one remains. If the settings list ports, port 0 means one of those, shared by all.
  static Result<std::unique_ptr<core::Acceptor>> Open(LaneSet& lanes,
                                                      std::span<const ip::SocketAddress> addresses,
                                                      Ports ports, Handler handler);

  TcpAcceptor(LaneSet& lanes, Handler handler);

  std::vector<core::Contact> contacts() const override;
  std::string address() const override { return sockets_.front().address.ToString(); }
  std::uint16_t port() const override { return sockets_.front().address.port(); }

 private:
  struct Socket {
    ip::SocketAddress address;
    std::unique_ptr<sockets::AcceptLoop> loop;
  };

  Status BindAll(std::span<const ip::SocketAddress> addresses, Ports ports,
                 std::uint16_t first_port);
  Status BindAllWithin(std::span<const ip::SocketAddress> addresses, const core::PortSet& allowed);
  Status Bind(const ip::SocketAddress& address, bool alone);
  void Adopt(core::UniqueFd socket, const sockaddr* peer);

  LaneSet& lanes_;
  Handler handler_;
  std::vector<Socket> sockets_;
};

}  // namespace towline::tcp
