#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/base/clock.h"

namespace towline::core {

class Timer;

// A worker's running timers, in a binary heap. It has room for all that exist, so that starting one
// cannot run out of memory.
class TimerQueue {
 public:
  explicit TimerQueue(const Clock& clock) : clock_(clock) {}

  Instant next_expiry() const { return heap_.empty() ? kNever : heap_.front().expiry; }

  // Fires those that are due. Timers that they start can wait for the next call.
  void Fire(Instant now);

 private:
  friend Timer;

  struct Entry {
    Instant expiry;
    Timer* timer;
  };

  void MakeRoom() {
    if (timers_ == heap_.capacity()) heap_.reserve(std::max<std::size_t>(64, 2 * timers_));
    ++timers_;
  }
  void Insert(Timer& timer, Instant expiry);
  void Erase(Timer& timer);
  void Sift(std::size_t hole, Entry entry);

  const Clock& clock_;
  std::vector<Entry> heap_;
  std::size_t timers_ = 0;
};

// Fires once for each Start. Its action may restart or destroy it.
class Timer {
 public:
  // Each endpoint and operation has room for timers, so an action captures just one pointer.
  template <typename Action>
  Timer(TimerQueue& queue, Action action)
      : queue_(queue),
        run_([](void* capture) { std::bit_cast<Action>(capture)(); }),
        capture_(std::bit_cast<void*>(action)) {
    queue_.MakeRoom();
  }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() {
    Stop();
    --queue_.timers_;
  }

  bool running() const { return index_ != kStopped; }

  void Start(Duration delay);
  void StartAt(Instant expiry);
  void Stop() {
    if (running()) queue_.Erase(*this);
  }

 private:
  friend TimerQueue;
  static constexpr std::size_t kStopped = SIZE_MAX;

  TimerQueue& queue_;
  void (*run_)(void*);
  void* capture_;
  std::size_t index_ = kStopped;
};

// A timeout on a peer's answer. It must not count time in which this worker was stalled and could
// not have read that answer (G6). So it runs in slices, and a stall of any length uses up only one.
class PeerTimeout {
 public:
  PeerTimeout(TimerQueue& queue, const Clock& clock, absl::AnyInvocable<void()> action)
      : clock_(clock), timer_(queue, [this] { OnSlice(); }), action_(std::move(action)) {}

  void Start(Duration timeout);
  void Stop() { timer_.Stop(); }

 private:
  void StartSlice();
  void OnSlice();

  const Clock& clock_;
  Timer timer_;
  absl::AnyInvocable<void()> action_;
  Duration slice_{};
  Duration remaining_{};
  Instant slice_start_{};
};

}  // namespace towline::core
