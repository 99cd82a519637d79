#pragma once

#include <algorithm>
#include <chrono>

namespace towline::provider {

// The end of one of libfabric's timeouts. A negative one has none.
class Deadline {
  using Clock = std::chrono::steady_clock;
  using Milliseconds = std::chrono::milliseconds;

 public:
  explicit Deadline(int timeout_ms)
      : end_(timeout_ms < 0 ? Clock::time_point::max() : Clock::now() + Milliseconds(timeout_ms)) {}

  Clock::time_point end() const { return end_; }
  bool passed() const { return Clock::now() >= end_; }
  // As poll takes it.
  int left_ms() const {
    if (end_ == Clock::time_point::max()) return -1;
    return std::max(0, static_cast<int>(ceil<Milliseconds>(end_ - Clock::now()).count()));
  }

 private:
  Clock::time_point end_;
};

}  // namespace towline::provider
