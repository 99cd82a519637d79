#pragma once

#include <cstdint>

#include "transport/ib_common/rdma_queue.h"
#include "transport/ib_rc/rc_transport.h"

namespace towline::rc {

// A lane's queue pair for its own RDMA work. It is replaced by destroying it, and asking the
// control thread for another.
class Initiator final : private ib::RdmaQueue::SendQueue {
 public:
  // Set in the ids of its work requests.
  static constexpr std::uint64_t kIdBit = std::uint64_t{1} << 62;

  Initiator(RcTransport& transport, RcLane& lane);
  ~Initiator() { Close(); }

  ib::RdmaQueue& rdma() { return rdma_; }
  void Adopt(ib::RcQueuePair pair);
  // For good, and at once. It needs no memory if it is repeated, or the adapter has halted.
  void Close();

  // Makes upcalls.
  void OnCompletion(const ibv_wc& completion);

 private:
  bool usable() const override { return pair_.is_open(); }
  bool Admit(const core::Work&, std::size_t held) override {
    return usable() && transport_.HasEntryFor(held + 1);
  }
  std::uint32_t max_inline() const override { return pair_.max_inline(); }
  ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) override;
  void PostAdded() override;
  void OnRetired(std::size_t requests) override { transport_.ReturnEntries(requests); }
  void OnBusy() override;
  bool Await(std::uint64_t id) override;
  void Replace() override;

  void Destroy();

  RcTransport& transport_;
  RcLane& lane_;
  ib::RcQueuePair pair_;
  ib::RdmaQueue rdma_;
  // Completions up to this id are of earlier queue pairs, which may have had the same number.
  std::uint64_t stale_ = UINT64_MAX;
  int silences_ = 0;
  // The device has refused a post, so a later completion would vouch for work that was never done.
  bool refused_ = false;
};

}  // namespace towline::rc
