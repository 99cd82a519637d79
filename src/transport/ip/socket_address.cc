#include "transport/ip/socket_address.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "core/base/format.h"
#include "core/base/text.h"
#include "core/base/wire.h"

namespace towline::ip {
namespace {

struct HostPort {
  std::string host;  // Empty: every interface.
  std::uint16_t port = 0;
};

Result<HostPort> ParseHostPort(std::string_view typed, Purpose purpose) {
  const auto bad = [typed](std::string_view why) {
    return Status(Code::kInvalidArgument,
                  core::Formatted("address %s %s", core::Quote(typed), why));
  };
  absl::string_view text = absl::StripAsciiWhitespace(core::View(typed));
  if (absl::StartsWithIgnoreCase(text, "towline:") && text.size() > 64) {
    return Status(Code::kInvalidArgument, "that is a worker address; read it with Address::Parse");
  }

  const std::size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos || absl::EndsWith(text, "]")) {
    return bad("has no port; write host:port");
  }
  absl::string_view host = absl::StripAsciiWhitespace(text.substr(0, colon));
  if (absl::StartsWith(host, "[") && absl::EndsWith(host, "]")) {
    host = absl::StripAsciiWhitespace(host.substr(1, host.size() - 2));
  } else if (absl::StrContains(host, ':')) {
    return bad("is ambiguous: put an IPv6 address in brackets, as in [::1]:7000");
  }
  if (!std::ranges::all_of(host, absl::ascii_isgraph)) {
    return bad("has a bad character in its host");
  }
  // An unset variable in "$HOST:7000" must not open every interface.
  if (host.empty() || (host == "*" && purpose == Purpose::kConnect)) {
    return bad("has no host; write host:port, or *:port to listen on every interface");
  }
  if (host == "*") host = {};

  const int lowest = purpose == Purpose::kListen ? 0 : 1;
  int port = 0;
  if (!absl::SimpleAtoi(text.substr(colon + 1), &port) || port < lowest || port > UINT16_MAX) {
    return bad(core::Formatted("needs a port from %d to 65535", lowest));
  }
  return HostPort{std::string(host), static_cast<std::uint16_t>(port)};
}

}  // namespace

SocketAddress::SocketAddress(const sockaddr* address) {
  std::memcpy(&storage_, address,
              address->sa_family == AF_INET ? sizeof storage_.v4 : sizeof storage_.v6);
}

// A contact is the port, then 4 or 16 bytes of address, then an IPv6 scope if there is one.
Bytes SocketAddress::host_bytes() const {
  if (family() == AF_INET) return std::as_bytes(std::span(&storage_.v4.sin_addr, 1));
  const Bytes bytes = std::as_bytes(std::span(&storage_.v6.sin6_addr, 1));
  return IN6_IS_ADDR_V4MAPPED(&storage_.v6.sin6_addr) ? bytes.last(sizeof(in_addr)) : bytes;
}

core::Contact SocketAddress::ToContact() const {
  core::WireWriter out;
  out.Put(port());
  if (family() == AF_INET) {
    out.PutBytes(std::as_bytes(std::span(&storage_.v4.sin_addr, 1)));
  } else {
    out.PutBytes(std::as_bytes(std::span(&storage_.v6.sin6_addr, 1)));
    if (storage_.v6.sin6_scope_id != 0) out.Put(storage_.v6.sin6_scope_id);
  }
  return {core::TransportId::kTcp, loopback(), std::move(out).Finish()};
}

std::optional<SocketAddress> SocketAddress::FromContact(const core::Contact& contact) {
  core::WireReader in(contact.bytes);
  const auto port = in.Get<std::uint16_t>();
  SocketAddress address;
  if (in.rest().size() == sizeof(in_addr)) {
    address.storage_.v4.sin_family = AF_INET;
    std::memcpy(&address.storage_.v4.sin_addr, in.rest().data(), sizeof(in_addr));
  } else if (in.rest().size() >= sizeof(in6_addr)) {
    address.storage_.v6.sin6_family = AF_INET6;
    std::memcpy(&address.storage_.v6.sin6_addr, in.GetBytes(sizeof(in6_addr)).data(),
                sizeof(in6_addr));
    address.storage_.v6.sin6_scope_id = in.Get<std::uint32_t>();
  } else {
    return std::nullopt;
  }
  address.set_port(port);
  return address;
}

std::uint16_t SocketAddress::port() const {
  return ntohs(family() == AF_INET ? storage_.v4.sin_port : storage_.v6.sin6_port);
}

void SocketAddress::set_port(std::uint16_t port) {
  (family() == AF_INET ? storage_.v4.sin_port : storage_.v6.sin6_port) = htons(port);
}

bool SocketAddress::loopback() const {
  if (family() == AF_INET) return ntohl(storage_.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  const in6_addr& address = storage_.v6.sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&address) ||
         (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
}

bool SocketAddress::link_local() const {
  return family() == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&storage_.v6.sin6_addr);
}

bool SocketAddress::lacks_scope() const { return link_local() && storage_.v6.sin6_scope_id == 0; }

bool SocketAddress::self_assigned() const {
  return family() == AF_INET && ntohl(storage_.v4.sin_addr.s_addr) >> 16 == 0xa9fe;
}

std::string SocketAddress::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(get(), size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::string SocketAddress::ToString() const {
  return family() == AF_INET ? core::Formatted("%s:%d", host(), port())
                             : core::Formatted("[%s]:%d", host(), port());
}

Result<std::vector<SocketAddress>> ResolveHostPort(std::string_view text, Purpose purpose) {
  const Result<HostPort> parsed = ParseHostPort(text, purpose);
  if (!parsed.ok()) return parsed.status();
  const auto& [host, port] = *parsed;

  // On the caller's thread: libuv's resolver would start a pool that outlives the worker (G8).
  addrinfo hints{};
  hints.ai_flags = AI_PASSIVE | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.empty() ? nullptr : host.c_str(),
                                    std::to_string(port).c_str(), &hints, &first)) {
    const int system_error = error == EAI_SYSTEM ? errno : 0;
    return Status(Code::kUnavailable,
                  core::Formatted("cannot resolve %s: %s", core::Quote(host), gai_strerror(error)),
                  system_error);
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const SocketAddress address(entry->ai_addr);
    if (!address.lacks_scope() && std::ranges::count(addresses, address) == 0) {
      addresses.push_back(address);
    }
  }
  if (addresses.empty()) {
    // What a name resolves to may yet change.
    return Status(absl::StrContains(host, ':') ? Code::kInvalidArgument : Code::kUnavailable,
                  core::Formatted("%s is only link-local; name its interface, as in [%s%%eth0]:%d",
                                  core::Quote(host), SocketAddress(first->ai_addr).host(), port));
  }
  return addresses;
}

Result<std::vector<core::Contact>> ResolveContacts(std::string_view text,
                                                   core::TransportId transport) {
  const auto addresses = ResolveHostPort(text, Purpose::kConnect);
  if (!addresses.ok()) return addresses.status();
  std::vector<core::Contact> contacts;
  for (const SocketAddress& address : *addresses) {
    contacts.emplace_back(address.ToContact()).transport = transport;
  }
  return contacts;
}

}  // namespace towline::ip
