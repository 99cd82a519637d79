// The buffers of a window of operations, and what they are filled with.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cli/cuda_memory.h"
#include "cli/perf_run.h"

namespace towline::cli {

inline void CopyByCuda(MutableBytes to, Bytes from) {
  cuda::StartCopy(to, from);
  cuda::Synchronize();
}

inline cuda::Memory AllocateOnGpu(std::size_t size, std::byte value) {
  cuda::Memory memory = cuda::Allocate(size);
  CopyByCuda({memory.get(), size}, std::vector(size, value));
  return memory;
}

// As in other benchmarks, all messages share one buffer, unless their bytes are checked or cold.
class Slots {
 public:
  explicit Slots(const Plan& plan)
      : window_(plan.window),
        size_(plan.size),
        stride_(plan.verify ? plan.size : 0),
        cold_stride_(plan.cold ? (plan.size / kPage + 1) * kPage : 0),
        requests_(plan.window),
        memory_(Allocate(std::max({size_, stride_ * plan.window, plan.cold ? Plan::kColdBytes : 0}),
                         plan.offset, plan.memory)) {}
  ~Slots() { requests_.clear(); }

  std::size_t window() const { return window_; }
  std::size_t After(std::size_t slot) const { return slot + 1 == window() ? 0 : slot + 1; }
  MutableBytes memory() { return memory_; }
  std::size_t offset(std::size_t slot) const { return slot * stride_; }
  Request& request(std::size_t slot) { return requests_[slot]; }
  MutableBytes buffer(std::size_t slot) { return memory_.subspan(offset(slot), size_); }
  // For a new message.
  MutableBytes TakeBuffer(std::size_t slot) {
    if (cold_stride_ == 0) return buffer(slot);
    cold_offset_ += cold_stride_;
    if (cold_offset_ + size_ > memory_.size()) cold_offset_ = 0;
    return memory_.subspan(cold_offset_, size_);
  }

 private:
  static constexpr std::size_t kPage = Plan::kPage;

  MutableBytes Allocate(std::size_t size, std::size_t offset, Place place) {
    const bool placed = offset != Plan::kAnyOffset;
    const std::size_t room = size + (placed ? kPage : 0);
    if (place == Place::kCuda) {
      on_gpu_ = AllocateOnGpu(room, std::byte{1});
    } else {
      storage_.assign(room, std::byte{1});
    }
    std::byte* const start = place == Place::kCuda ? on_gpu_.get() : storage_.data();
    return {start + (placed ? (offset - reinterpret_cast<std::uintptr_t>(start)) % kPage : 0),
            size};
  }

  std::size_t window_;
  std::size_t size_;
  std::size_t stride_;
  std::size_t cold_stride_;
  std::size_t cold_offset_ = 0;
  std::vector<Request> requests_;
  std::vector<std::byte> storage_;
  cuda::Memory on_gpu_;
  MutableBytes memory_;
};

// Differs from message to message and has no short period, so a misplaced chunk shows.
inline std::byte PatternByte(std::uint64_t message, std::uint64_t offset) {
  return static_cast<std::byte>(((offset + (message << 32) + message) * 0x9e3779b97f4a7c15) >> 56);
}

inline void FillWithPattern(MutableBytes buffer, std::uint64_t message, Place place) {
  std::vector<std::byte> copy(place == Place::kCuda ? buffer.size() : 0);
  const MutableBytes on_host = copy.empty() ? buffer : copy;
  for (std::size_t i = 0; i < on_host.size(); ++i) on_host[i] = PatternByte(message, i);
  if (!copy.empty()) CopyByCuda(buffer, copy);
}

inline bool HasPattern(Bytes buffer, std::uint64_t message, Place place) {
  std::vector<std::byte> copy(place == Place::kCuda ? buffer.size() : 0);
  if (!copy.empty()) CopyByCuda(copy, std::exchange(buffer, copy));
  for (std::size_t i = 0; i < buffer.size(); ++i) {
    if (buffer[i] != PatternByte(message, i)) return false;
  }
  return true;
}

}  // namespace towline::cli
