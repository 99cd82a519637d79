#include "transport/tcp/interfaces.h"

#include <uv.h>

#include <algorithm>
#include <span>
#include <tuple>

#include "absl/strings/match.h"

namespace towline::tcp {

Result<std::vector<Interface>> ListInterfaces(const core::Settings& settings) {
  uv_interface_address_t* found = nullptr;
  int count = 0;
  if (const int error = uv_interface_addresses(&found, &count); error < 0) {
    return Status(Code::kUnavailable, "cannot list the network interfaces", -error);
  }
  std::vector<Interface> interfaces;
  for (const uv_interface_address_t& entry : std::span(found, static_cast<std::size_t>(count))) {
    interfaces.push_back(
        {entry.name, SocketAddress(reinterpret_cast<const sockaddr*>(&entry.address)), {}});
  }
  uv_free_interface_addresses(found, count);

  const std::vector<std::string>& wanted = settings.devices;
  const auto rank = [&wanted](const Interface& interface) {
    return std::ranges::find_if(wanted, [&interface](const std::string& name) {
      return absl::EqualsIgnoreCase(name, interface.name);
    });
  };
  for (Interface& interface : interfaces) {
    if (!wanted.empty() && rank(interface) == wanted.end()) {
      interface.problem = "not in TOWLINE_DEVICES";
    } else if (interface.address.link_local()) {
      interface.problem = "link-local, so peers could not route to it";
    }
  }
  for (const std::string& name : wanted) {
    const auto named = [&name](const Interface& i) { return absl::EqualsIgnoreCase(name, i.name); };
    if (std::ranges::none_of(interfaces, named)) {
      interfaces.push_back({name, {}, "no such interface is up with an address"});
    }
  }
  std::ranges::stable_sort(interfaces, {}, [&rank](const Interface& interface) {
    return std::tuple(!interface.problem.empty(), rank(interface), !interface.address.loopback());
  });
  return interfaces;
}

}  // namespace towline::tcp
