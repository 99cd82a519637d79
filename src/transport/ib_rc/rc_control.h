#pragma once

#include <memory>

#include "transport/ib_common/connector.h"
#include "transport/ib_common/rc_queue_pair.h"

namespace towline::rc {

class RcTransport;

// A lane's queue pairs. An access error or a cancel ruins the initiator and the target that carry
// one side's RDMA work, so those share nothing with packets, or with the other side's work.
struct QueuePairs {
  ib::RcQueuePair packets;
  ib::RcQueuePair initiator;
  // The control thread connects it to each new initiator of the peer, for as long as it exists.
  std::shared_ptr<ib::RcQueuePair> target;
};

// Makes and connects RC's queue pairs, on the control thread.
class RcControl final : public ib::TransportControl {
 public:
  explicit RcControl(RcTransport& transport) : transport_(transport) {}

  // For the worker, which has destroyed that lane's initiator. RcLane::OnAttached follows.
  void ReplaceInitiator(ib::ConnectionId id);

 private:
  struct State {
    std::unique_ptr<QueuePairs> unfinished;  // Until they are handed to the lane.
    std::weak_ptr<ib::RcQueuePair> target;
    ib::SetupChannel::Id exchange = 0;
    // Of the latest kAttach each way.
    std::uint64_t our_serial = 0;
    std::uint64_t their_serial = 0;
  };

  Status Prepare(ib::Connection& connection) override;
  Result<Handover> Establish(ib::Connection& connection) override;
  ib::SetupChannel::Answer OnRequest(ib::Connection& connection, ib::RequestType type,
                                     const ib::SetupChannel::Request& request) override;
  void OnForget(ib::ConnectionId id) override;

  Status OpenInitiator(State& state) const;
  void ReportAttached(ib::ConnectionId id, const Status& status);

  RcTransport& transport_;
  core::NodeMap<ib::ConnectionId, State> states_;
};

}  // namespace towline::rc
