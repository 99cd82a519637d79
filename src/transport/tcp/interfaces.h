#pragma once

#include <string>
#include <vector>

#include "core/base/settings.h"
#include "transport/ip/socket_address.h"

namespace towline::tcp {

struct Interface {
  std::string name;
  ip::SocketAddress address;  // Of no family if the interface was asked for and is missing.
  std::string problem;        // Empty if a worker address may offer it.
};

// One entry for each address of each interface that is up, and for each device in the settings that
// has none. Usable ones come first, in the settings' order of preference.
Result<std::vector<Interface>> ListInterfaces(const core::Settings& settings);

}  // namespace towline::tcp
