#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "transport/ib_common/completion_queue.h"
#include "transport/ib_common/paths.h"
#include "transport/ib_common/slots.h"
#include "transport/ib_common/work_chain.h"

namespace towline::ib {

// A UD queue pair, with its buffers and its completion queue. One bad send puts a queue pair in
// error, so this one starts itself again, under the same number. To others that is a few lost
// packets.
class DatagramQueue {
 public:
  // In front of each arrival's bytes. They are its taker's to overwrite, once it has no use for
  // SourceOf.
  static constexpr std::size_t kRouteHeaderBytes = 40;

  struct Shape {
    std::uint32_t key;  // Only queues with the same one can talk.
    std::uint32_t sends;
    std::uint32_t send_bytes;
    std::uint32_t receives;
  };

  // Release its slot when done.
  struct Arrival {
    std::uint32_t slot;
    MutableBytes bytes;
    const ibv_wc& completion;
  };

  struct Fault {
    ibv_wc_status status;
    std::uint64_t sender;  // As given to Add, or 0 if no send is to blame.
  };

  static Result<std::unique_ptr<DatagramQueue>> Create(const Device& device, const Shape& shape);
  DatagramQueue(const Device& device, const Shape& shape);

  DatagramAddress address() const { return {device_.port().address, qp_->qp_num}; }
  CompletionQueue& cq() const { return *cq_; }

  std::size_t room() const { return sends_.size() - (posted_ - completed_); }
  // Needs room. Returns the datagram's bytes, to be filled in before the next call.
  MutableBytes Add(const Path& path, std::uint32_t peer_qp, std::size_t size, std::uint64_t sender);
  // The latest one added will count for settled().
  void Signal() {
    chain_.back().send_flags |= IBV_SEND_SIGNALED;
    signalled_ = posted_;
  }
  void Post() {
    if (!chain_.empty() && chain_.Post(*qp_) != 0) refused_post_ = true;
  }
  // Whether every send up to the last signalled one has left.
  bool settled() const { return completed_ >= signalled_; }

  // Acts on the completions that cq() has gathered. Returns whether there were any.
  bool Dispatch(const auto& on_arrival, const auto& on_fault) {
    const bool any = !cq_->backlog().empty();
    while (!cq_->backlog().empty()) {
      const ibv_wc done = cq_->Pop();
      if (done.wr_id >> kEpochShift != epoch_) continue;
      if (done.status != IBV_WC_SUCCESS) [[unlikely]] {
        on_fault(Recover(done));
      } else if ((done.wr_id & kSendBit) != 0) {
        completed_ += static_cast<std::uint32_t>(done.wr_id - completed_);
      } else {
        on_arrival(Lend(done));
      }
    }
    if (refused_post_) [[unlikely]] {
      std::ignore = Start();
    }
    return any;
  }
  DatagramAddress SourceOf(const Arrival& arrival) const;
  void Release(std::uint32_t slot);

 private:
  // A work request's id is the count of starts, then this bit and the low half of the count of
  // sends, or else a receive's slot.
  static constexpr int kEpochShift = 33;
  static constexpr std::uint64_t kSendBit = std::uint64_t{1} << 32;
  static constexpr std::size_t kRepostBatch = 16;

  struct Send {
    Path path;
    std::uint64_t sender = 0;
  };

  Status Start();
  Fault Recover(const ibv_wc& failed);
  Arrival Lend(const ibv_wc& done);
  std::size_t SlotOf(std::uint64_t send) const { return send & (sends_.size() - 1); }

  const Device& device_;
  const std::uint32_t key_;
  SlotArray receive_slots_;
  SlotArray send_slots_;
  std::vector<Send> sends_;
  std::vector<bool> lent_;
  std::unique_ptr<CompletionQueue> cq_;
  QpPtr qp_;
  std::uint32_t max_inline_ = 0;
  std::uint64_t epoch_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t signalled_ = 0;
  std::uint64_t completed_ = 0;
  bool refused_post_ = false;
  WorkChain chain_;
  std::size_t released_ = 0;
  std::array<ibv_recv_wr, kRepostBatch> receives_{};
  std::array<ibv_sge, kRepostBatch> places_{};
};

}  // namespace towline::ib
