#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace towline::core {

// A recursive mutex whose holder can let others in. A thread that polls would otherwise take it
// back before any other had seen it free.
//
// It is a biased lock. An atomic instruction waits until the message before it has reached the
// peer's cache line, which costs a third of the message rate. So a thread that has long been the
// only one to take the mutex then takes it by plain stores. The next thread to come revokes that
// bias, and pays with membarrier(2) for the ordering that both need.
class YieldingMutex {
 public:
  YieldingMutex();

  [[gnu::always_inline]] void Lock() {
    const Thread self = __builtin_thread_pointer();
    if (owner_.load(std::memory_order_relaxed) == self) {
      ++nesting_;
      return;
    }
    if (favourite_.load(std::memory_order_relaxed) != self || !TryByBias()) LockMutex(self);
    owner_.store(self, std::memory_order_relaxed);
  }
  // Succeeds only by the bias, which takes no call, and only if `wanted` then returns true.
  template <typename Wanted>
  [[gnu::always_inline]] bool TryLockIf(Wanted wanted) {
    if (!TryAsFavourite()) return false;
    if (!wanted()) {
      held_by_bias_.store(false, std::memory_order_release);
      return false;
    }
    owner_.store(__builtin_thread_pointer(), std::memory_order_relaxed);
    return true;
  }
  [[gnu::always_inline]] void Unlock() {
    if (nested()) {
      --nesting_;
      return;
    }
    owner_.store(nullptr, std::memory_order_relaxed);
    holds_mutex_ ? UnlockMutex() : held_by_bias_.store(false, std::memory_order_release);
  }

  // Returns what `step` does, if the bias lets this thread run it at once, and otherwise false. The
  // step must not lock.
  template <typename Step>
  [[gnu::always_inline]] bool TryBriefly(Step step) {
    if (!TryAsFavourite()) return false;
    const bool result = step();
    held_by_bias_.store(false, std::memory_order_release);
    return result;
  }

  // These three are for its holder.
  bool nested() const { return nesting_ != 0; }
  bool contended() const { return contenders_.load(std::memory_order_relaxed) != 0; }
  // Unlocks it until one of the contenders has had it.
  void Yield();

 private:
  using Thread = const void*;  // Unlike its std::thread::id, this takes no call to find.

  // Either this sees the revocation, or Revoke sees this store, since its barrier runs on this CPU
  // too.
  [[gnu::always_inline]] bool TryByBias() {
    held_by_bias_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (biased_.load(std::memory_order_relaxed)) return true;
    held_by_bias_.store(false, std::memory_order_release);
    return false;
  }
  [[gnu::always_inline]] bool TryAsFavourite() {
    return favourite_.load(std::memory_order_relaxed) == __builtin_thread_pointer() &&
           owner_.load(std::memory_order_relaxed) == nullptr && TryByBias();
  }
  void LockMutex(Thread self);
  void UnlockMutex();
  template <typename Wait>
  void Contend(Wait wait);
  void Revoke();
  void CountRun(Thread self);

  std::mutex mutex_;
  std::atomic<Thread> owner_ = nullptr;
  int nesting_ = 0;
  bool holds_mutex_ = false;
  std::atomic<std::uint32_t> contenders_ = 0;
  std::atomic<std::uint32_t> contended_locks_ = 0;

  // It is chosen once, so that only one thread ever writes held_by_bias_.
  std::atomic<Thread> favourite_ = nullptr;
  std::atomic<bool> biased_ = false;
  std::atomic<bool> held_by_bias_ = false;
  const bool can_revoke_;
  Thread runner_ = nullptr;  // It has taken mutex_ run_ times in a row.
  std::uint32_t run_ = 0;
};

}  // namespace towline::core
