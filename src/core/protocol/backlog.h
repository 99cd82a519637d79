#pragma once

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "core/base/hash_table.h"
#include "core/endpoint/channel.h"
#include "core/protocol/matching.h"
#include "core/protocol/send.h"

namespace towline::core {

// A send that waits for credit, as the matching queues see it.
struct BacklogEntry : UnexpectedEntry, ListLink<BacklogEntry> {
  explicit BacklogEntry(SendOperation& send) : send(send) {}

  SendOperation& send;
};

// An index of the sends that wait for credit, which answers the peer's Lookahead. It matches as a
// receiver does, with the peer's queries for posted receives and our sends for unexpected messages.
class Backlog {
 public:
  // Announces a send out of turn and removes it from here. Returns false if the lane is busy.
  using Announce = absl::FunctionRef<bool(SendOperation&, std::uint32_t query)>;

  Backlog(BlockPool& pool, Channel& channel) : pool_(pool), channel_(channel) {}
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  // No send may be left.
  ~Backlog() { Forget(); }

  // Whether the peer has asked nothing since it last said to forget.
  bool unused() const { return open_queries_ == 0 && handlers_.empty() && !permit_; }
  bool has_new_queries() const { return !new_queries_.empty(); }

  // Each send that has not been announced, in order.
  void Add(SendOperation& send);
  // A send whose RTS the peer has recalled.
  void Restore(SendOperation& send);
  // Does nothing if it is not here.
  void Remove(SendOperation& send);

  // kQuery, kHandler or kPermit. Returns false if it passes the limit.
  [[nodiscard]] bool OnControl(const Control& control);
  void Forget();

  // Announces what the peer has asked for, as far as the lane allows.
  void Serve(Announce announce);

 private:
  struct Query : PostedEntry, ListLink<Query> {
    std::uint32_t number = 0;
  };
  using Entries = IntrusiveList<BacklogEntry, BacklogEntry>;

  BacklogEntry& NewEntry(SendOperation& send);
  bool IndexNewSends(Announce announce);
  void AnswerNewQueries(Announce announce);
  void UsePermit(Announce announce);
  void SetHandled(HandlerId id, bool handled);
  void Close(Query& query);

  BlockPool& pool_;
  Channel& channel_;
  Entries unindexed_;

  UnexpectedQueue tagged_;  // None matches a standing query.
  PostedQueue standing_queries_;
  IntrusiveList<Query, Query> new_queries_;
  std::uint32_t open_queries_ = 0;

  // An active message moves from the first to the second once it is found to have no handler.
  std::map<std::uint64_t, BacklogEntry*> active_;
  FlatMap<HandlerId, Entries> unhandled_;
  FlatSet<HandlerId> handlers_;
  bool permit_ = false;
};

}  // namespace towline::core
