#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "core/base/hash_table.h"
#include "core/base/timer.h"
#include "core/endpoint/channel.h"
#include "core/protocol/unexpected_message.h"

namespace towline::core {

// Lets a receiver with no credit to give ask for particular messages that wait at the sender. So a
// posted receive gets its message however many unreceived ones are ahead of it (G7).
//
// For each filter that a receive or probe has, it sends a query. The sender's Backlog answers with
// the first waiting message that matches, announced by an RTS, out of turn and free of credit. So
// at most one RTS is held for each filter, and the application, not the peer, decides how many.
//
// Order (G3): such an RTS has passed others, which a different filter may admit. So it goes only
// to a receive whose own query has shown that no earlier match is left at the sender. Once its turn
// comes, it is an ordinary message.
//
// Active messages pass in their own order, one for each permit, if their handlers are set.
class Lookahead {
 public:
  Lookahead(Receiver& receiver, Channel& channel);
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;
  ~Lookahead();

  // Whether every posted receive has its message, or has been told that there is none.
  bool all_answered() const { return unanswered_ == 0 && !forgetting_; }
  // Whether it has nothing left to do, and the sender knows of no query.
  bool finished() const { return !active_ && !forgetting_ && early_.empty(); }
  std::vector<UnexpectedEntry*> FindAll(TagMatch match) const { return early_.FindAll({match}); }

  // The sender has no room, or still has none.
  void OnStarved();
  // This may deliver a message at once.
  void OnPosted(TagMatch match);
  UnexpectedMessage* Probe(TagMatch match);
  void OnHandler(HandlerId id, bool set);

  // These take the peer's word, and return false if it cannot be true.
  [[nodiscard]] bool Expects(const MessageHeader& out_of_turn) const;
  [[nodiscard]] bool OnNoMatch(std::uint32_t number);
  [[nodiscard]] bool OnForgotten();

  // An RTS that it expects.
  void OnRts(UnexpectedMessage& rts);
  // An RTS whose receive has been cancelled.
  void Restore(UnexpectedMessage& rts);
  void Remove(UnexpectedMessage& rts);

  // An active message that it expects.
  void OnPermitUsed();
  // Lets the next active message pass, if it may.
  void RenewPermit();

 private:
  struct Query {
    enum class State : std::uint8_t { kIdle, kAsked, kStanding };

    // Every match with an id up to this has been announced.
    std::uint64_t horizon = 0;
    State state = State::kIdle;
  };

  static constexpr std::uint32_t kAnyQuery = UINT32_MAX;

  void Begin();
  bool MayTell();
  void Forget();
  void OnTick();
  void TellHandler(HandlerId id, bool set);
  UnexpectedMessage* FindOrAsk(TagMatch match);
  void Seek(TagMatch match);
  void OnAnswer(std::uint32_t number);
  void Resolve();
  std::uint32_t PendingQueryFor(TagMatch match) const;
  std::uint32_t CountLive();

  Receiver& receiver_;
  Channel& channel_;
  Context& context_;
  const std::multimap<EndpointId, Lookahead*>::iterator registration_;

  std::vector<Query> queries_;                           // By number.
  FlatMap<std::pair<Tag, Tag>, std::uint32_t> numbers_;  // By mask and masked tag.
  std::uint32_t unanswered_ = 0;
  std::uint32_t told_ = 0;  // Filters and handlers, since the sender last forgot them.
  std::uint32_t max_told_ = 0;

  SortedMessages early_;                // The RTSs that came out of turn.
  std::set<std::uint64_t> unresolved_;  // The ids of those that a posted receive may now take.
  // The ids of those that wait for the answer to a query, by its number or kAnyQuery.
  std::set<std::pair<std::uint32_t, std::uint64_t>> undecided_;

  bool active_ = false;      // The sender is told of each filter and handler.
  bool forgetting_ = false;  // kForget is unanswered.
  bool starved_lately_ = false;
  bool permit_open_ = false;
  bool handler_removed_ = false;  // The sender may use the permit before it hears of that.
  Timer tick_;
  Timer resolve_soon_;
};

}  // namespace towline::core
