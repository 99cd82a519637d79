#include "core/base/timer.h"

namespace towline::core {

void TimerQueue::Fire(Instant now) {
  for (std::size_t quota = heap_.size(); quota != 0 && next_expiry() <= now; --quota) {
    Timer& timer = *heap_.front().timer;
    Erase(timer);
    timer.run_(timer.capture_);
  }
}

void TimerQueue::Insert(Timer& timer, Instant expiry) {
  heap_.emplace_back();
  Sift(heap_.size() - 1, {expiry, &timer});
}

void TimerQueue::Erase(Timer& timer) {
  const std::size_t hole = std::exchange(timer.index_, Timer::kStopped);
  const Entry last = heap_.back();
  heap_.pop_back();
  if (hole < heap_.size()) Sift(hole, last);
}

// Moves the hole up or down to where `entry` belongs, and puts it there.
void TimerQueue::Sift(std::size_t hole, Entry entry) {
  const auto fill_from = [&](std::size_t from) {
    heap_[hole] = heap_[from];
    heap_[hole].timer->index_ = hole;
    hole = from;
  };
  while (hole != 0 && entry.expiry < heap_[(hole - 1) / 2].expiry) fill_from((hole - 1) / 2);
  for (std::size_t child = 0; (child = (2 * hole) + 1) < heap_.size();) {
    if (child + 1 < heap_.size() && heap_[child + 1].expiry < heap_[child].expiry) ++child;
    if (entry.expiry <= heap_[child].expiry) break;
    fill_from(child);
  }
  heap_[hole] = entry;
  entry.timer->index_ = hole;
}

void Timer::Start(Duration delay) { StartAt(After(queue_.clock_.Now(), delay)); }

void Timer::StartAt(Instant expiry) {
  Stop();
  if (expiry != kNever) queue_.Insert(*this, expiry);
}

void PeerTimeout::Start(Duration timeout) {
  constexpr int kSlices = 8;
  if (timeout == kForever) return Stop();
  remaining_ = std::max(timeout, Duration::zero());
  slice_ = remaining_ / kSlices + Duration(1);
  StartSlice();
}

void PeerTimeout::StartSlice() {
  slice_start_ = clock_.Now();
  timer_.Start(std::min(slice_, remaining_));
}

void PeerTimeout::OnSlice() {
  // Ordinary lateness counts in full, so that the timeout does not stretch.
  const Duration elapsed = clock_.Now() - slice_start_;
  remaining_ -= elapsed > 2 * slice_ ? slice_ : elapsed;
  if (remaining_ > Duration::zero()) return StartSlice();
  action_();
}

}  // namespace towline::core
