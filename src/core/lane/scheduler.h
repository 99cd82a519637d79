#pragma once

#include <utility>

#include "core/base/intrusive_list.h"

namespace towline::core {

// The base by which a lane is on a Scheduler's lists.
struct Scheduled : ListLink<Scheduled> {};

// The lanes of one transport that have work due. An idle lane is on no list, so it costs no time.
//
// `Lane` derives from Scheduled, and has `bool Service()`, which returns whether anything happened.
template <typename Lane>
class Scheduler {
 public:
  Scheduler() = default;
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() { DeleteDeferred(); }

  // If so, the worker must not sleep.
  bool has_due() const { return !due_.empty(); }

  // Has the lane serviced by the next ServiceDue. It keeps its place if it is due already.
  void Schedule(Lane& lane) {
    if (!due_.Linked(lane)) due_.PushBack(lane);
  }

  // Services each lane that is due, once: one that schedules itself again waits for the next call.
  // Returns whether anything happened.
  bool ServiceDue() { return has_due() && ServiceRound(); }

  // Takes over a lane that was made by `new`, while one of its methods may still be on the stack.
  // It is not serviced again, even if it is scheduled.
  void DeferDelete(Lane& lane) { deferred_.PushBack(lane); }
  bool has_deferred() const { return !deferred_.empty(); }
  // Call it where no lane's method is on the stack.
  void DeleteDeferred() {
    while (const Lane* lane = deferred_.PopFront()) delete lane;
  }

 private:
  using List = IntrusiveList<Lane, Scheduled>;

  bool ServiceRound() {
    List round(std::move(due_));
    bool progressed = false;
    while (Lane* lane = round.PopFront()) progressed |= lane->Service();
    return progressed;
  }

  List due_;
  List deferred_;
};

}  // namespace towline::core
