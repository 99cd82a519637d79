#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "transport/ib_common/connector.h"
#include "transport/ib_rc/served_reads.h"

namespace towline::rc {

class RcTransport;

// A lane's queue pair for packets.
struct PacketQueuePair {
  std::unique_ptr<ib::ReceiveQueue> own_receives;  // If the device has no shared receive queue.
  ib::RcQueuePair pair;
};

// The queue pairs that answer the peer's RDMA work, one for each of its initiators. The control
// thread makes them as the peer asks, and the worker ends them.
class Targets {
 public:
  // Replaces the target of that index, and returns the new one's number. A repeated or late request
  // changes nothing.
  ib::SetupChannel::Answer Attach(RcTransport& transport, const ib::Peer& peer, std::uint8_t index,
                                  const ib::AttachRequest& request);
  // Afterwards the peer touches none of our memory through this lane (G2).
  void Close();

 private:
  struct Target {
    ib::RcQueuePair pair;
    std::uint64_t serial = 0;
  };

  std::mutex mutex_;  // Never held while connecting, which may block.
  std::map<std::uint8_t, Target> targets_;
  bool closed_ = false;
};

// Makes and connects RC's queue pairs, on the control thread. An access error or a cancel ruins the
// initiator and the target that carry one side's RDMA work, so those share nothing with packets, or
// with the other side's work. Many lanes never need them, and each takes firmware commands and
// locked memory, so they are made on first use.
class RcControl final : public ib::TransportControl {
 public:
  explicit RcControl(RcTransport& transport) : transport_(transport) {}

  // For the worker, whose lane has no initiator of that index. Initiator::OnAttached follows.
  void Attach(ib::ConnectionId id, std::uint8_t index);

 private:
  struct Attaching {
    Attachment initiator;
    ib::SetupChannel::Id exchange = 0;
  };
  struct State {
    std::unique_ptr<PacketQueuePair> packets;  // Until it is handed to the lane.
    std::weak_ptr<Targets> targets;
    std::map<std::uint8_t, Attaching> attaching;
    // Of the latest ReadServer, for answering a repeated request.
    std::uint64_t server_serial = 0;
    std::uint32_t server = 0;
  };

  bool IsFull() const override;
  Status Prepare(ib::Connection& connection) override;
  Result<Handover> Establish(ib::Connection& connection) override;
  ib::SetupChannel::Answer OnRequest(ib::Connection& connection, ib::RequestType type,
                                     const ib::SetupChannel::Request& request) override;
  void OnForget(ib::ConnectionId id) override;

  ib::SetupChannel::Answer AttachServer(const ib::Connection& connection,
                                        const ib::AttachRequest& request);
  void Ask(ib::ConnectionId id, std::uint8_t index);
  void ReportAttached(ib::ConnectionId id, std::uint8_t index, const Status& status);

  RcTransport& transport_;
  core::NodeMap<ib::ConnectionId, State> states_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace towline::rc
