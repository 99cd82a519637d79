#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/base/hash_table.h"
#include "core/endpoint/dialer.h"
#include "core/protocol/endpoint_core.h"
#include "core/worker/accept_queue.h"

namespace towline::core {

// Makes a worker's endpoints, and holds those that have not ended.
//
// By worker address, two workers share one pair of endpoints. If both dial at once, the lane that
// the lower worker id dialled wins: the higher id takes it and drops its own, and the lower id
// leaves the other's hello unanswered until its own dial has an outcome. So neither is ever
// refused, and if only one direction can connect, that one is used. An endpoint that is closed
// while it dials goes on beside its successor, since it has messages to deliver.
//
// A peer may connect, send and close before the application has asked for its endpoint. The next
// endpoint to that peer then matches those messages as its own.
//
// An endpoint is returned with one handle counted and a reference to go with it.
class EndpointTable final : private EndpointCore::Registry {
 public:
  EndpointTable(Context& context, WorkerId self) : context_(context), self_(self) {}

  Ref<EndpointCore> ConnectToListener(Dialer::Plan plan, std::string name, Bytes private_data,
                                      Duration timeout);
  Ref<EndpointCore> ConnectToWorker(const Ticket& ticket, Dialer::Plan plan, Duration timeout);
  Ref<EndpointCore> Accept(IncomingConnection& incoming);

  // For a dialer who has proved this worker's ticket.
  void Admit(std::unique_ptr<IncomingConnection> incoming);
  // Of an endpoint that is open, or has lately completed its close. Null if there is none.
  const Key* FindSessionKey(EndpointId id);
  // For a dialer who has proved that key.
  void Join(IncomingConnection& incoming);

  // The handler takes over a counted handle.
  void SetEndpointHandler(SharedHandler<EndpointCore&> handler);

  EndpointCore* Find(EndpointId id);
  // This copes with a lack of memory.
  void AbortAll(const Status& cause, bool tell_peers) noexcept;
  void ForEach(absl::FunctionRef<void(EndpointCore&)> visit) const;

  std::size_t size() const { return entries_.size(); }
  Counters traffic() const;

 private:
  struct Entry {
    Ref<EndpointCore> endpoint;
    std::unique_ptr<Dialer> dialer{};
    // The peer's own dial, while ours may still win.
    std::unique_ptr<IncomingConnection> crossed{};
    std::uint64_t answered = 0;  // As Hello::answered, in ours.
  };

  // An endpoint that a peer opened and the application has not taken yet. It holds a handle count.
  struct Untaken final : Task {
    Untaken(EndpointTable& table, Ref<EndpointCore> endpoint)
        : table(table), endpoint(std::move(endpoint)) {}

    void Run() override { table.Announce(*this); }
    void Discard() override { table.untaken_.erase(endpoint->channel().id()); }

    EndpointTable& table;
    Ref<EndpointCore> endpoint;
    bool parked = false;
  };

  void OnEndpointEnded(EndpointCore& endpoint) override;

  Entry& Add(WorkerId peer, std::string name);
  Entry* FindPaired(WorkerId peer);
  void Pair(Entry& entry);
  bool IsUnseen(const Entry& entry) const;
  void RememberUnseen(EndpointCore& endpoint);
  void RememberPast(const Channel& channel);
  bool IsRepeated(const Hello& hello, const Entry* paired) const;
  Entry* FindDialing(WorkerId peer, Entry* paired);
  void Dial(Entry& entry, Dialer::Plan plan, Hello hello, Duration timeout);
  void OnDialed(Entry& entry, Result<Dialer::Connected> result);
  void Open(Entry& entry, IncomingConnection& incoming);
  void Announce(Untaken& untaken);
  SharedText Share(std::string reason);

  Context& context_;
  const WorkerId self_;
  std::uint64_t last_id_ = 0;
  std::map<EndpointId, Entry> entries_;  // In order, so that a shutdown is repeatable.
  FlatMap<WorkerId, Entry*> paired_;     // The latest endpoint by address, for each peer.
  // Those that a later one has replaced there, while they still dial.
  std::set<std::pair<WorkerId, EndpointId>> earlier_dials_;
  // The peers' ends of the last pairs that were closed or replaced. Their hellos may be on the way.
  std::deque<std::pair<WorkerId, std::uint64_t>> past_pairs_;
  // The keys of the last sessions to complete their close. A peer whose lane failed just then
  // has missed our confirmation, and will ask.
  std::deque<std::pair<EndpointId, Key>> closed_sessions_;
  // The sources of messages that came on a pair which ended before the application had seen it.
  FlatMap<WorkerId, EndpointId> unseen_sources_;
  std::size_t sweep_unseen_at_ = 0;
  NodeMap<EndpointId, Untaken> untaken_;
  TaskQueue parked_;  // For want of a handler.
  SharedHandler<EndpointCore&> endpoint_handler_;
  SharedText last_reason_;
  const SharedText chosen_by_peer_ = std::make_shared<std::string>("the peer chose it");
};

}  // namespace towline::core
