#pragma once

#include <cstddef>
#include <vector>

#include "core/endpoint/frames.h"

namespace towline::core {

// Control frames that wait for a busy lane. They need no credit (G7), yet a peer that never reads
// cannot make the queue grow without bound: answers that it can demand at will merge into one
// entry, and each of the others answers a message. That costs it credit, and the grants that would
// replace that credit wait here too.
class ControlQueue {
 public:
  bool empty() const { return frames_.empty(); }
  const Control& front() const { return frames_[next_]; }
  // What has been granted, but cannot be known to the peer yet.
  std::uint64_t unsent_credit() const { return credit_; }

  void Push(const Control& control) {
    if (control.type == FrameType::kCreditGrant) credit_ += control.value;
    Position* latest = LatestToMerge(control.type);
    if (latest != nullptr && *latest > next_) {
      Control& queued = frames_[*latest - 1];
      queued.value += control.value;
      // A grant that nobody asked for has no id, and must not erase that of one that was.
      if (control.id != 0) queued = {control.type, control.detail, control.id, queued.value};
      return;
    }
    frames_.push_back(control);
    if (latest != nullptr) *latest = frames_.size();
  }

  void Pop() {
    if (front().type == FrameType::kCreditGrant) credit_ -= front().value;
    if (++next_ < frames_.size()) return;
    frames_.clear();
    next_ = grant_ = flushed_ = denied_ = forgotten_ = retired_ = 0;
  }

 private:
  using Position = std::size_t;  // Counts from 1.

  Position* LatestToMerge(FrameType type) {
    if (type == FrameType::kCreditGrant) return &grant_;
    if (type == FrameType::kFlushed) return &flushed_;
    if (type == FrameType::kForgotten) return &forgotten_;
    if (type == FrameType::kRetired) return &retired_;
    return type == FrameType::kCreditDenied ? &denied_ : nullptr;
  }

  std::vector<Control> frames_;
  std::size_t next_ = 0;
  std::uint64_t credit_ = 0;
  // The latest frame of each type that merges.
  Position grant_ = 0;
  Position flushed_ = 0;
  Position denied_ = 0;
  Position forgotten_ = 0;
  Position retired_ = 0;
};

}  // namespace towline::core
