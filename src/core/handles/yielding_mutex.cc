#include "core/handles/yielding_mutex.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>
#include <utility>

namespace towline::core {
namespace {

// Longer than most calls and rounds of polling, and much shorter than a sleep and a wake-up.
constexpr std::chrono::microseconds kLongestSpin{3};
// Such a run takes far longer than the revocation that may follow it.
constexpr std::uint32_t kRunForBias = 16'384;

bool Membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

template <typename Done>
bool SpinUntil(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

YieldingMutex::YieldingMutex()
    : can_revoke_(Membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {}

template <typename Wait>
void YieldingMutex::Contend(Wait wait) {
  contenders_.fetch_add(1, std::memory_order_relaxed);
  wait();
  contenders_.fetch_sub(1, std::memory_order_relaxed);
  contended_locks_.fetch_add(1, std::memory_order_relaxed);
}

[[gnu::noinline]] void YieldingMutex::LockMutex(Thread self) {
  if (!mutex_.try_lock()) {
    Contend([this] {
      const auto take = [this] {
        return owner_.load(std::memory_order_relaxed) == nullptr && mutex_.try_lock();
      };
      if (!SpinUntil(take)) mutex_.lock();
    });
  }
  if (biased_.load(std::memory_order_relaxed)) Contend([this] { Revoke(); });
  holds_mutex_ = true;
  CountRun(self);
}

void YieldingMutex::UnlockMutex() {
  holds_mutex_ = false;
  mutex_.unlock();
}

void YieldingMutex::Revoke() {
  biased_.store(false, std::memory_order_relaxed);
  Membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
  const auto has_left = [this] { return !held_by_bias_.load(std::memory_order_acquire); };
  while (!SpinUntil(has_left)) std::this_thread::sleep_for(kLongestSpin);
}

void YieldingMutex::CountRun(Thread self) {
  run_ = std::exchange(runner_, self) == self ? run_ + 1 : 0;
  if (run_ != kRunForBias || !can_revoke_) return;
  const Thread favourite = favourite_.load(std::memory_order_relaxed);
  if (favourite != self && favourite != nullptr) return;
  favourite_.store(self, std::memory_order_relaxed);
  biased_.store(true, std::memory_order_relaxed);
}

void YieldingMutex::Yield() {
  const std::uint32_t before = contended_locks_.load(std::memory_order_relaxed);
  Unlock();
  // The contender may be asleep, or need this very CPU.
  do {
    std::this_thread::yield();
  } while (contended_locks_.load(std::memory_order_relaxed) == before);
  Lock();
}

}  // namespace towline::core
