#pragma once

#include <algorithm>
#include <chrono>

#include "core/base/clock.h"

namespace towline::ud {

// An acknowledgement that nobody asked for waits this long for data to ride on.
inline constexpr Duration kAckDelay = std::chrono::milliseconds(1);
// Silence mostly means that the peer computes. This bounds the delay once it has finished.
inline constexpr Duration kLongestTimeout = std::chrono::milliseconds(250);

constexpr Duration BackOff(Duration timeout, unsigned failures) {
  return std::min(timeout * (1 << std::min(failures, 16U)), kLongestTimeout);
}

// The smoothed round trip and its variation, as in RFC 6298.
class RoundTrip {
 public:
  Duration smoothed() const { return smoothed_; }
  Duration timeout() const { return smoothed_ + (4 * variation_) + kAckDelay; }

  void Add(Duration sample) {
    // A sample includes any time in which either side did not poll, which may be minutes.
    sample = std::min({sample, 2 * timeout(), kLongestTimeout});
    if (!std::exchange(measured_, true)) {
      smoothed_ = sample;
      variation_ = sample / 2;
      return;
    }
    variation_ += (std::chrono::abs(sample - smoothed_) - variation_) / 4;
    smoothed_ += (sample - smoothed_) / 8;
  }

 private:
  Duration smoothed_ = std::chrono::milliseconds(2);
  Duration variation_ = std::chrono::milliseconds(1);
  bool measured_ = false;
};

}  // namespace towline::ud
