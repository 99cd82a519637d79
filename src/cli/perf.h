// towline perf: its options, and its two roles.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/perf_run.h"
#include "towline/towline.h"

namespace towline::cli {

struct PerfOptions {
  std::optional<std::string> transport;
  std::optional<std::size_t> cpu;
  bool shared = false;
  Place memory = Place::kHost;

  // The server's.
  bool once = false;
  std::uint64_t max_memory = std::uint64_t{1} << 30;  // In whole MiB.

  // The client's.
  Test test = Test::kLatency;
  Op op = Op::kTag;
  std::vector<std::uint64_t> sizes;
  std::optional<std::uint64_t> iterations;
  std::uint64_t window = 32;
  bool verify = false;
  bool poll = false;
  bool cold = false;
  std::uint64_t beside = 0;
  std::uint64_t offset = Plan::kAnyOffset;
  bool unregistered = false;
  bool json = false;
};

// Pins the process if the options say so, and makes its worker.
Result<Worker> StartWorker(const PerfOptions& options);

// Serves clients one after another. With `once`, returns how the first one fared.
Status Serve(const std::string& host_port, const PerfOptions& options,
             const std::function<Status(const std::string& address)>& on_listening);

// With no address, against a peer of its own.
Status Measure(const std::optional<std::string>& host_port, const PerfOptions& options);

}  // namespace towline::cli
