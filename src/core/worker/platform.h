// What a worker runs on, and what its options mean there.
#pragma once

#include <memory>
#include <vector>

#include "core/base/settings.h"
#include "core/endpoint/hello.h"
#include "core/lane/transport.h"
#include "towline/options.h"

namespace towline::core {

HostId ThisHost();

// What a worker takes from its surroundings. Tests replace the parts.
struct Platform {
  std::vector<TransportDriver> drivers = BuiltInTransports();
  std::shared_ptr<const Clock> clock = std::make_shared<Clock>();
  HostId host = ThisHost();
};

// Checks the options against the environment and the transports on offer.
Result<Settings> ResolveSettings(const WorkerOptions& options, const Platform& platform);
// Empty if the settings let it carry data.
std::string_view WhyForbidden(const Settings& settings, const TransportDriver& driver);

// Every transport's, and then those that the settings name and no transport knows.
std::vector<HostInfo::Device> ListDevices(const Settings& settings, const Platform& platform);
// Fails only if no transport knows any device that is named: one list may serve hosts that differ.
Status CheckDeviceNames(const Settings& settings, const Platform& platform);

}  // namespace towline::core
