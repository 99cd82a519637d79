#pragma once

#include <cstdint>
#include <memory>

#include "transport/ib_common/connector.h"
#include "transport/ib_common/work_chain.h"

namespace towline::dc {

class DcTransport;

// A worker's initiators, by their index, and its targets. The methods that are declared here are
// for the worker's thread.
class BackEnd : public ib::TransportControl {
 public:
  // Adds what is particular to it.
  virtual void FillTerms(ib::Terms& terms) const = 0;
  virtual std::uint32_t max_inline() const = 0;

  // If so, an initiator reaches any peer, at a target that all of that worker's peers share. It
  // takes packets and the reads of a rendezvous. If not, an initiator must be attached first.
  virtual bool shares_target() const = 0;
  // Asks the peer for a target of our own. With a shared target, that is for work on regions, and
  // SendQueue::OnRegionTarget follows. Otherwise DcTransport::OnAttached follows, or the lane
  // breaks. An attachment that is not used lasts at least for `grace`.
  virtual void Attach(ib::ConnectionId id, const ib::Peer& peer, Duration grace) = 0;
  // Ends an initiator's attachment, or the attempt. The worker will post no more to it.
  virtual void Detach(ib::ConnectionId /*id*/) {}
  // The lane has closed. Once this returns, the peer reaches none of our regions through it (G2).
  virtual void ShutOut(ib::ConnectionId id) = 0;
  // Once the control thread has stopped. It needs no memory.
  virtual void ShutOutAll() = 0;

  // Empties the chain. RDMA work goes to `region_target` unless that is 0. Returns 0 or an errno.
  virtual int Post(std::size_t initiator, ib::WorkChain& chain, const ib::Peer& peer,
                   std::uint32_t region_target) = 0;
  // Afterwards the device touches none of its work's memory, and it can be lent or attached again.
  virtual void Reset(std::size_t initiator) = 0;

 private:
  Result<Handover> Establish(ib::Connection& connection) final;
};

// Fails with ENODEV on any other kind of device.
Status CheckMlx5(const ib::Device& device);
// The adapter's own DC. It fails, with the reason, unless it passes a test over loopback.
Result<std::unique_ptr<BackEnd>> OpenMlx5(DcTransport& transport);
// DC for any device: a pool of RC queue pairs as initiators, and twice as many as targets, which
// are attached to each other on demand.
Result<std::unique_ptr<BackEnd>> OpenRcPools(DcTransport& transport);

}  // namespace towline::dc
