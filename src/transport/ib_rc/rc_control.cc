#include "transport/ib_rc/rc_control.h"

#include "core/base/format.h"
#include "core/base/random.h"
#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {

// A new queue pair each time, because some devices cannot reset one.
ib::SetupChannel::Answer Targets::Attach(RcTransport& transport, const ib::Peer& peer,
                                         std::uint8_t index, const ib::AttachRequest& request) {
  std::unique_lock lock(mutex_);
  if (closed_) return ib::SetupChannel::Unknown();
  if (const Target& known = targets_[index]; request.serial <= known.serial) {
    return ib::Compose(known.pair.number());
  }
  targets_[index].pair = {};
  lock.unlock();

  ib::RcQueuePair pair;
  Status status = pair.Open(transport.device(), {transport.queues().cq.get(), nullptr, 0});
  if (status.ok()) {
    status = pair.Connect(peer, {.peer_qp = request.initiator,
                                 .receive_psn = request.psn,
                                 .access = ib::FullAccess(transport.device())});
  }
  if (ib::IsOutage(status)) return std::nullopt;  // The peer asks again.
  if (!status.ok()) return status;

  lock.lock();
  if (closed_) return ib::SetupChannel::Unknown();
  targets_[index] = {std::move(pair), request.serial};
  return ib::Compose(targets_[index].pair.number());
}

void Targets::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  targets_.clear();
}

bool RcControl::IsFull() const {
  return std::ssize(states_) >= transport_.runtime().settings.rc_peers;
}

Status RcControl::Prepare(ib::Connection& connection) {
  const ib::Device& device = transport_.device();
  const ib::SharedQueues& queues = transport_.queues();
  auto packets = std::make_unique<PacketQueuePair>();
  if (queues.srq == nullptr) {
    if (states_.size() >= transport_.most_lanes_with_own_receives()) {
      return {Code::kLimit,
              core::Formatted("%s has no shared receive queues, and so room for only %d endpoints "
                              "over RC; allow UD, or raise TOWLINE_RC_PEERS",
                              device.port().device, states_.size())};
    }
    packets->own_receives = std::make_unique<ib::ReceiveQueue>();
    Status status = packets->own_receives->Open(device, transport_.own_receives(), kPacketBytes,
                                                stream::kMaxPreamble);
    if (!status.ok()) return status;
  }
  Status status = packets->pair.Open(
      device, {queues.cq.get(), queues.srq.get(), kQueueDepth, transport_.own_receives()});
  if (!status.ok()) return status;
  connection.terms.qp = packets->pair.number();
  states_[connection.id].packets = std::move(packets);
  return {};
}

Result<RcControl::Handover> RcControl::Establish(ib::Connection& connection) {
  State& state = states_.at(connection.id);
  std::unique_ptr<PacketQueuePair> packets = std::move(state.packets);
  const ib::Peer& peer = connection.peer;
  // The peer probes with empty writes. Credit keeps a receiver ready, and only if hundreds of peers
  // send at once does the device have to wait for it, which is no failure.
  const Status status = packets->pair.Connect(peer, {.peer_qp = peer.terms.qp,
                                                     .send_psn = connection.id,
                                                     .receive_psn = peer.id,
                                                     .access = IBV_ACCESS_REMOTE_WRITE,
                                                     .waits_for_receiver = true});
  if (!status.ok()) return status;
  if (packets->own_receives != nullptr) {
    packets->own_receives->PostAll(&packets->pair.qp(), nullptr, 0);
  }
  auto targets = std::make_shared<Targets>();
  state.targets = targets;
  return Handover(
      [packets = std::move(packets), targets = std::move(targets)](ib::Lane& lane) mutable {
        static_cast<RcLane&>(lane).Adopt(std::move(*packets), std::move(targets));
      });
}

void RcControl::Attach(ib::ConnectionId id, std::uint8_t index) {
  transport_.connector().thread().Command([this, id, index] { Ask(id, index); });
}

