#pragma once

#include <linux/futex.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "core/base/thread.h"

namespace towline::shm {

// A shared word from which a peer reads that this process lives, with no system call.
//
// It is a robust futex: the kernel marks it when the thread that holds it ends, however that comes
// about. The application's threads may end at any time, so a sleeping one of ours holds it.
class LifeSign {
 public:
  // If not, the process may still live: the word may never have been held.
  static bool Shows(const std::atomic<std::uint32_t>& word) {
    const std::uint32_t holder = word.load(std::memory_order_acquire);
    return holder != 0 && (holder & FUTEX_OWNER_DIED) == 0;
  }

  explicit LifeSign(std::atomic<std::uint32_t>& word) : word_(word) {}
  ~LifeSign() { Advance(Stage::kEnding); }

  // Does nothing if it has begun. If it fails, peers only take longer to find out.
  void Begin();

 private:
  enum class Stage : std::uint8_t { kNotBegun, kHeld, kEnding };

  void Hold();
  void Advance(Stage stage);
  void Await(Stage stage);

  std::atomic<std::uint32_t>& word_;
  // Unlike a pthread mutex, this keeps its pointers out of the memory that peers can write.
  robust_list_head list_{};
  robust_list entry_{};
  std::mutex mutex_;
  std::condition_variable advanced_;
  Stage stage_ = Stage::kNotBegun;
  core::Thread thread_;
};

}  // namespace towline::shm
