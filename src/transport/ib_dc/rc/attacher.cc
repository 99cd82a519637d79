#include "transport/ib_dc/rc/attacher.h"

#include <cerrno>
#include <chrono>

#include "core/base/random.h"
#include "transport/ib_dc/dc_lane.h"

namespace towline::dc {
namespace {

// After this long without an answer, other attachments may name the same initiator.
constexpr Duration kUsualAnswer = std::chrono::milliseconds(20);
constexpr std::uint8_t kMostAnswerDoublings = 5;
// A worker that polls gives up a wanted initiator by itself. For one that does not, we look.
constexpr Duration kBetweenLooks = std::chrono::milliseconds(1);

}  // namespace

Status Attacher::Open() {
  for (Initiator& initiator : transport_.initiators()) {
    ib::RcQueuePair& pair =
        entries_.emplace_back(initiator.lock, FirstWorkId(entries_.size()) + 1).pair;
    pairs_.push_back(&pair);
    Status status =
        pair.Open(transport_.device(), {transport_.queues().cq.get(), nullptr, kInitiatorDepth});
    if (!status.ok()) return status;
  }
  return {};
}

void Attacher::Attach(ib::ConnectionId connection, const ib::Peer& peer, Duration grace) {
  Pending& pending = pending_[connection];
  static_cast<Attachment&>(pending) = {connection, peer, grace};
  queued_.PushBack(pending);
}

void Attacher::Detach(ib::ConnectionId connection) {
  if (Attachment* connected = FindConnected(connection)) connected->given_up = true;
  const auto pending = pending_.extract(connection);
  if (pending.empty() || pending.mapped().serial == 0) return;
  channel_.Cancel(pending.mapped().exchange);
  TellPeer(pending.mapped());
}

Attacher::Attachment* Attacher::FindConnected(ib::ConnectionId connection) {
  for (PoolEntry& entry : entries_) {
    if (entry.connected && entry.connected->connection == connection &&
        !entry.connected->given_up) {
      return &*entry.connected;
    }
  }
  return nullptr;
}

// So that its target is free before anybody has to recall it.
void Attacher::TellPeer(const Attachment& ended) {
  channel_.Ask(ended.peer.address,
               ib::Compose(ib::RequestType::kDetach, ended.peer.id, ended.serial),
               [](const auto&) {});
}

core::Instant Attacher::Step() {
  const core::Instant now = clock_.Now();
  core::Instant due = core::kNever;
  for (PoolEntry& entry : entries_) {
    due = std::min(due, Advance(entry, now));
    if (!entry.granted.empty()) RequeueIfStuck(entry, now);
  }
  while (!queued_.empty()) {
    PoolEntry* entry = ChooseEntry(now);
    if (entry == nullptr) return std::min(due, now + kUsualAnswer);
    Ask(*queued_.PopFront(), *entry, now);
  }
  return due;
}

// Its work had only just begun when it was chosen, and has stood still since.
void Attacher::RequeueIfStuck(PoolEntry& entry, core::Instant now) {
  if (now - entry.wanted_at < kUsualAnswer) return;
  const PoolEntry* other = ChooseEntry(now);
  if (other == nullptr || (other->connected && other->lock.last() != other->lock.done())) return;
  TellPeer(*entry.granted.front());
  queued_.PushBack(*entry.granted.front());
}

// Of those that nobody else is about to take: a free one, or the one that was used longest ago, and
// if possible one with no work outstanding. Work that has stood still may be for a dead peer.
Attacher::PoolEntry* Attacher::ChooseEntry(core::Instant now) {
  PoolEntry* best = nullptr;
  std::pair<bool, core::Instant> best_rank;
  for (PoolEntry& entry : entries_) {
    const WorkId last = entry.lock.last();
    if (std::exchange(entry.seen_work, last) != last) entry.seen_at = now;
    if (!entry.granted.empty() || now < entry.named_until) continue;
    if (!entry.connected) return &entry;
    const bool working = last != entry.first_work && last != entry.lock.done();
    if (working && now - entry.seen_at >= kUsualAnswer && !HasCompleted(last)) continue;
    const std::pair rank(working, entry.seen_at);
    if (best != nullptr && best_rank <= rank) continue;
    best = &entry;
    best_rank = rank;
  }
  return best;
}

// For work that the worker has not seen complete. If it is polling just now, it soon will.
bool Attacher::HasCompleted(WorkId work) {
  bool completed = false;
  const auto look = [&](const ibv_wc& completion) { completed |= completion.wr_id == work; };
  return transport_.completions().Inspect(look) && completed;
}

void Attacher::Ask(Pending& pending, PoolEntry& entry, core::Instant now) {
  const bool fits = entry.pair.CanConnectTo(pending.peer.address.port);
  if (!fits && !entry.spare.is_open()) {
    if (const Status status = entry.spare.OpenLike(entry.pair); !status.ok()) {
      return Retry(pending, status);
    }
  }
  entry.named_until = now + (kUsualAnswer * (1 << pending.times_overtaken));
  pending.entry = &entry;
  pending.named = (fits ? entry.pair : entry.spare).number();
  pending.recalled = false;
  pending.serial = ++last_serial_;
  pending.psn = static_cast<std::uint32_t>(core::DrawRandom());
  pending.exchange =
      channel_.Ask(pending.peer.address,
                   ib::Compose(ib::RequestType::kAttach, pending.peer.id,
                               ib::AttachRequest{pending.serial, pending.named, pending.psn}),
                   [this, &pending](const auto& outcome) { OnAnswer(pending, outcome); });
}

void Attacher::OnAnswer(Pending& pending, const ib::SetupChannel::Outcome& outcome) {
  pending.entry->named_until = {};
  if (!outcome.ok()) return Retry(pending, outcome.status());
  core::WireReader reply(outcome->body);
  pending.target = reply.Get<std::uint32_t>();
  if (reply.Get<std::uint8_t>() != 0) {
    transport_.PostEvent<DcLane>(pending.connection,
                                 [](DcLane& lane) { lane.send_queue().OnShutOut(); });
  }
  pending.entry->granted.PushBack(pending);
}

// Whether silence is death is not for us to judge.
void Attacher::Retry(Pending& pending, const Status& failure) {
  if (ib::IsOutage(failure)) return queued_.PushBack(pending);
  const ib::ConnectionId connection = pending.connection;
  const Status cause =
      failure.system_error() == ECONNREFUSED
          ? ib::Connector::Forgotten()
          : Status(Code::kDevice, "cannot attach: " + std::string(failure.message()),
                   failure.system_error());
  transport_.PostEvent(connection, [cause](ib::Lane& lane) { lane.OnPeerGone(cause); });
  pending_.erase(connection);
}

core::Instant Attacher::Advance(PoolEntry& entry, core::Instant now) {
  while (!entry.granted.empty() ||
         (entry.connected && (entry.connected->recalled || entry.connected->given_up))) {
    if (!entry.connected) {
      ConnectNext(entry);
    } else if (const core::Instant retry = TryToDetach(entry, now); entry.connected) {
      return retry;
    }
  }
  return core::kNever;
}

// Ends the entry's attachment, or else returns when to try again.
core::Instant Attacher::TryToDetach(PoolEntry& entry, core::Instant now) {
  InitiatorLock& lock = entry.lock;
  if (!lock.wanted()) entry.wanted_at = now;
  lock.Want();
  const WorkId last = lock.last();
  const bool unused = last == entry.first_work;
  const bool finished = entry.connected->given_up ||
                        (unused ? now >= entry.connected_at + entry.connected->grace
                                : last == lock.done() || (now >= entry.wanted_at + kBetweenLooks &&
                                                          HasCompleted(last)));
  if (!finished || !lock.RevokeAfter(last)) return now + kBetweenLooks;
  entry.first_work = last + 1;
  entry.pair.CheckForReuse();
  TellPeer(*std::exchange(entry.connected, std::nullopt));
  return core::kNever;
}

void Attacher::ConnectNext(PoolEntry& entry) {
  Pending& next = *entry.granted.PopFront();
  const ib::PortAddress& port = next.peer.address.port;
  if (entry.spare.number() == next.named) entry.pair = std::exchange(entry.spare, {});
  // Since it was named, another has taken the queue pair to another port, or has spoiled it.
  if (entry.pair.number() != next.named || !entry.pair.CanConnectTo(port)) {
    TellPeer(next);
    next.times_overtaken = std::min<std::uint8_t>(next.times_overtaken + 1, kMostAnswerDoublings);
    return queued_.PushBack(next);
  }
  const Status status =
      entry.pair.Connect(next.peer, {.peer_qp = next.target, .send_psn = next.psn});
  if (!status.ok() && !entry.pair.CanConnectTo(port) && !std::exchange(next.has_failed, true)) {
    TellPeer(next);
    return queued_.PushBack(next);  // For a new queue pair.
  }
  if (!status.ok()) return Retry(next, status);
  entry.connected = std::move(static_cast<Attachment&>(next));
  pending_.erase(entry.connected->connection);
  entry.connected_at = clock_.Now();
  entry.lock.GrantAt(entry.first_work);
  transport_.PostEvent([this, connection = entry.connected->connection, first = entry.first_work] {
    transport_.OnAttached(connection, first);
  });
}

// Even one that has only just been granted gets its turn, or nobody might ever send.
bool Attacher::OnRecall(ib::ConnectionId connection, std::uint64_t serial) {
  const auto pending = pending_.find(connection);
  Attachment* attachment = pending != pending_.end() ? &pending->second : FindConnected(connection);
  if (attachment == nullptr || attachment->serial != serial) return false;
  attachment->recalled = true;
  return true;
}

}  // namespace towline::dc
