#pragma once

#include <cstdint>

#include "transport/ib_common/connected_pair.h"
#include "transport/ib_rc/packet_credit.h"
#include "transport/ib_rc/resources.h"

namespace towline::rc {

// The sending side of a lane's queue pair for messages. Packets are inlined or copied to slots, so
// the device never holds an application's buffer, and a send is done once it is posted.
class MessageQueue {
 public:
  MessageQueue(Resources& resources, ib::ConnectedPair pair)
      : resources_(resources), pair_(std::move(pair)), credit_(resources.unpromised_receives) {}
  MessageQueue(const MessageQueue&) = delete;
  MessageQueue& operator=(const MessageQueue&) = delete;
  ~MessageQueue();

  std::uint32_t number() const { return pair_.qp->qp_num; }
  PacketCredit& credit() { return credit_; }
  bool has_room() const { return resources_.HasPlaceFor(posted_ - retired_); }
  // Whether all that was posted has completed. Only so after signalled work.
  bool idle() const { return posted_ == retired_; }

  // Adds a packet of `least` to `most` bytes, and returns them to be filled in. Returns none if it
  // must wait.
  MutableBytes AddData(std::size_t least, std::size_t most);
  // These two need has_room(). A probe is an empty write, which the peer's device acknowledges by
  // itself.
  void AddEmpty(std::uint32_t flags);
  void AddProbe();
  // Posts what was added. Returns 0 or an errno.
  int Commit();

  // Also for a failed completion. It stands for the unsignalled work before it.
  void OnSent(std::uint64_t id);

  // Has the device flush all work.
  void Stop() const;

 private:
  ibv_send_wr& Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags);

  Resources& resources_;
  ib::ConnectedPair pair_;
  PacketCredit credit_;
  std::uint64_t posted_ = 0;  // Also the id of the latest.
  std::uint64_t signalled_ = 0;
  std::uint64_t retired_ = 0;
  core::IntrusiveList<ib::SlotPool::Slot, ib::SlotPool::Slot> slots_;
  std::size_t slots_held_ = 0;
  bool wants_completion_ = false;
};

}  // namespace towline::rc
