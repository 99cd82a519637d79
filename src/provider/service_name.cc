#include "provider/service_name.h"

#include <netdb.h>
#include <rdma/fabric.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace towline::provider {
namespace {

// Without the spaces, or the brackets of an IPv6 address, that people write around it.
std::string Bare(const char* typed) {
  const std::string text = typed == nullptr ? "" : typed;
  const std::size_t first = text.find_first_not_of(" \t\r\n[");
  if (first == std::string::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n]") + 1 - first);
}

}  // namespace

std::optional<ServiceName> ServiceName::Resolve(const char* node, const char* service,
                                                std::uint64_t flags) {
  constexpr unsigned kLastPort = 65535;
  const std::string host = Bare(node);
  const std::string port = Bare(service);
  const bool everywhere = (flags & FI_SOURCE) != 0 && (host.empty() || host == "*");
  // getaddrinfo would wrap it around.
  if (std::strtoull(port.c_str(), nullptr, 10) > kLastPort) return {};

  const addrinfo wanted{.ai_flags = (flags & FI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0,
                        .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(everywhere || host.empty() ? "127.0.0.1" : host.c_str(), port.empty() ? "0" : port.c_str(), &wanted, &found) != 0) {
return {};
}
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::array<char, NI_MAXHOST> host_number{};
  std::array<char, NI_MAXSERV> port_number{};
  if (getnameinfo(found->ai_addr, found->ai_addrlen, host_number.data(), host_number.size(),
                  port_number.data(), port_number.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  ServiceName name;
  const int length = std::snprintf(&name.text_[1], name.text_.size() - 1,
                                   found->ai_family == AF_INET6 ? "[%s]:%s" : "%s:%s",
                                   everywhere ? "*" : host_number.data(), port_number.data());
  if (length + 1 >= std::ssize(name.text_)) return {};
  return name;
}

std::optional<ServiceName> ServiceName::From(const void* name) {
  ServiceName copy;
  std::memcpy(copy.text_.data(), name, copy.text_.size());
  if (copy.text_.front() != kMark || copy.text_.back() != '\0') return {};
  return copy;
}

}  // namespace towline::provider
