#pragma once

#include <cstdint>
#include <deque>
#include <string_view>

#include "core/base/intrusive_list.h"
#include "core/base/timer.h"
#include "core/protocol/send.h"

namespace towline::core {

class Fences;

// As OperationInfo::awaits.
inline constexpr std::string_view kAwaitsFence = "the one-sided operations before its fence";

// A one-sided operation, as the Sender sees it. Flushes and the close wait for it, until it calls
// Sender::Retire. A fence waits only until it has had its effect, and not for its notification.
struct PendingAccess : ListLink<PendingAccess>, ListLink<Fences> {
  // Sets it going, once no fence holds it.
  virtual void Begin() = 0;
  virtual void OnNotified(const Status& status) = 0;

  std::uint64_t id = 0;
  Operation* notification = nullptr;  // From Sender::Notify until OnNotified.

 protected:
  ~PendingAccess() = default;
};

// The fences of an endpoint that still wait for earlier one-sided operations, and what was started
// behind them. A device, a mapping and frames keep no order with each other, so this side holds it.
class Fences {
 public:
  Fences(TimerQueue& timers, Sender& sender);

  // `id` is that of the next operation. For the first fence, then Await what is in flight.
  void Add(std::uint64_t id) {
    if (ids_.empty() || ids_.back() != id) ids_.push_back(id);
  }
  void Await(PendingAccess& access) { in_flight_.PushBack(access); }

  // A send leaves by Sender::Dequeue if it is cancelled.
  void Hold(SendOperation& send) { sends_.PushBack(send); }
  void Hold(PendingAccess& access) { accesses_.PushBack(access); }
  bool Holds(std::uint64_t id) const { return !ids_.empty() && id >= ids_.front(); }

  // It has had its effect, or never will.
  void OnDone(PendingAccess& access);
  // Starts what no longer has to wait. Returns whether no fence is left.
  bool Lift();

 private:
  Sender& sender_;
  std::deque<std::uint64_t> ids_;
  IntrusiveList<PendingAccess, Fences> in_flight_;
  IntrusiveList<PendingAccess, Fences> accesses_;
  IntrusiveList<SendOperation, AwaitingTurn> sends_;
  // An access ends in the middle of a device's or a lane's work, which is no place to start more.
  Timer lift_;
};

}  // namespace towline::core
