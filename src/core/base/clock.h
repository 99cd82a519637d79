#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

#include "towline/types.h"

namespace towline::core {

using Instant = std::chrono::time_point<std::chrono::steady_clock, Duration>;
inline constexpr Instant kNever = Instant::max();

// Saturates, so that kForever stays for ever.
inline Instant After(Instant start, Duration delay) {
  return delay >= kNever - start ? kNever : start + std::max(delay, Duration::zero());
}

inline timespec ToTimespec(Duration duration) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(duration);
  return {.tv_sec = seconds.count(), .tv_nsec = (duration - seconds).count()};
}

// The only source of time in a worker. Tests override it.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual Instant Now() const { return std::chrono::steady_clock::now(); }
  // Cheaper, and behind Now by up to a tick of the kernel's, which is at most 10 ms.
  virtual Instant CoarseNow() const {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return Instant(std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec));
  }
};

}  // namespace towline::core
