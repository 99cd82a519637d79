#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#include "core/base/intrusive_list.h"
#include "core/handles/wakeups.h"
#include "core/worker/worker_core.h"

namespace towline::core {

class Sharing;

// The threads that wait on one worker, as leader and followers. The leader polls, and sleeps on the
// event loop. Each follower sleeps until what it waits for has come, or until it is wanted as the
// leader. The progress thread polls only while there is no leader.
//
// Every method needs the worker's lock.
class Waiters {
 public:
  // What ends a wait, apart from its timeout and the end of the worker.
  struct Until {
    const Operation* done = nullptr;  // If null, whatever happens does.
    bool woken = false;               // Worker::Wake does too.
  };

  Waiters(Sharing& sharing, WorkerCore& worker) : sharing_(sharing), worker_(worker) {}

  Status Open();
  // Once the engine has stopped. Returns when nobody sleeps on a descriptor any more.
  void Close();

  // As Worker's. Wait returns false if the timeout has passed first.
  bool Progress();
  bool Wait(Until until, Duration timeout);
  void Wake();
  bool Arm();
  int fd() const { return epoll_.get(); }

  // The progress thread's work, until `stop` is set and InterruptBackground has been called.
  void PollInBackground(const bool& stop, Engine::Callbacks callbacks);
  void InterruptBackground();

  // If not, OnChange and Notify have nobody to tell.
  bool any() const { return present_ != 0 || foreign_bell_.armed(); }
  // Something has happened that Worker::Wait should return for.
  void OnNews() { has_news_ = true; }
  // A call may have made work due that those who sleep on descriptors do not know of.
  void OnChange() {
    ++changes_;
    leaders_bell_.Ring();
    backgrounds_bell_.Ring();
    foreign_bell_.Ring();
  }
  // Before a thread runs the application's code, which may take long or wait in its turn.
  void StepDown();
  // Before the lock is released: wakes those who have reason to go on.
  [[gnu::always_inline]] void Notify() {
    if (has_news_ || completions_ != worker_.completed_operations) Announce();
    if (leader_ == nullptr && (!followers_.empty() || background_awaits_vacancy_)) FindLeader();
  }

 private:
  class Waiter;
  class Background;

  struct Follower : ListLink<Waiters> {
    explicit Follower(const Waiter& waiter) : waiter(waiter) {}

    void Wake() {
      Unlink();
      semaphore.Wake();
    }

    const Waiter& waiter;
    Semaphore semaphore;
  };

  bool IsWantedElsewhere() const;
  void Announce();
  void WakeSatisfied();
  void FindLeader();
  void Follow(const Waiter& waiter, Duration timeout);
  void Poll(const Waiter* waiter);
  void NotePoll(Instant when) { polled_at_.store(when, std::memory_order_relaxed); }
  Instant polled_at() const { return polled_at_.load(std::memory_order_relaxed); }
  void StandBy(Duration time);
  void SleepOn(EventFd& bell, Engine::Sleep sleep);

  Sharing& sharing_;
  WorkerCore& worker_;
  int present_ = 0;  // Waiters, and the progress thread.
  const Waiter* leader_ = nullptr;
  IntrusiveList<Follower, Waiters> followers_;
  const Follower* successor_ = nullptr;  // It has been woken to lead.
  std::atomic<Instant> polled_at_{};     // By any thread but the progress thread.
  bool is_called_often_ = false;
  std::uint64_t changes_ = 0;

  bool has_news_ = false;          // That is yet to be announced.
  std::uint64_t completions_ = 0;  // That have been.
  PerThreadFlag news_;
  PerThreadFlag woken_;

  // Each sleeper has its own, or one could take another's wake-up.
  EventFd leaders_bell_;
  EventFd backgrounds_bell_;
  EventFd foreign_bell_;  // For the application's event loop.
  UniqueFd epoll_;        // Of that and the engine's descriptor.
  int sleepers_ = 0;      // On the first two.
  Semaphore background_;
  bool background_awaits_vacancy_ = false;
};

}  // namespace towline::core
