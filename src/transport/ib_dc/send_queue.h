#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/timer.h"
#include "transport/ib_common/rdma_queue.h"
#include "transport/ib_dc/dc_transport.h"

namespace towline::dc {

class DcLane;

// All that a lane posts, packets and RDMA alike, on whichever initiator it is lent.
//
// An initiator can stop with packets in flight: for a cancel, an access error, or a target that was
// taken away. So each packet is kept until it completes, and is otherwise sent again; the receiver
// knows it by its number.
class SendQueue final : public Borrower, private ib::RdmaQueue::SendQueue {
 public:
  SendQueue(DcTransport& transport, DcLane& lane);
  ~SendQueue() { DropAll(); }

  ib::RdmaQueue& rdma() { return rdma_; }

  // To be filled in before PostAdded. Empty if it must wait; the lane is scheduled later then.
  MutableBytes AddPacket(std::size_t size) {
    return unsent_.empty() || Resend() ? AddSlot(size) : MutableBytes();
  }
  void PostAdded() override { pool_.Post(); }
  // Whether any may not have arrived.
  bool has_unconfirmed_packets() const { return !slots_.empty() || !unsent_.empty(); }
  bool awaits_answer() const { return rdma_.has_work() || !unsent_.empty(); }

  // Posts again what a stop has left. It may make upcalls.
  void Resume();
  // The lane has added all that it can for now, so another may have its initiator.
  void Yield();
  // For good. Packets outlast the first, but not the second.
  void DropRdma();
  void DropAll();

  // Events from the control thread.
  void OnPeerAlive();
  // The peer has closed its lane, and would refuse our RDMA work as if the key were wrong. So that
  // work waits for the lane's end, after which it may go on over another.
  void OnShutOut() { shut_out_ = true; }
  void OnRegionTarget(const Status& status, std::uint32_t target);

 private:
  // Soft-RoCE flushes work as its link goes down, before it says that the port has. So a flush is
  // judged only once the peer has shown life again: it is a failure unless an outage has begun.
  struct UnjudgedFlush {
    Status cause;
    bool of_packet;
    std::uint32_t outages_before;
  };

  void OnCompletion(const ibv_wc& completion) override;

  bool usable() const override { return !suspended_; }
  bool Admit(const core::Work& work, std::size_t held) override;
  bool Fence() override;
  std::uint32_t max_inline() const override { return max_inline_; }
  ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) override {
    return pool_.Add(opcode, data, flags);
  }
  void OnBusy() override;
  bool Await(WorkId id) override { return pool_.Await(id); }
  void Replace() override;

  bool Resend();
  inline MutableBytes AddSlot(std::size_t size);
  void OnFailure(const ibv_wc& completion);
  void Suspend();
  void Stop();

  DcTransport& transport_;
  InitiatorPool& pool_;
  ib::PostedSlots slots_;
  std::vector<std::vector<std::byte>> unsent_;  // Packets that a stop has left, newest first.
  ib::RdmaQueue rdma_;
  std::unique_ptr<UnjudgedFlush> flush_;
  core::Timer pause_;
  const std::uint32_t max_inline_;
  std::uint16_t silences_ = 0;  // Since anything last succeeded.
  bool fencing_ = false;        // A read waits for the posted packets to complete.
  bool suspended_ = false;      // Until the peer shows life.
  bool shut_out_ = false;
  bool asked_for_region_target_ = false;
};

[[gnu::always_inline]] inline MutableBytes SendQueue::AddSlot(std::size_t size) {
  constexpr std::size_t kPacketsPerSignal = 16;
  if (fencing_ || suspended_ || !pool_.Admit(*this)) return {};
  ib::SlotPool::Slot* slot = slots_.Take();
  if (slot == nullptr) [[unlikely]] {
    OnBusy();
    return {};
  }
  slot->used = size;
  const MutableBytes bytes = slot->bytes.first(size);
  const unsigned flags = ib::FlagIf(size <= max_inline_, IBV_SEND_INLINE) |
                         ib::FlagIf(slots_.size() % kPacketsPerSignal == 0, IBV_SEND_SIGNALED);
  slot->work = pool_.Add(IBV_WR_SEND, transport_.queues().slots.Describe(bytes), flags).wr_id;
  return bytes;
}

}  // namespace towline::dc
