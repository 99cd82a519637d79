// The buffers of a window of operations, and what they are filled with.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cli/perf_run.h"

namespace towline::cli {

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
                         plan.offset)) {}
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

  MutableBytes Allocate(std::size_t size, std::size_t offset) {
    const bool placed = offset != Plan::kAnyOffset;
    storage_.assign(size + (placed ? kPage : 0), std::byte{1});
    const auto start = reinterpret_cast<std::uintptr_t>(storage_.data());
    return std::span(storage_).subspan(placed ? (offset - start) % kPage : 0, size);
  }

  std::size_t window_;
  std::size_t size_;
  std::size_t stride_;
  std::size_t cold_stride_;
  std::size_t cold_offset_ = 0;
  std::vector<Request> requests_;
  std::vector<std::byte> storage_;
  MutableBytes memory_;
};

// Differs from message to message and has no short period, so a misplaced chunk shows.
inline std::byte PatternByte(std::uint64_t message, std::uint64_t offset) {
  return static_cast<std::byte>(((offset + (message << 32) + message) * 0x9e3779b97f4a7c15) >> 56);
}

inline void FillWithPattern(MutableBytes buffer, std::uint64_t message) {
  for (std::size_t i = 0; i < buffer.size(); ++i) buffer[i] = PatternByte(message, i);
}

inline bool HasPattern(Bytes buffer, std::uint64_t message) {
  for (std::size_t i = 0; i < buffer.size(); ++i) {
    if (buffer[i] != PatternByte(message, i)) return false;
  }
  return true;
}

}  // namespace towline::cli
