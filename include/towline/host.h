// What this host and this build offer. Any thread may call these functions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "towline/options.h"
#include "towline/status.h"

namespace towline {

// What a worker made with some options would find.
struct HostInfo {
  // An RDMA port that is up.
  struct Port {
    int rank = 0;      // From 1. A host's workers take ports of equal rank in turn.
    std::string link;  // "InfiniBand", "RoCE v1" or "RoCE v2".
    double gigabits_per_second = 0;
    int numa_distance =
        0;                // From the nearest CPU that this thread may run on. 10 is the same node.
    int pci_bridges = 0;  // Between it and its root complex.
    int gid_index = 0;
    std::string interface{};  // Of that GID, on RoCE.
    bool link_local = false;  // Its packets pass no router.
    std::uint64_t mtu = 0;
    std::uint64_t largest_mtu = 0;  // That the device and the settings allow.
    int partition_key = 0;          // The top bit is set for a full member.
  };
  struct Device {
    std::string transport;
    std::string name;
    std::string address;
    std::string problem;    // Empty if usable.
    std::string variant{};  // For DC: its back end, and why.
    std::optional<Port> port{};
  };
  struct Setting {
    std::string variable;
    std::string value;
    std::string origin;  // "default", "environment" or "option".
  };

  std::vector<Device> devices;
  std::vector<Setting> settings;
  std::vector<std::string> unknown_variables{};  // They begin with TOWLINE_, and are ignored.
  // How much more memory this process may lock, as RDMA does. Empty if there is no limit.
  std::optional<std::uint64_t> lockable_bytes{};
};

// Opens each device to try it, and so may take a while. Fails only on a bad setting.
Result<HostInfo> InspectHost(const WorkerOptions& options = {});

// Whether the library was built with cuda.h, and so takes buffers in GPU memory.
bool SupportsCuda();

// The library's version: "major.minor.patch".
std::string_view Version();

}  // namespace towline