void RcControl::Ask(ib::ConnectionId id, std::uint8_t index) {
  auto& [initiator, exchange] = states_.at(id).attaching[index];
  const bool served = index == kRequesterIndex;
  ibv_cq* const cq = transport_.queues().cq.get();
  const Status status = served
                            ? initiator.OpenForServedReads(transport_.device(), cq)
                            : initiator.pair.Open(transport_.device(), {cq, nullptr, kQueueDepth});
  if (!status.ok()) return ReportAttached(id, index, status);
  const ib::Peer& peer = transport_.connector().Get(id).peer;
  const auto psn = static_cast<std::uint32_t>(core::DrawRandom());
  const auto on_outcome = [this, id, index, psn, served,
                           &peer](const ib::SetupChannel::Outcome& outcome) {
    if (!outcome.ok()) return ReportAttached(id, index, outcome.status());
    const auto target = core::WireReader(outcome->body).Get<std::uint32_t>();
    ReportAttached(id, index,
                   states_.at(id).attaching.at(index).initiator.pair.Connect(
                       peer, {target, psn, served ? psn : 0, 0, /*waits_for_receiver=*/served}));
  };
  initiator.serial = ++last_serial_;
  exchange = transport_.connector().thread().channel().Ask(
      peer.address,
      ib::Compose(ib::RequestType::kAttach, peer.id,
                  ib::AttachRequest{initiator.serial, initiator.pair.number(), psn}, index),
      on_outcome);
}

void RcControl::ReportAttached(ib::ConnectionId id, std::uint8_t index, const Status& status) {
  Attachment made = std::move(states_.at(id).attaching.extract(index).mapped().initiator);
  transport_.PostEvent<RcLane>(id, [index, status, made = std::move(made)](RcLane& lane) mutable {
    lane.OnAttached(index, status, std::move(made));
  });
}

ib::SetupChannel::Answer RcControl::OnRequest(ib::Connection& connection, ib::RequestType type,
                                              const ib::SetupChannel::Request& request) {
  core::WireReader in(request.body);
  const auto attach = ib::AttachRequest::Decode(in);
  const auto index = in.Get<std::uint8_t>();
  const std::shared_ptr<Targets> targets = states_.at(connection.id).targets.lock();
  if (type != ib::RequestType::kAttach || !in.ok() || index > kRequesterIndex ||
      targets == nullptr) {
    return ib::SetupChannel::Unknown();
  }
  if (index == kRequesterIndex) return AttachServer(connection, attach);
  return targets->Attach(transport_, connection.peer, index, attach);
}

// Unlike a target, it gives the peer no access by itself, so it is the worker's to keep and to end.
ib::SetupChannel::Answer RcControl::AttachServer(const ib::Connection& connection,
                                                 const ib::AttachRequest& request) {
  State& state = states_.at(connection.id);
  if (request.serial <= state.server_serial) return ib::Compose(state.server);
  if (transport_.has_too_many_events()) return std::nullopt;  // The peer asks again.
  Attachment server{.requests = {}, .pair = {}, .serial = request.serial};
  Status status = server.OpenForServedReads(transport_.device(), transport_.queues().cq.get());
  if (status.ok()) {
    status = server.pair.Connect(
        connection.peer,
        {.peer_qp = request.initiator, .send_psn = request.psn, .receive_psn = request.psn});
  }
  if (ib::IsOutage(status)) return std::nullopt;
  if (!status.ok()) return status;
  state.server_serial = request.serial;
  state.server = server.pair.number();
  transport_.PostEvent<RcLane>(connection.id, [server = std::move(server)](RcLane& lane) mutable {
    lane.Serve(std::move(server));
  });
  return ib::Compose(state.server);
}

void RcControl::OnForget(ib::ConnectionId id) {
  const auto state = states_.extract(id);
  if (state.empty()) return;  // It could not be prepared.
  for (const auto& [index, attaching] : state.mapped().attaching) {
    transport_.connector().thread().channel().Cancel(attaching.exchange);
  }
}

}  // namespace towline::rc
