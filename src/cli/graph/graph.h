// towline graph: the bandwidth between every two ranks of a job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "towline/job.h"

namespace towline::cli {

// What each pair exchanges. All ranks must agree on it.
struct Load {
  static constexpr std::uint64_t kMaxSize = std::uint64_t{1} << 30;
  static constexpr std::uint64_t kMaxIterations = 1'000'000;
  static constexpr std::uint64_t kMaxWindow = 4096;

  bool operator==(const Load&) const = default;

  std::uint64_t size = 1 << 20;
  std::uint64_t iterations = 10;
  std::uint64_t window = 10;
};

struct GraphOptions {
  static constexpr std::size_t kMaxRanks = 4096;
  static constexpr std::size_t kMaxRanksDrawn = 1024;
  static constexpr std::size_t kMaxLocalRanks = 256;

  Load load;
  std::optional<std::string> transport;
  std::optional<Duration> timeout;
  std::optional<std::size_t> ranks;
  std::optional<std::string> svg;
  bool json = false;
};

// Both return the exit status, having said on standard error what failed.
int GraphAsRank(const GraphOptions& options, JobOptions job);
int GraphLocally(const GraphOptions& options, std::size_t ranks);

}  // namespace towline::cli
