#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "towline/address.h"

namespace towline::provider {

// An address that was given as a node and a service. It has the size of an endpoint's name, and
// stands wherever one does: "@", "host:port" in numbers, and zeros. By default it is "*:0".
class ServiceName {
 public:
  // Either may be null. A source with no node is on every interface. Blocks to resolve a name,
  // unless `flags` has FI_NUMERICHOST. Empty if they name nothing.
  static std::optional<ServiceName> Resolve(const char* node, const char* service,
                                            std::uint64_t flags);
  // Empty if it is not one.
  static std::optional<ServiceName> From(const void* name);

  std::string_view host_port() const { return &text_[1]; }
  bool has_port() const { return !host_port().ends_with(":0"); }
  Bytes bytes() const { return std::as_bytes(std::span(text_)); }

 private:
  static constexpr char kMark = '@';  // An Address begins with its format, a small number.

  std::array<char, Address::kCompactBytes> text_{kMark, '*', ':', '0'};
};
static_assert(sizeof(ServiceName) == Address::kCompactBytes);

}  // namespace towline::provider
