#include "transport/ib_rc/rc_control.h"

#include "core/base/random.h"
#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {

Status RcControl::OpenInitiator(State& state) const {
  state.unfinished = std::make_unique<QueuePairs>();
  return state.unfinished->initiator.Open(transport_.device(),
                                          {transport_.queues().cq.get(), nullptr, kQueueDepth});
}

Status RcControl::Prepare(ib::Connection& connection) {
  const ib::SharedQueues& queues = transport_.queues();
  State& state = states_[connection.id];
  Status status = OpenInitiator(state);
  auto& [packets, initiator, target] = *state.unfinished;
  state.target = target = std::make_shared<ib::RcQueuePair>();
  if (status.ok()) {
    status = packets.Open(transport_.device(), {queues.cq.get(), queues.srq.get(), kQueueDepth});
  }
  if (status.ok()) status = target->Open(transport_.device(), {queues.cq.get(), nullptr, 0});
  connection.terms.qp = packets.number();
  connection.terms.initiator = initiator.number();
  connection.terms.target = target->number();
  return status;
}

Result<RcControl::Handover> RcControl::Establish(ib::Connection& connection) {
  QueuePairs pairs = std::move(*std::exchange(states_.at(connection.id).unfinished, nullptr));
  const ib::Peer& peer = connection.peer;
  // The peer probes with empty writes. Credit keeps a receiver ready, and only if hundreds of peers
  // send at once does the device have to wait for it, which is no failure.
  Status status = pairs.packets.Connect(peer, {.peer_qp = peer.terms.qp,
                                               .send_psn = connection.id,
                                               .receive_psn = peer.id,
                                               .access = IBV_ACCESS_REMOTE_WRITE,
                                               .waits_for_receiver = true});
  if (status.ok()) {
    status =
        pairs.initiator.Connect(peer, {.peer_qp = peer.terms.target, .send_psn = connection.id});
  }
  if (status.ok()) {
    status = pairs.target->Connect(peer, {.peer_qp = peer.terms.initiator,
                                          .receive_psn = peer.id,
                                          .access = ib::FullAccess(transport_.device())});
  }
  if (!status.ok()) return status;
  return Handover([pairs = std::move(pairs)](ib::Lane& lane) mutable {
    static_cast<RcLane&>(lane).Adopt(std::move(pairs));
  });
}

void RcControl::ReplaceInitiator(ib::ConnectionId id) {
  transport_.connector().thread().Command([this, id] {
    State& state = states_.at(id);
    if (const Status status = OpenInitiator(state); !status.ok()) return ReportAttached(id, status);
    ib::RcQueuePair& initiator = state.unfinished->initiator;
    const ib::Peer& peer = transport_.connector().Get(id).peer;
    const auto psn = static_cast<std::uint32_t>(core::DrawRandom());
    state.exchange = transport_.connector().thread().channel().Ask(
        peer.address,
        ib::Compose(ib::RequestType::kAttach, peer.id,
                    ib::AttachRequest{++state.our_serial, initiator.number(), psn}),
        [this, id, psn, &initiator, &peer](const ib::SetupChannel::Outcome& outcome) {
          ReportAttached(id, outcome.ok() ? initiator.Connect(peer, {peer.terms.target, psn})
                                          : outcome.status());
        });
  });
}

void RcControl::ReportAttached(ib::ConnectionId id, const Status& status) {
  transport_.PostEvent<RcLane>(
      id, [status, pairs = std::move(states_.at(id).unfinished)](RcLane& lane) mutable {
        lane.OnAttached(status, std::move(pairs->initiator));
      });
}

ib::SetupChannel::Answer RcControl::OnRequest(ib::Connection& connection, ib::RequestType type,
                                              const ib::SetupChannel::Request& request) {
  core::WireReader in(request.body);
  const auto attach = ib::AttachRequest::Decode(in);
  State& state = states_.at(connection.id);
  const std::shared_ptr<ib::RcQueuePair> target = state.target.lock();
  if (type != ib::RequestType::kAttach || !in.ok() || target == nullptr) {
    return ib::SetupChannel::Unknown();
  }
  // A repeated or late request must not reset a target that is in use again.
  if (attach.serial > state.their_serial) {
    Status status =
        target->Connect(connection.peer, {.peer_qp = attach.initiator,
                                          .receive_psn = attach.psn,
                                          .access = ib::FullAccess(transport_.device())});
    if (!status.ok()) return status;
    state.their_serial = attach.serial;
  }
  return ib::Compose(target->number());
}

void RcControl::OnForget(ib::ConnectionId id) {
  transport_.connector().thread().channel().Cancel(states_.extract(id).mapped().exchange);
}

}  // namespace towline::rc
