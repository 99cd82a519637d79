#pragma once

#include <rdma/fi_eq.h>

#include <atomic>
#include <condition_variable>
#include <vector>

#include "provider/deadline.h"
#include "provider/descriptor.h"
#include "provider/domain.h"

namespace towline::provider {

// What a completion queue or a counter drives, and sleeps on: the workers of the endpoints that are
// bound to it, and an alarm. Its descriptors are made when first needed. Functions that return an
// int return 0 or a negative FI_E*.
class WaitObject {
 public:
  static bool Supports(fi_wait_obj kind) {
    return kind == FI_WAIT_NONE || kind == FI_WAIT_UNSPEC || kind == FI_WAIT_FD ||
           kind == FI_WAIT_YIELD;
  }

  WaitObject(Domain& domain, fi_wait_obj kind) : domain_(domain), kind_(kind) {}
  WaitObject(const WaitObject&) = delete;
  WaitObject& operator=(const WaitObject&) = delete;
  ~WaitObject();

  // Both do nothing a second time.
  int Watch(Worker& worker);
  void Unwatch(Worker& worker);

  void Progress() {
    for (Worker* worker : workers_) domain_.Progress(*worker);
  }

  // FI_GETWAIT and FI_GETWAITOBJ.
  int Control(int command, void* argument);

  // On success the descriptor becomes readable once there is work, or Ring is called. -FI_EAGAIN
  // means that there is work now.
  int Arm();
  // The same for the application, which may have a call to repeat first.
  int TryWait() {
    const std::uint64_t now = domain_.invitations();
    return std::exchange(invitations_seen_, now) != now ? -FI_EAGAIN : Arm();
  }
  // Any call on a worker undoes its Arm, so the domain does this to an armed object after each.
  void Rearm() {
    if (!ArmWorkers()) Ring();
  }
  // The owner has changed.
  void Ring() {
    if (armed_) RingArmed();
  }

  // Without the domain's lock, until there may be news or the deadline has passed. -FI_EINTR means
  // that Signal was called, or that the thread got a signal.
  int Sleep(const Deadline& deadline);
  // Ends the current sleeps, or else the next. It needs no lock.
  void Signal();

 private:
  int Open();
  int Listen(int fd);
  bool ArmWorkers();
  [[gnu::noinline]] void RingArmed();
  int Poll(const Deadline& deadline);

  Domain& domain_;
  const fi_wait_obj kind_;
  std::vector<Worker*> workers_;
  Descriptor alarm_;  // An eventfd.
  Descriptor epoll_;  // Of the alarm and the workers.
  bool listening_ = false;
  bool armed_ = false;
  // One thread polls and wakes the others, so that none resets the alarm under another.
  bool polling_ = false;
  std::condition_variable_any poll_ended_;
  std::atomic<bool> signalled_ = false;
  std::uint64_t signals_seen_ = 0;
  std::uint64_t invitations_seen_ = domain_.invitations();
};

}  // namespace towline::provider
