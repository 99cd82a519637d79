// One measurement, as each of its two sides runs it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "towline/towline.h"

namespace towline::cli {

enum class Test : std::uint8_t { kLatency, kBandwidth, kDuplex };
inline constexpr std::array<const char*, 3> kTestNames = {"latency", "bandwidth", "duplex"};
enum class Op : std::uint8_t { kTag, kMessage, kPut, kGet, kAtomic };
inline constexpr std::array<const char*, 5> kOpNames = {"tag", "message", "put", "get", "atomic"};

enum class Place : std::uint8_t { kHost, kCuda };

// The client's private data, and the server's first message, whose immediate data is its
// --max-memory in MiB. It changes whenever the exchange below does.
inline constexpr std::string_view kPerfProtocol = "towline perf 4";

struct Plan {
  static constexpr std::uint64_t kMaxIterations = 1'000'000'000;
  static constexpr std::uint64_t kMaxWindow = 65536;
  static constexpr std::uint64_t kMaxMemory = std::uint64_t{4} << 30;  // For each side's buffers.
  static constexpr std::uint64_t kColdBytes = std::uint64_t{512} << 20;
  static constexpr std::uint64_t kPage = 4096;
  static constexpr std::uint64_t kAnyOffset = kPage;

  Status Check() const;
  // For one that has passed Check: whether the server's buffers fit.
  Status CheckServer(std::uint64_t max_memory) const;
  bool one_sided() const { return op >= Op::kPut; }

  Test test = Test::kLatency;
  Op op = Op::kTag;
  std::uint64_t size = 0;
  std::uint64_t iterations = 0;
  std::uint64_t window = 1;
  bool verify = false;
  bool poll = false;
  bool cold = false;
  std::uint64_t beside = 0;           // The size of the messages that stream meanwhile.
  std::uint64_t offset = kAnyOffset;  // Of the buffers, in their page.
  bool unregistered = false;          // Only the client needs to know.
  Place memory = Place::kHost;        // Each side has its own.
};

// For latency, these are half a round trip, or the whole of a one-sided operation. For bandwidth,
// the time per message, with percentiles taken over windows of messages.
struct Measurement {
  double mean_us = 0;
  double p50_us = 0;
  double p99_us = 0;
  double beside_mib_per_s = 0;
};

Result<Measurement> RunAsClient(Worker& worker, Endpoint& server, const Plan& plan);

// Runs the client's next plan. Returns false if it has closed instead.
Result<bool> RunAsServer(Worker& worker, Endpoint& client, std::uint64_t max_memory, Place memory);

}  // namespace towline::cli
