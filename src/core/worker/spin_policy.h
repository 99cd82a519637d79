#pragma once

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "towline/types.h"

namespace towline::core {

// Decides whether a wait spins before it sleeps. Spinning is worse than useless if the peer needs
// this very CPU to answer. So when a spin has failed and another thread turns out to have been
// waiting for the CPU, the next waits sleep at once: twice as many each time that this recurs.
class SpinPolicy {
 public:
  bool backing_off() const { return waits_to_skip_ != 0; }

  // Once for each wait.
  bool ShouldSpin() {
    if (waits_to_skip_ == 0) return true;
    --waits_to_skip_;
    return false;
  }

  // Where system calls are slow, as in a sandbox or an emulator, so is waking up. The default spin
  // then grows to at least this, from the time that it takes to prepare a sleep.
  Duration least_spin() const { return least_spin_; }
  void OnPreparedToSleep(Duration cost) {
    // The better of two, since an interrupt spoils one.
    const Duration typical = std::min(cost, std::exchange(latest_cost_, cost));
    least_spin_ = std::min(kSpinPerCost * typical, kLongestDefaultSpin);
  }

  // For a wait that is about to sleep anyway. With a CPU of its own this costs nothing that
  // matters.
  static bool IsCpuContended() {
    const long before = Preemptions();
    sched_yield();
    return Preemptions() != before;
  }
  void OnSpunInVain(bool contended) {
    back_off_ = contended ? std::min((2 * back_off_) + 1, kMaxBackOff) : back_off_ / 2;
    if (contended) waits_to_skip_ = back_off_;
  }

 private:
  static constexpr int kMaxBackOff = 255;
  static constexpr int kSpinPerCost = 16;
  static constexpr Duration kLongestDefaultSpin = std::chrono::milliseconds(1);

  static long Preemptions() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
  }

  Duration latest_cost_{};
  Duration least_spin_{};
  int back_off_ = 0;
  int waits_to_skip_ = 0;
};

}  // namespace towline::core
