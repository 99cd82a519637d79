#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "core/base/clock.h"

namespace towline::shm {

// Says when the reader of a stream should wait for its writer to get ahead: temporal slipping.
//
// A reader that is close behind prefetches the very lines that the writer is about to fill. If
// their cores share no cache, the writer then waits for each one, stays slow, and so never gets
// away. A writer that is slow for reasons of its own looks the same, and slips would only delay its
// messages. So they go on only while the stream is clearly faster than it was without them.
class Slip {
 public:
  static constexpr Duration kLength = std::chrono::microseconds(4);

  // After each stretch of 32 frames. Returns whether to wait for kLength, if the writer is near.
  bool IsDue(core::Instant now) {
    // The shorter of two, since an interrupt spoils one.
    const Duration stretch = now - std::exchange(stretch_began_, now);
    const Duration pace = std::min(stretch, std::exchange(last_stretch_, stretch));
    if (slips_left_ != 0) {
      deadline_ += allowance_;
      if (now <= deadline_ && --slips_left_ != 0) return true;
      // After a good trial too, the next must know the pace without slips.
      backoff_ = slips_left_ == 0 ? kLeastRest : std::min(2 * backoff_, kMostRest);
      rest_ = backoff_;
      slips_left_ = 0;
    }
    if (rest_ != 0) --rest_;
    if (rest_ != 0 || pace < kLength / 2 || pace > 8 * kLength) return false;
    slips_left_ = kSlipsPerTrial;
    allowance_ = pace * 7 / 8;
    deadline_ = now + kLength;
    return true;
  }

 private:
  // All in stretches.
  static constexpr std::uint32_t kSlipsPerTrial = 64;
  static constexpr std::uint32_t kLeastRest = 4;
  static constexpr std::uint32_t kMostRest = 4096;

  core::Instant stretch_began_{};
  Duration last_stretch_{};
  // While it slips: the time that each stretch may take, and when the last was to have ended.
  Duration allowance_{};
  core::Instant deadline_{};
  std::uint32_t slips_left_ = 0;
  std::uint32_t rest_ = 0;
  std::uint32_t backoff_ = kLeastRest;
};

}  // namespace towline::shm
