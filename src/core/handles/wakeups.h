// The ways in which one thread of a worker tells another to look again. All are used under the
// worker's lock, apart from the sleep itself.
#pragma once

#include <semaphore.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "core/base/clock.h"
#include "core/base/unique_fd.h"

namespace towline::core {

// For a thread that sleeps on nothing else. A wake-up before the sleep ends it at once.
class Semaphore {
 public:
  Semaphore() { sem_init(&semaphore_, /*pshared=*/0, 0); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;
  ~Semaphore() { sem_destroy(&semaphore_); }

  void Wake() { sem_post(&semaphore_); }
  // Returns whether it was woken. A signal ends it early.
  bool Sleep(Duration timeout) {
    const timespec deadline =
        ToTimespec(After(std::chrono::steady_clock::now(), timeout).time_since_epoch());
    return sem_clockwait(&semaphore_, CLOCK_MONOTONIC, &deadline) == 0;
  }

 private:
  sem_t semaphore_{};
};

// For a thread that sleeps on descriptors. Ringing it costs nothing unless it is armed.
class EventFd {
 public:
  // Returns false with errno set.
  [[nodiscard]] bool Open() {
    fd_ = UniqueFd::Open([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
    return fd_.valid();
  }
  int fd() const { return fd_.get(); }

  bool armed() const { return armed_; }
  void Arm() {
    Disarm();
    armed_ = true;
  }
  void Disarm() {
    armed_ = false;
    eventfd_t count = 0;
    if (std::exchange(rung_, false)) eventfd_read(fd(), &count);
  }
  void Ring() {
    if (!armed_) return;
    armed_ = false;
    rung_ = true;
    eventfd_write(fd(), 1);
  }

 private:
  UniqueFd fd_;
  bool armed_ = false;
  bool rung_ = false;
};

// A flag that every thread gets to see once. With one flag for all, the first thread to clear it
// would leave the others asleep on a condition that has come true.
class PerThreadFlag {
 public:
  void Raise() {
    ever_raised_ = true;
    seen_by_.clear();
  }
  bool IsRaisedFor(std::thread::id thread) const {
    return ever_raised_ && std::ranges::find(seen_by_, thread) == seen_by_.end();
  }
  // Returns whether it was raised for this thread.
  bool Take() {
    const std::thread::id self = std::this_thread::get_id();
    if (!IsRaisedFor(self)) return false;
    try {
      seen_by_.push_back(self);
    } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): it then sees the flag once more.
    }
    return true;
  }

 private:
  bool ever_raised_ = false;
  std::vector<std::thread::id> seen_by_;
};

}  // namespace towline::core
