#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "towline/types.h"
#include "transport/ib_common/verbs.h"

namespace towline::ib {

// Work requests for one queue pair, posted with one doorbell.
class WorkChain {
 public:
  static constexpr std::size_t kCapacity = 64;
  static constexpr std::size_t kMaxInline = 128;

  bool empty() const { return size_ == 0; }
  bool full() const { return size_ == kCapacity; }
  void Clear() { size_ = 0; }
  ibv_send_wr& back() { return requests_[size_ - 1]; }

  std::span<const ibv_send_wr> requests() const { return {requests_.data(), size_}; }

  // Room for the next request's inline data, which lasts until Post.
  MutableBytes scratch() { return scratch_[size_]; }

  // The caller fills in what its opcode needs.
  ibv_send_wr& Add(std::uint64_t id, ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) {
    if (size_ != 0) back().next = &requests_[size_];
    data_[size_] = data;
    ibv_send_wr& request = requests_[size_];
    request.wr_id = id;
    request.next = nullptr;
    request.sg_list = &data_[size_++];
    request.num_sge = data.length == 0 ? 0 : 1;  // To some devices a length of 0 means 2 GiB.
    request.opcode = opcode;
    request.send_flags = flags;
    return request;
  }

  // Returns 0 or an errno.
  int Post(ibv_qp& qp) {
    ibv_send_wr* refused = nullptr;
    size_ = 0;
    return ibv_post_send(&qp, requests_.data(), &refused);
  }

  static ibv_sge Inline(Bytes data) {
    return {reinterpret_cast<std::uintptr_t>(data.data()), static_cast<std::uint32_t>(data.size()),
            0};
  }

 private:
  std::size_t size_ = 0;
  std::array<ibv_send_wr, kCapacity> requests_{};
  std::array<ibv_sge, kCapacity> data_{};
  std::array<std::array<std::byte, kMaxInline>, kCapacity> scratch_{};
};

}  // namespace towline::ib
