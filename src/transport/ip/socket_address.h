#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/lane/transport.h"
#include "towline/status.h"

namespace towline::ip {

// An IPv4 or IPv6 address and a port.
class SocketAddress {
 public:
  SocketAddress() = default;
  // `address` must be of one of the two families.
  explicit SocketAddress(const sockaddr* address);

  static std::optional<SocketAddress> FromContact(const core::Contact& contact);
  core::Contact ToContact() const;

  int family() const { return storage_.any.sa_family; }
  const sockaddr* get() const { return &storage_.any; }
  socklen_t size() const { return family() == AF_INET ? sizeof storage_.v4 : sizeof storage_.v6; }

  std::uint16_t port() const;
  void set_port(std::uint16_t port);
  bool loopback() const;
  bool link_local() const;     // In fe80::/10.
  bool lacks_scope() const;    // Link-local, and of no stated interface, so no socket can use it.
  bool self_assigned() const;  // In 169.254.0.0/16.

  std::string host() const;
  Bytes host_bytes() const;  // Of an IPv4 address if it is one that is mapped into IPv6.
  std::string ToString() const;

  bool operator==(const SocketAddress& other) const { return ToString() == other.ToString(); }

 private:
  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr any;
  } storage_{};
};

enum class Purpose : std::uint8_t { kConnect, kListen };

// Reads "host:port" as people type it. Blocks if the host is a name. Never returns an empty list.
Result<std::vector<SocketAddress>> ResolveHostPort(std::string_view text, Purpose purpose);
// The same for connecting, as contacts of `transport`.
Result<std::vector<core::Contact>> ResolveContacts(std::string_view text,
                                                   core::TransportId transport);

}  // namespace towline::ip
