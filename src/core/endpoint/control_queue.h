#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "core/endpoint/frames.h"

namespace towline::core {

// Control frames that wait for a busy lane. They need no credit (G7), yet a peer that never reads
// cannot make the queue grow without bound: answers that it can demand at will merge into one
// entry, and each of the others answers a message. That costs it credit, and the grants that would
// replace that credit wait here too.
class ControlQueue {
 public:
  bool empty() const { return size_ == 0; }
  const Control& front() const { return queued_->frames[popped()]; }
  // What has been granted, but cannot be known to the peer yet.
  std::uint64_t unsent_credit() const { return credit_; }

  void Push(const Control& control) {
    if (queued_ == nullptr) queued_ = std::make_unique<Queued>();
    std::vector<Control>& frames = queued_->frames;
    if (control.type == FrameType::kCreditGrant) credit_ += control.value;
    Position* latest = LatestToMerge(control.type);
    if (latest != nullptr && *latest > popped()) {
      Control& queued = frames[*latest - 1];
      queued.value += control.value;
      // A grant that nobody asked for has no id, and must not erase that of one that was.
      if (control.id != 0) queued = {control.type, control.detail, control.id, queued.value};
      return;
    }
    frames.push_back(control);
    ++size_;
    if (latest != nullptr) *latest = frames.size();
  }

  void Pop() {
    if (front().type == FrameType::kCreditGrant) credit_ -= front().value;
    if (--size_ != 0) return;
    queued_->frames.clear();
    queued_->latest = {};
  }

 private:
  using Position = std::size_t;  // Counts from 1.

  static constexpr std::array kMerging{FrameType::kCreditGrant, FrameType::kCreditDenied,
                                       FrameType::kFlushed, FrameType::kForgotten,
                                       FrameType::kRetired};

  struct Queued {
    std::vector<Control> frames;
    std::array<Position, kMerging.size()> latest{};  // Of each of those types.
  };

  std::size_t popped() const { return queued_->frames.size() - size_; }
  Position* LatestToMerge(FrameType type) {
    const auto index =
        static_cast<std::size_t>(std::ranges::find(kMerging, type) - kMerging.begin());
    return index == kMerging.size() ? nullptr : &queued_->latest[index];
  }

  std::size_t size_ = 0;
  std::uint64_t credit_ = 0;
  std::unique_ptr<Queued> queued_;  // Made on first use, which most endpoints never come to.
};

}  // namespace towline::core
