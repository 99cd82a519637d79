// The checker's rule for progress: a posted receive gets its message, whatever else is unreceived.
#include <algorithm>

#include "simulation/ledger.h"

namespace towline::simulation {

bool Ledger::IsOutstanding(const Operation& message) const {
  if (!message.is_message() || message.taker != nullptr) return false;
  // Whatever takes a pending message away also completes it.
  if (message.ended == 0) return true;
  const bool safe = message.link->live() || !Between(message.owner, message.link->peer).disturbed;
  return message.succeeded() && safe &&
         std::ranges::none_of(discards_, [&message](const Discard& discard) {
           return discard.filter->began > message.began && discard.filter->Admits(message);
         });
}

std::vector<const Operation*> Ledger::Outstanding(Node receiver) const {
  std::vector<const Operation*> messages;
  for (const Operation& operation : operations_) {
    if (operation.link != nullptr && operation.link->peer == receiver && IsOutstanding(operation)) {
      messages.push_back(&operation);
    }
  }
  return messages;
}

// Two workers share one pair by address. But an earlier one may still be closing, and then the
// application cannot tell which end belongs to which.
bool Ledger::AreJoined(const Link& one, const Link& other) const {
  if (!one.by_address()) return one.other_end == &other;
  const auto is_only_opposite = [this](const Link& near, const Link& far) {
    return far.live() && std::ranges::all_of(OppositeOf(near), [&far](const Link* link) {
             return link == &far || link->end.has_value();
           });
  };
  // The other end of a closing one may be an endpoint that the application has never seen.
  return !one.closed && one.peer_worker == other.worker && other.peer_worker == one.worker &&
         is_only_opposite(one, other) && is_only_opposite(other, one);
}

std::string Ledger::FindStarved() const {
  std::vector<std::vector<const Operation*>> posted(world_.nodes());
  for (const Operation& receive : operations_) {
    if (receive.kind != Operation::Kind::kReceive || receive.ended != 0 || receive.in_hand) {
      continue;
    }
    if (receive.claimed) return absl::StrFormat("#%d waits for its data", receive.number);
    posted[receive.owner].push_back(&receive);
  }
  for (const Operation& message : operations_) {
    if (!IsOutstanding(message)) continue;
    const Node receiver = message.link->peer;
    const Tag tag = message.match.tag;
    if (tag >= kActiveTag && HasHandler(receiver, static_cast<HandlerId>(tag - kActiveTag))) {
      return absl::StrFormat("a handler of n%d waits for #%d", receiver, message.number);
    }
    for (const Operation* receive : posted[receiver]) {
      if (receive->Admits(message) &&
          (receive->link == nullptr || AreJoined(*receive->link, *message.link))) {
        return absl::StrFormat("#%d waits for #%d", receive->number, message.number);
      }
    }
  }
  return {};
}

}  // namespace towline::simulation
