#pragma once

#include <atomic>
#include <cstdint>

namespace towline::dc {

// The ids of an initiator's work requests count up. Their top bits name the initiator.
using WorkId = std::uint64_t;
inline constexpr int kInitiatorShift = 56;
constexpr WorkId FirstWorkId(std::size_t initiator) {
  return (WorkId{initiator} << kInitiatorShift) + 2;
}
constexpr std::size_t InitiatorOf(WorkId id) { return id >> kInitiatorShift; }

// Lets the control thread take an initiator from a worker that computes. The worker uses the queue
// pair only while it holds the lock. When free, the lock holds the id of the last work, and
// revoking it takes that id. So it cannot be revoked while later work is outstanding, or being
// posted.
class InitiatorLock {
 public:
  // The worker's side. TryLock fails once it has been revoked, even if it was granted to another.
  [[nodiscard]] bool TryLock(WorkId last) {
    return last_.compare_exchange_strong(last, kLocked, std::memory_order_acquire);
  }
  void Unlock(WorkId last) { last_.store(last, std::memory_order_release); }
  void MarkDone(WorkId id) { done_.store(id, std::memory_order_relaxed); }
  bool wanted() const { return wanted_.load(std::memory_order_relaxed); }

  // The control thread's side.
  WorkId last() const { return last_.load(std::memory_order_relaxed); }
  WorkId done() const { return done_.load(std::memory_order_relaxed); }
  void Want() { wanted_.store(true, std::memory_order_relaxed); }
  [[nodiscard]] bool RevokeAfter(WorkId id) {
    return id != kLocked && last_.compare_exchange_strong(id, kRevoked, std::memory_order_acquire);
  }
  void GrantAt(WorkId id) {
    wanted_.store(false, std::memory_order_relaxed);
    Unlock(id);
  }

 private:
  static constexpr WorkId kLocked = 0;
  static constexpr WorkId kRevoked = 1;

  std::atomic<WorkId> last_ = kRevoked;
  std::atomic<WorkId> done_ = kLocked;
  std::atomic<bool> wanted_ = false;
};

}  // namespace towline::dc
