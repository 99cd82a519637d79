#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "towline/options.h"
#include "towline/status.h"

namespace towline::core {

inline constexpr std::uint64_t kMaxEagerLimit = std::uint64_t{4} << 20;

// WorkerOptions with the environment and the defaults filled in, and every value checked.
struct Settings {
  static Result<Settings> Resolve(const WorkerOptions& options);

  bool Enables(std::string_view transport) const {
    return transports.empty() || std::ranges::count(transports, transport) != 0;
  }

  std::vector<std::string> transports;  // Empty: all that work.
  std::vector<std::string> devices;     // Empty: all that are up.
  LogLevel log = LogLevel::kWarning;
  std::uint64_t unexpected_budget = std::uint64_t{64} << 20;
  std::uint64_t eager_limit = std::uint64_t{256} << 10;
  Duration peer_timeout = std::chrono::seconds(20);
  Duration connect_timeout = std::chrono::seconds(30);
  Duration close_timeout = std::chrono::seconds(30);
  Duration spin = std::chrono::microseconds(100);

  // Each of the above with its origin, for people.
  std::vector<HostInfo::Setting> report;
};

}  // namespace towline::core
