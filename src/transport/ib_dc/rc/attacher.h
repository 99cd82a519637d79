#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "transport/ib_common/rc_queue_pair.h"
#include "transport/ib_dc/dc_transport.h"

namespace towline::dc {

// Attaches a worker's initiators to its peers' targets. It runs on the control thread.
//
//   queued -> asking -> granted -> connected -> detached
//
// Asking names an initiator but does not hold it, so a peer that does not answer costs nothing.
// Once it is granted, the attachment waits only for that initiator's work to complete, which needs
// no other attachment and no Progress on either side. So there is no cycle of waits.
class Attacher {
 public:
  explicit Attacher(DcTransport& transport) : transport_(transport) {}
  Status Open();

  // For the worker, while it holds that initiator's lock.
  const ib::RcQueuePair& pair(std::size_t initiator) const { return *pairs_[initiator]; }

  // As BackEnd's.
  void Attach(ib::ConnectionId connection, const ib::Peer& peer, Duration grace);
  void Detach(ib::ConnectionId connection);
  // Returns whether it knows that attachment.
  bool OnRecall(ib::ConnectionId connection, std::uint64_t serial);
  core::Instant Step();

 private:
  struct Attachment {
    ib::ConnectionId connection = 0;
    ib::Peer peer;
    Duration grace{};
    std::uint64_t serial = 0;  // Tells it from the connection's others. 0 until it has asked.
    std::uint32_t psn = 0;
    std::uint32_t target = 0;
    bool recalled = false;
    bool given_up = false;  // By the worker.
  };

  struct PoolEntry;

  // It is in queued_, or in its entry's granted, or else it is asking.
  struct Pending : Attachment, core::ListLink<Pending> {
    PoolEntry* entry = nullptr;
    std::uint32_t named = 0;  // Its queue pair, or its spare.
    ib::SetupChannel::Id exchange = 0;
    std::uint8_t times_overtaken = 0;
    bool has_failed = false;  // To connect one queue pair.
  };

  // One initiator.
  struct PoolEntry {
    PoolEntry(InitiatorLock& lock, WorkId first) : lock(lock), first_work(first) {}

    ib::RcQueuePair pair;
    ib::RcQueuePair spare;  // For when `pair` cannot reach a port.
    InitiatorLock& lock;
    std::optional<Attachment> connected;
    WorkId first_work;  // Of the one that is connected, or else of the next.
    core::Instant connected_at{};
    core::Instant wanted_at{};
    core::IntrusiveList<Pending, Pending> granted;
    core::Instant named_until{};  // An answer is expected until then.
    // For telling which was used last.
    WorkId seen_work = 0;
    core::Instant seen_at{};
  };

  void RequeueIfStuck(PoolEntry& entry, core::Instant now);
  PoolEntry* ChooseEntry(core::Instant now);
  bool HasCompleted(WorkId work);
  void Ask(Pending& pending, PoolEntry& entry, core::Instant now);
  void OnAnswer(Pending& pending, const ib::SetupChannel::Outcome& outcome);
  void Retry(Pending& pending, const Status& failure);
  core::Instant Advance(PoolEntry& entry, core::Instant now);
  core::Instant TryToDetach(PoolEntry& entry, core::Instant now);
  void ConnectNext(PoolEntry& entry);
  void TellPeer(const Attachment& ended);
  Attachment* FindConnected(ib::ConnectionId connection);

  DcTransport& transport_;
  ib::SetupChannel& channel_ = transport_.connector().thread().channel();
  const core::Clock& clock_ = *transport_.runtime().clock;
  std::deque<PoolEntry> entries_;
  std::vector<const ib::RcQueuePair*> pairs_;  // Of entries_, which is slower to index.
  core::IntrusiveList<Pending, Pending> queued_;
  core::NodeMap<ib::ConnectionId, Pending> pending_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace towline::dc
