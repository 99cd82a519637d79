#include "core/handles/yielding_mutex.h"

#include <chrono>

namespace towline::core {
namespace {

// Longer than most calls and rounds of polling, and much shorter than a sleep and a wake-up.
constexpr std::chrono::microseconds kLongestSpin{3};

template <typename Done>
bool SpinUntil(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

void YieldingMutex::Contend() {
  contenders_.fetch_add(1, std::memory_order_relaxed);
  const auto take = [this] {
    return owner_.load(std::memory_order_relaxed) == std::thread::id() && mutex_.try_lock();
  };
  if (!SpinUntil(take)) mutex_.lock();
  contenders_.fetch_sub(1, std::memory_order_relaxed);
  contended_locks_.fetch_add(1, std::memory_order_relaxed);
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
