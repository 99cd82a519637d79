#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "transport/ib_common/slots.h"

namespace towline::ib {

// A shared receive queue and its buffers, so that receive memory does not grow with peers.
class ReceiveQueue {
 public:
  // Set in the ids of its work requests, because a failed completion does not tell its opcode.
  static constexpr std::uint64_t kIdBit = std::uint64_t{1} << 63;
  // At most this many buffers wait to be posted again.
  static constexpr std::size_t kRepostBatch = 16;

  struct Shape {
    std::size_t buffers;
    std::size_t buffer_bytes;
    std::size_t headroom;  // In front of each buffer, for the reader's use.
  };

  static Result<std::unique_ptr<ReceiveQueue>> Create(const Device& device, const Shape& shape);

  ibv_srq* get() const { return srq_.get(); }

  MutableBytes DataOf(const ibv_wc& completion) const {
    return slots_[completion.wr_id & ~kIdBit].subspan(headroom_, completion.byte_len);
  }
  // Once for each completion, failed ones too.
  void Release(std::uint64_t id);

 private:
  SlotArray slots_;
  SrqPtr srq_;
  std::size_t headroom_ = 0;
  std::size_t released_ = 0;
  std::array<ibv_recv_wr, kRepostBatch> requests_{};
  std::array<ibv_sge, kRepostBatch> places_{};
};

}  // namespace towline::ib
