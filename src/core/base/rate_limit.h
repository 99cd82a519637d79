#pragma once

#include "core/base/clock.h"

namespace towline::core {

// Admits so many events in each period, which begins with the first of them.
class RateLimit {
 public:
  RateLimit(int events, Duration period) : events_(events), period_(period) {}

  bool Admit(Instant now) {
    if (now >= period_end_) {
      period_end_ = now + period_;
      left_ = events_;
    }
    if (left_ == 0) return false;
    --left_;
    return true;
  }

 private:
  const int events_;
  const Duration period_;
  Instant period_end_ = Instant::min();
  int left_ = 0;
};

}  // namespace towline::core
