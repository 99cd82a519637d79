#pragma once

#include <netinet/in.h>

#include <array>
#include <optional>
#include <string>

#include "towline/address.h"

namespace towline::provider {

inline Bytes BytesAt(const void* name, std::size_t size) {
  return {static_cast<const std::byte*>(name), size};
}

// An address as the application holds it.
struct Name {
  // In an addr_format: that of a socket address, or else of an Address.
  static std::size_t SizeIn(std::uint32_t format);

  Bytes bytes() const { return Bytes(storage).first(size); }

  alignas(sockaddr_in6) std::array<std::byte, Address::kCompactBytes> storage{};
  std::size_t size = 0;
};

// A node and a service: where an endpoint tells its worker's address. In FI_FORMAT_UNSPEC it stands
// wherever such an address does, as "@" and the socket address.
class ServiceName {
 public:
  // Either may be null. A source with no node is on every interface. Blocks to resolve a name,
  // unless `flags` has FI_NUMERICHOST. Empty if they name nothing that fits the addr_format.
  static std::optional<ServiceName> Resolve(const char* node, const char* service,
                                            std::uint64_t flags, std::uint32_t format);
  // Empty if it is not one.
  static std::optional<ServiceName> Decode(Bytes name, std::uint32_t format);
  Name Encode(std::uint32_t format) const;

  // FI_SOCKADDR_IN or FI_SOCKADDR_IN6.
  std::uint32_t socket_format() const;
  bool has_node() const;
  std::uint16_t port() const { return ntohs(address_.sin6_port); }
  void set_port(std::uint16_t port) { address_.sin6_port = htons(port); }
  // As Worker::Listen and Worker::Connect take it.
  std::string HostPort() const;

 private:
  sockaddr_in6 address_{};  // Or a sockaddr_in, which has its family and port in the same place.
};

}  // namespace towline::provider
