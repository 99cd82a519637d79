#include "provider/service_name.h"

#include <netdb.h>
#include <rdma/fabric.h>

#include <cstdlib>
#include <cstring>

namespace towline::provider {
namespace {

constexpr auto kMark = std::byte{'@'};  // An Address begins with its format, a small number.

// Without the spaces, or the brackets of an IPv6 address, that people write around it.
std::string Bare(const char* typed) {
  const std::string text = typed == nullptr ? "" : typed;
  const std::size_t first = text.find_first_not_of(" \t\r\n[");
  if (first == std::string::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n]") + 1 - first);
}

// "host:port" or "[IPv6]:port", perhaps after "fi_sockaddr_in://" or the like, as Bare leaves them.
void SplitStringAddress(std::string& host, std::string& port) {
  if (host.starts_with("fi_sockaddr") && host.find("://") != std::string::npos) {
    host = Bare(&host[host.find("://") + 3]);
  }
  const std::size_t colon = host.rfind(':');
  if (colon == std::string::npos || colon == 0) return;
  if (host.find(':') != colon && host[colon - 1] != ']') return;
  port = host.substr(colon + 1);
  host = Bare(host.substr(0, colon).c_str());
}

int FamilyOf(std::uint32_t format) {
  if (format == FI_SOCKADDR_IN) return AF_INET;
  return format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_UNSPEC;
}

}  // namespace

std::size_t Name::SizeIn(std::uint32_t format) {
  if (format == FI_FORMAT_UNSPEC) return Address::kCompactBytes;
  return format == FI_SOCKADDR_IN6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::optional<ServiceName> ServiceName::Resolve(const char* node, const char* service,
                                                std::uint64_t flags, std::uint32_t format) {
  std::string host = Bare(node);
  std::string port = Bare(service);
  if (service == nullptr) SplitStringAddress(host, port);
  if (std::strtoull(port.c_str(), nullptr, 10) > UINT16_MAX) return {};  // It would wrap around.
  const bool has_host = !host.empty() && host != "*";
  const addrinfo wanted{
      .ai_flags = ((flags & FI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0) |
                  ((flags & FI_SOURCE) != 0 ? AI_PASSIVE : 0),
      .ai_family = has_host || format == FI_SOCKADDR_IN6 ? FamilyOf(format) : AF_INET,
      .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(has_host ? host.c_str() : nullptr, port.empty() ? "0" : port.c_str(), &wanted,
                  &found) != 0) {
    return {};
  }
  ServiceName name;
  std::memcpy(&name.address_, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return name;
}

std::optional<ServiceName> ServiceName::Decode(Bytes name, std::uint32_t format) {
  if (format == FI_FORMAT_UNSPEC) {
    if (name.size() != Address::kCompactBytes || name[0] != kMark) return {};
    name = name.subspan(1);
  }
  sa_family_t family = AF_UNSPEC;
  if (name.size() >= sizeof family) std::memcpy(&family, name.data(), sizeof family);
  if (family != AF_INET && family != AF_INET6) return {};
  if (FamilyOf(format) != AF_UNSPEC && FamilyOf(format) != family) return {};
  const std::size_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (name.size() < size) return {};
  ServiceName decoded;
  std::memcpy(&decoded.address_, name.data(), size);
  return decoded;
}

Name ServiceName::Encode(std::uint32_t format) const {
  Name name{.storage = {kMark}, .size = Name::SizeIn(format)};
  std::memcpy(&name.storage[format == FI_FORMAT_UNSPEC ? 1 : 0], &address_, sizeof address_);
  return name;
}

std::uint32_t ServiceName::socket_format() const {
  return address_.sin6_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
}

bool ServiceName::has_node() const {
  if (address_.sin6_family == AF_INET6) return !IN6_IS_ADDR_UNSPECIFIED(&address_.sin6_addr);
  sockaddr_in old{};
  std::memcpy(&old, &address_, sizeof old);
  return old.sin_addr.s_addr != 0;
}

std::string ServiceName::HostPort() const {
  std::array<char, NI_MAXHOST> host{'*'};
  if (has_node()) {
    getnameinfo(reinterpret_cast<const sockaddr*>(&address_), sizeof address_, host.data(),
                host.size(), nullptr, 0, NI_NUMERICHOST);
  }
  const bool brackets = has_node() && address_.sin6_family == AF_INET6;
  return std::string(brackets ? "[" : "")
      .append(host.data())
      .append(brackets ? "]:" : ":")
      .append(std::to_string(port()));
}

}  // namespace towline::provider
