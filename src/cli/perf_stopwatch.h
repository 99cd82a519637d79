#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

#include "cli/perf_run.h"

namespace towline::cli {

// Times stretches of `stride` steps, so that reading the clock does not become the measurement.
class Stopwatch {
 public:
  explicit Stopwatch(const Plan& plan)
      : stride_(std::max(std::min(plan.window, plan.iterations), plan.iterations / kMaxSamples)),
        one_way_(plan.test == Test::kLatency && !plan.one_sided() ? 0.5 : 1) {
    samples_.reserve(plan.iterations / stride_);
    start_ = lap_ = Clock::now();
  }

  std::uint64_t stride() const { return stride_; }

  // The last stretch may be short, and then gives no sample.
  void Lap(std::uint64_t steps) {
    const Clock::time_point now = Clock::now();
    if (steps == stride_) samples_.push_back(PerStep(now - std::exchange(lap_, now), steps));
  }

  Measurement Stop(std::uint64_t steps) {
    const double mean = PerStep(Clock::now() - start_, steps);
    std::ranges::sort(samples_);
    return {mean, samples_[samples_.size() / 2], samples_[samples_.size() * 99 / 100]};
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr std::uint64_t kMaxSamples = 10'000'000;

  double PerStep(Clock::duration time, std::uint64_t steps) const {
    return one_way_ * std::chrono::duration<double, std::micro>(time).count() /
           static_cast<double>(steps);
  }

  std::uint64_t stride_;
  double one_way_;
  std::vector<double> samples_;
  Clock::time_point start_;
  Clock::time_point lap_;
};

}  // namespace towline::cli
