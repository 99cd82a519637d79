#include "core/protocol/fences.h"

#include "core/protocol/sender.h"

namespace towline::core {

Fences::Fences(TimerQueue& timers, Sender& sender)
    : sender_(sender), lift_(timers, [&sender] { sender.LiftFences(); }) {}

void Fences::OnDone(PendingAccess& access) {
  in_flight_.Remove(access);
  if (in_flight_.empty()) lift_.StartAt(Instant());
}

bool Fences::Lift() {
  while (in_flight_.empty() && !ids_.empty()) {
    ids_.pop_front();
    while (!accesses_.empty() && !Holds(accesses_.front()->id)) {
      PendingAccess& access = *accesses_.front();
      in_flight_.PushBack(access);
      access.Begin();
    }
    while (!sends_.empty() && !Holds(sends_.front()->header.id))
      sender_.Release(*sends_.PopFront());
  }
  return ids_.empty();
}

}  // namespace towline::core
