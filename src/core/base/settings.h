#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/keyring.h"
#include "core/base/port_set.h"
#include "towline/host.h"
#include "towline/status.h"
#include "towline/units.h"

namespace towline::core {

inline constexpr std::uint64_t kMaxEagerLimit = std::uint64_t{4} << 20;
inline constexpr int kMaxRcQueuePairs = 16;
inline constexpr int kLeastReceiveBuffers = 64;
inline constexpr int kMaxRails = 16;
inline constexpr int kMaxLanesPerLink = 4;

// WorkerOptions with the environment and the defaults filled in, and every value checked.
struct Settings {
  static constexpr int kAutomatic = -1;

  static Result<Settings> Resolve(const WorkerOptions& options);

  bool Enables(std::string_view transport) const {
    return transports.empty() || std::ranges::count(transports, transport) != 0;
  }

  bool has_threads() const { return shared || progress_thread; }
  bool wants_encryption() const { return !keyring.empty() && encryption != Encryption::kOff; }

  // The place of "eth0" or "mlx5_0:1" in `devices`, which may leave the port out. If `devices` is
  // empty, all come first.
  std::optional<std::size_t> RankOfDevice(std::string_view name) const;
  static bool Names(std::string_view wanted, std::string_view device);

  std::vector<std::string> transports;  // Empty: all that work.
  std::vector<std::string> devices;     // Empty: all that are up.
  int gid_index = kAutomatic;
  LogLevel log = LogLevel::kWarning;
  std::uint64_t unexpected_budget = std::uint64_t{64} << 20;
  std::uint64_t eager_limit = std::uint64_t{256} << 10;
  Duration peer_timeout = std::chrono::seconds(20);
  Duration connect_timeout = std::chrono::seconds(30);
  Duration close_timeout = std::chrono::seconds(30);
  Duration spin = std::chrono::microseconds(100);
  bool spin_is_default = true;
  int rc_peers = 64;
  int dc_initiators = 8;
  DcBackEnd dc_back_end = DcBackEnd::kAuto;
  Duration snapshot_interval = kForever;
  PortSet tcp_ports;
  std::vector<std::string> rdma_network;  // Names of interfaces, and Subnets. Empty: all.
  int partition_key = kAutomatic;
  int service_level = 0;
  int traffic_class = kAutomatic;
  bool force_grh = false;
  std::uint64_t rdma_mtu = 4096;
  int rc_queue_pairs = 1;
  int receive_buffers = kAutomatic;
  int rails = 8;
  int lanes_per_link = 1;
  Keyring keyring;  // As at the start. Runtime::keyring is up to date.
  Encryption encryption = Encryption::kAuto;
  std::uint64_t pinned_memory = std::uint64_t{64} << 20;
  bool shared = false;
  bool progress_thread = false;
  // Only where the program itself has asked for both. A variable must not move its callbacks.
  bool progress_thread_calls_back = false;
  int progress_cpu = kAutomatic;

  // The PCI address of the GPU that the worker's creator was using, if any.
  std::string gpu;

  // Each of the above with its origin, for people.
  std::vector<HostInfo::Setting> report;
};

// As WorkerOptions::Set.
Status SetOption(WorkerOptions& options, std::string_view field, std::string_view text);

}  // namespace towline::core
