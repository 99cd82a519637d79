#include "transport/tcp/interfaces.h"

#include <uv.h>

#include <algorithm>
#include <span>
#include <tuple>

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
        {entry.name, ip::SocketAddress(reinterpret_cast<const sockaddr*>(&entry.address)), {}});
  }
  uv_free_interface_addresses(found, count);

  for (Interface& interface : interfaces) {
    if (!settings.RankOfDevice(interface.name)) {
      interface.problem = "not in TOWLINE_DEVICES";
    } else if (interface.address.link_local()) {
      interface.problem = "link-local, so peers could not route to it";
    }
  }
  std::ranges::stable_sort(interfaces, {}, [&settings](const Interface& interface) {
    return std::tuple(!interface.problem.empty(), settings.RankOfDevice(interface.name),
                      !interface.address.loopback());
  });
  return interfaces;
}

}  // namespace towline::tcp
