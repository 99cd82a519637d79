// One measurement, as each of its two sides runs it.
#pragma once

#include <cstdint>
#include <string_view>

#include "towline/towline.h"

namespace towline::cli {

enum class Test : std::uint8_t { kLatency, kBandwidth };
enum class Op : std::uint8_t { kTag, kMessage };

// The client's private data. It changes whenever the exchange below does.
inline constexpr std::string_view kPerfProtocol = "towline perf 1";

struct Plan {
  static constexpr std::uint64_t kMaxIterations = 1'000'000'000;
  static constexpr std::uint64_t kMaxWindow = 65536;
  static constexpr std::uint64_t kMaxMemory = std::uint64_t{4} << 30;  // For each side's buffers.

  Status Check() const;

  Test test = Test::kLatency;
  Op op = Op::kTag;
  std::uint64_t size = 0;
  std::uint64_t iterations = 0;
  std::uint64_t window = 1;
  bool verify = false;
};

// For latency, these are half a round trip. For bandwidth, the time per message, with percentiles
// taken over windows of messages.
struct Measurement {
  double mean_us = 0;
  double p50_us = 0;
  double p99_us = 0;
};

Result<Measurement> RunAsClient(Worker& worker, Endpoint& server, const Plan& plan);

// Runs the client's next plan. Returns false if it has closed instead.
Result<bool> RunAsServer(Worker& worker, Endpoint& client);

}  // namespace towline::cli
