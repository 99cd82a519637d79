#include "core/worker/platform.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/format.h"
#include "core/base/kernel_file.h"
#include "core/base/text.h"
#include "core/memory/gpu.h"

namespace towline::core {
namespace {

constexpr const char* kNoSuchDevice =
    "no such interface is up with an address, and no such RDMA port exists";

}  // namespace

// Host names prove nothing: containers share them. The boot and the network namespace do.
HostId ThisHost() {
  const std::string file = ReadKernelFile("/proc/sys/kernel/random/boot_id");
  const std::string boot = file.substr(0, file.find('\n'));
  struct stat network{};
  stat("/proc/thread-self/ns/net", &network);
  return HostId{Digest(AsBytes(Formatted("%s/%d", boot, network.st_ino)))};
}

Result<Settings> ResolveSettings(const WorkerOptions& options, const Platform& platform) {
  Result<Settings> settings = Settings::Resolve(options);
  if (const auto driver = FindGpuDriver(); driver != nullptr && driver->initialized()) {
    if (const Gpu* gpu = *driver->Current()) settings->gpu = gpu->pci_address();
  }
  std::vector<std::string> known;
  known.reserve(platform.drivers.size());
  for (const TransportDriver& driver : platform.drivers) known.emplace_back(driver.name);
  for (const std::string& name : settings->transports) {
    if (std::ranges::count(known, name) != 0) continue;
    return Status(Code::kInvalidArgument,
                  Formatted("%s: no transport is called %s; this build has %s",
                            options.transports ? "transports" : "TOWLINE_TRANSPORTS", Quote(name),
                            absl::StrJoin(known, ", ")));
  }
  if (settings.ok() && std::ranges::none_of(platform.drivers, [&](const TransportDriver& driver) {
        return WhyForbidden(*settings, driver).empty();
      })) {
    return Status(Code::kInvalidArgument,
                  "TOWLINE_ENCRYPTION is require, but no transport in TOWLINE_TRANSPORTS encrypts");
  }
  return settings;
}

std::string_view WhyForbidden(const Settings& settings, const TransportDriver& driver) {
  if (!settings.Enables(driver.name)) return "not in TOWLINE_TRANSPORTS";
  const bool too_open = driver.always_in_clear && settings.encryption == Encryption::kRequire;
  return too_open ? "not encrypted, and TOWLINE_ENCRYPTION is require" : "";
}

std::vector<HostInfo::Device> ListDevices(const Settings& settings, const Platform& platform) {
  std::vector<HostInfo::Device> devices;
  for (const TransportDriver& driver : platform.drivers) {
    for (HostInfo::Device& device : driver.inspect(settings)) {
      if (const auto why = WhyForbidden(settings, driver); !why.empty()) device.problem = why;
      devices.push_back(std::move(device));
    }
  }
  for (const std::string& wanted : settings.devices) {
    const auto named = [&wanted](const auto& device) {
      return Settings::Names(wanted, device.name);
    };
    if (std::ranges::any_of(devices, named)) continue;
    devices.push_back({"", wanted, "", kNoSuchDevice});
  }
  return devices;
}

Status CheckDeviceNames(const Settings& settings, const Platform& platform) {
  if (settings.devices.empty()) return {};
  // Interfaces first: if one is named, the other transports' libraries are left alone.
  for (const bool bootstraps : {true, false}) {
    for (const TransportDriver& driver : platform.drivers) {
      if (driver.bootstraps != bootstraps) continue;
      for (const HostInfo::Device& device : driver.inspect(settings)) {
        if (settings.RankOfDevice(device.name)) return {};
        // They could not be listed.
        if (bootstraps && device.name.empty()) return {Code::kUnavailable, device.problem};
      }
    }
  }
  return {Code::kUnavailable,
          Formatted("TOWLINE_DEVICES names %s, but %s", Quote(absl::StrJoin(settings.devices, ",")),
                    kNoSuchDevice)};
}

}  // namespace towline::core
