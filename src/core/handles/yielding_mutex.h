#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

namespace towline::core {

// A recursive mutex whose holder can let others in. A thread that polls would otherwise take it
// back before any other had seen it free.
class YieldingMutex {
 public:
  void Lock() {
    const std::thread::id self = std::this_thread::get_id();
    if (owner_.load(std::memory_order_relaxed) == self) {
      ++nesting_;
      return;
    }
    if (!mutex_.try_lock()) [[unlikely]] {
      Contend();
    }
    owner_.store(self, std::memory_order_relaxed);
  }
  void Unlock() {
    if (nested()) {
      --nesting_;
      return;
    }
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

  // These three are for its holder.
  bool nested() const { return nesting_ != 0; }
  bool contended() const { return contenders_.load(std::memory_order_relaxed) != 0; }
  // Unlocks it until one of the contenders has had it.
  void Yield();

 private:
  void Contend();

  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  int nesting_ = 0;
  std::atomic<std::uint32_t> contenders_ = 0;
  std::atomic<std::uint32_t> contended_locks_ = 0;
};

}  // namespace towline::core
