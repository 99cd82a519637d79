#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "transport/ib_rc/served_reads.h"

namespace towline::rc {

// Turns an Initiator's RDMA reads into served ones, and their completions back. It lasts as long as
// one queue pair.
class ReadRequester {
 public:
  // Set in the id of the send that carries a read's request. Its receive has the read's own id.
  static constexpr std::uint64_t kIdBit = std::uint64_t{1} << 60;

  explicit ReadRequester(ib::SlotArray requests) : requests_(std::move(requests)) {}

  // Returns 0 or an errno.
  int Post(ibv_qp& qp, const ibv_send_wr& read);
  // Returns the completion of the oldest read, once its request and its answer have both completed
  // or anything has failed. Neither queue then has work of it.
  std::optional<ibv_wc> OnCompletion(ibv_wc completion);

 private:
  struct Read {
    std::uint64_t id = 0;
    std::uint32_t size = 0;
    bool refused = false;
  };

  ib::SlotArray requests_;
  std::array<Read, kMaxServedReads> reads_;  // A ring, which the next three count through.
  std::uint64_t posted_ = 0;
  std::uint64_t asked_ = 0;
  std::uint64_t answered_ = 0;
};

}  // namespace towline::rc
