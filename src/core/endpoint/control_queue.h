#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/endpoint/frames.h"

namespace towline::core {

// Control frames that wait for a busy lane. They need no credit (G7), yet a peer that never reads
// cannot make the queue grow: the answers that it can demand at will merge into one, and the others
// cost it credit, which waits here too.
class ControlQueue {
 public:
  bool empty() const { return next_ == frames_.size(); }
  const Control& front() const { return frames_[next_]; }
  // What has been granted, but cannot be known to the peer yet.
  std::uint64_t credit() const {
    return credit_ && *credit_ >= next_ ? frames_[*credit_].value : 0;
  }

  void Push(const Control& control) {
    std::optional<std::size_t>* slot = MergeSlot(control.type);
    if (slot != nullptr && *slot && **slot >= next_) {
      Control& queued = frames_[**slot];
      queued = {control.type, control.detail, control.id, queued.value + control.value};
      return;
    }
    if (slot != nullptr) *slot = frames_.size();
    frames_.push_back(control);
  }

  void Pop() {
    if (++next_ < frames_.size()) return;
    frames_.clear();
    next_ = 0;
    credit_ = flushed_ = denied_ = std::nullopt;
  }

 private:
  std::optional<std::size_t>* MergeSlot(FrameType type) {
    if (type == FrameType::kCredit) return &credit_;
    if (type == FrameType::kFlushed) return &flushed_;
    return type == FrameType::kDenied ? &denied_ : nullptr;
  }

  std::vector<Control> frames_;
  std::size_t next_ = 0;
  std::optional<std::size_t> credit_;
  std::optional<std::size_t> flushed_;
  std::optional<std::size_t> denied_;
};

}  // namespace towline::core
