#include "transport/ib_dc/rc/targets.h"

#include <cerrno>
#include <chrono>

namespace towline::dc {
namespace {

// A recall that takes longer than this no longer counts, and another is made.
constexpr Duration kUsualRecall = std::chrono::milliseconds(20);
// A peer that has been silent for this long is stopped or dead.
constexpr Duration kLongestSilence = std::chrono::seconds(2);

}  // namespace

Status Targets::Open() {
  const ib::SharedQueues& queues = transport_.queues();
  while (targets_.size() < 2 * transport_.initiators().size()) {
    Target& target = targets_.emplace_back();
    free_.PushBack(target);
    Status status = target.pair.Open(transport_.device(), {queues.cq.get(), queues.srq.get(), 0});
    if (!status.ok()) return status;
  }
  return {};
}

void Targets::ShutOut(ib::ConnectionId connection) {
  const std::scoped_lock lock(mutex_);
  shut_out_.insert(connection);
  for (const Target& target : targets_) {
    if (target.open_to == connection) target.pair.Stop();
  }
}

void Targets::ShutOutAll() {
  for (Target& target : targets_) {
    if (std::exchange(target.open_to, 0) != 0) target.pair.Stop();
  }
}

void Targets::OnForget(ib::ConnectionId connection) {
  DropClaim(connection);
  const std::scoped_lock lock(mutex_);
  shut_out_.erase(connection);
}

Status Targets::Connect(Target& target, const Claim& claim) {
  const auto& [transport, id, terms, peer] = *claim.connection;
  ib::RcQueuePair& pair = target.pair;
  std::unique_lock lock(mutex_);
  const unsigned access = shut_out_.contains(id) ? 0 : ib::FullAccess(transport_.device());
  lock.unlock();
  const ib::RcQueuePair::Parameters parameters{
      .peer_qp = claim.attach.initiator, .receive_psn = claim.attach.psn, .access = access};
  Status status = pair.CanConnectTo(peer.address.port) ? pair.Connect(peer, parameters) : Status();
  // Either it has never fitted, or that attempt has spoiled it.
  if (!pair.CanConnectTo(peer.address.port)) {
    status = pair.OpenLike(pair);
    if (status.ok()) status = pair.Connect(peer, parameters);
  }
  if (!status.ok() || access == 0) return status;
  lock.lock();
  target.open_to = id;
  if (shut_out_.contains(id)) pair.Stop();
  return {};
}

// The target stays connected until it is needed, in case an acknowledgement has to be repeated.
void Targets::DropClaim(ib::ConnectionId connection) {
  const auto claim = claims_.extract(connection);
  if (!claim.empty() && claim.mapped().target != nullptr) free_.PushBack(*claim.mapped().target);
}

ib::SetupChannel::Answer Targets::OnAttach(const ib::Connection& connection,
                                           const ib::SetupChannel::Request& request) {
  core::WireReader in(request.body);
  const auto attach = ib::AttachRequest::Decode(in);
  if (!in.ok()) return ib::SetupChannel::Unknown();
  if (const auto known = claims_.find(connection.id); known != claims_.end()) {
    Claim& claim = known->second;
    if (attach.serial < claim.attach.serial) return ib::SetupChannel::Unknown();
    claim.heard_at = clock_.Now();
    if (attach.serial == claim.attach.serial && claim.target == nullptr) return std::nullopt;
    if (attach.serial == claim.attach.serial) return Grant(claim);
    DropClaim(connection.id);  // A connection asks again only once it has let go.
  }

  Claim& claim = claims_[connection.id];
  claim.connection = &connection;
  claim.attach = attach;
  claim.request = {request.from, request.path, request.id};
  claim.heard_at = clock_.Now();
  waiting_.PushBack(claim);
  return waiting_.front() == &claim ? TryToGrant(claim) : std::nullopt;
}

// Returns the reply, if there is one yet.
ib::SetupChannel::Answer Targets::TryToGrant(Claim& claim) {
  if (free_.empty()) return std::nullopt;
  Target& target = *free_.front();
  ib::RcQueuePair& pair = target.pair;
  std::unique_lock lock(mutex_);
  target.open_to = 0;
  // A reset would discard its completions that nobody has polled.
  if (const ibv_qp& qp = pair.qp(); qp.state != IBV_QPS_RESET) {
    if (qp.state != IBV_QPS_ERR) pair.Stop();
    if (!transport_.completions().Inspect([](const ibv_wc&) {})) return std::nullopt;
  }
  lock.unlock();
  if (Status status = Connect(target, claim); !status.ok()) {
    DropClaim(claim.connection->id);
    // If the neighbour's answer was lost, the peer asks again.
    if (status.system_error() == ETIMEDOUT) return std::nullopt;
    return status;
  }
  claim.target = free_.PopFront();
  holding_.PushBack(claim);
  return Grant(claim);
}

std::vector<std::byte> Targets::Grant(const Claim& claim) {
  const std::scoped_lock lock(mutex_);
  const std::uint8_t shut_out = shut_out_.contains(claim.connection->id) ? 1 : 0;
  return ib::Compose(claim.target->pair.number(), shut_out);
}

void Targets::OnDetach(ib::ConnectionId connection, std::uint64_t serial) {
  const auto claim = claims_.find(connection);
  if (claim != claims_.end() && claim->second.attach.serial <= serial) DropClaim(connection);
}

core::Instant Targets::Step() {
  if (waiting_.empty()) return core::kNever;
  const core::Instant now = clock_.Now();
  for (const Claim& holder : holding_) {
    if (holder.forfeit_at <= now) DropClaim(holder.connection->id);
  }
  while (Claim* claim = free_.empty() ? nullptr : waiting_.front()) {
    if (claim->heard_at + kLongestSilence < now) {
      DropClaim(claim->connection->id);
      continue;
    }
    const ib::SetupChannel::Request request = claim->request;
    const ib::SetupChannel::Answer reply = TryToGrant(*claim);
    if (!reply) return now;
    channel_.Respond(request, *reply);
  }
  if (waiting_.empty()) return core::kNever;

  auto lacking = std::ssize(claims_) - std::ssize(targets_);  // All of those are held.
  for (const Claim& holder : holding_) {
    if (holder.recalled_at != core::kNever && now < holder.recalled_at + kUsualRecall) --lacking;
  }
  for (Claim& holder : holding_) {
    if (holder.recalled_at == core::kNever && lacking-- > 0) Recall(holder, now);
  }
  return now + kUsualRecall;
}

void Targets::Recall(Claim& claim, core::Instant now) {
  claim.recalled_at = now;
  claim.forfeit_at = now + kLongestSilence;
  // It goes on even if the target is forfeited, so that a stopped peer hears of that as it resumes.
  channel_.Ask(
      claim.request.from,
      ib::Compose(ib::RequestType::kRecall, claim.connection->peer.id, claim.attach.serial),
      [this, connection = claim.connection->id, serial = claim.attach.serial](const auto& outcome) {
        OnRecallAnswered(connection, serial, outcome.status());
      });
}

void Targets::OnRecallAnswered(ib::ConnectionId connection, std::uint64_t serial,
                               const Status& answer) {
  const auto claim = claims_.find(connection);
  if (claim == claims_.end() || claim->second.attach.serial != serial) return;
  if (!answer.ok()) return DropClaim(connection);
  claim->second.forfeit_at =
      clock_.Now() + transport_.device().peer_timeout();  // Its work has yet to complete.
}

}  // namespace towline::dc
