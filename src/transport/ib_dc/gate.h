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

// Lets a sideline take an initiator from a worker that computes. The worker uses the queue pair
// only between Enter and Leave. The gate holds the id of its last work, and shutting it takes that
// id, so it cannot be shut on work that is outstanding, or that is being posted.
class Gate {
 public:
  // The worker's side. Enter fails once it has been shut, even if it is open again for another.
  [[nodiscard]] bool Enter(WorkId last) {
    return last_.compare_exchange_strong(last, kEntered, std::memory_order_acquire);
  }
  void Leave(WorkId last) { last_.store(last, std::memory_order_release); }
  void MarkDone(WorkId id) { done_.store(id, std::memory_order_relaxed); }
  bool wanted() const { return wanted_.load(std::memory_order_relaxed); }

  // The sideline's side.
  WorkId last() const { return last_.load(std::memory_order_relaxed); }
  WorkId done() const { return done_.load(std::memory_order_relaxed); }
  void Want() { wanted_.store(true, std::memory_order_relaxed); }
  [[nodiscard]] bool ShutAfter(WorkId id) {
    return id != kEntered && last_.compare_exchange_strong(id, kShut, std::memory_order_acquire);
  }
  void OpenAt(WorkId id) {
    wanted_.store(false, std::memory_order_relaxed);
    Leave(id);
  }

 private:
  static constexpr WorkId kEntered = 0;
  static constexpr WorkId kShut = 1;

  std::atomic<WorkId> last_ = kShut;
  std::atomic<WorkId> done_ = kEntered;
  std::atomic<bool> wanted_ = false;
};

}  // namespace towline::dc
