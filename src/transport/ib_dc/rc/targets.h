#pragma once

#include <deque>
#include <mutex>

#include "transport/ib_common/rc_queue_pair.h"
#include "transport/ib_dc/dc_transport.h"

namespace towline::dc {

// Grants a worker's targets to its peers, in the order that they ask, and recalls the oldest when
// none is free. It runs on the control thread, and needs no Progress.
//
// A target is reused once its peer has let go, so that no work is cut off. Only a peer that does
// not answer loses its target unasked.
class Targets {
 public:
  explicit Targets(DcTransport& transport) : transport_(transport) {}
  Status Open();

  // The worker's. Stops the targets through which that peer reaches our memory. It may attach
  // again, but only for packets.
  void ShutOut(ib::ConnectionId connection);
  void ShutOutAll();

  // As TransportControl's.
  ib::SetupChannel::Answer OnAttach(const ib::Connection& connection,
                                    const ib::SetupChannel::Request& request);
  void OnDetach(ib::ConnectionId connection, std::uint64_t serial);
  void OnForget(ib::ConnectionId connection);
  core::Instant Step();

 private:
  struct Target : core::ListLink<Target> {
    ib::RcQueuePair pair;
    // Who reaches our memory through it, or 0. Unless it is 0, ShutOut may use `pair`.
    ib::ConnectionId open_to = 0;
  };

  // A connection's latest request for a target. It is in waiting_ or in holding_.
  struct Claim : core::ListLink<Claim> {
    const ib::Connection* connection = nullptr;
    ib::AttachRequest attach;
    ib::SetupChannel::Request request;
    core::Instant heard_at{};
    Target* target = nullptr;
    core::Instant recalled_at = core::kNever;
    core::Instant forfeit_at = core::kNever;
  };

  void DropClaim(ib::ConnectionId connection);
  Status Connect(Target& target, const Claim& claim);
  ib::SetupChannel::Answer TryToGrant(Claim& claim);
  std::vector<std::byte> Grant(const Claim& claim);
  void Recall(Claim& claim, core::Instant now);
  void OnRecallAnswered(ib::ConnectionId connection, std::uint64_t serial, const Status& answer);

  DcTransport& transport_;
  ib::SetupChannel& channel_ = transport_.connector().thread().channel();
  const core::Clock& clock_ = *transport_.runtime().clock;
  std::deque<Target> targets_;
  core::IntrusiveList<Target, Target> free_;
  core::IntrusiveList<Claim, Claim> waiting_;
  core::IntrusiveList<Claim, Claim> holding_;
  core::NodeMap<ib::ConnectionId, Claim> claims_;
  // For `shut_out_` and each `open_to`. Never held while connecting, which may block.
  std::mutex mutex_;
  core::FlatSet<ib::ConnectionId> shut_out_;
};

}  // namespace towline::dc
