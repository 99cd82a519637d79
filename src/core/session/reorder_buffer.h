#pragma once

#include <cstddef>
#include <vector>

#include "core/base/block_pool.h"
#include "core/session/path.h"

namespace towline::core {

// Holds the frames that have come early until their turn, and then shows them as a lane would.
class ReorderBuffer final : public FrameSource {
 public:
  explicit ReorderBuffer(BlockPool& pool) : pool_(pool) {}
  ReorderBuffer(const ReorderBuffer&) = delete;
  ReorderBuffer& operator=(const ReorderBuffer&) = delete;
  ~ReorderBuffer() { Clear(); }

  bool empty() const { return count_ == 0; }
  // Forgets the frames below `next`, which have arrived another way. It must precede the others.
  void SkipTo(FrameNumber next);
  bool Has(FrameNumber number) const {
    return number - next_ < slots_.size() && slots_[IndexOf(number)] != nullptr;
  }

  // Makes room for a frame. Null if a sender that keeps to its window could not have sent it.
  EarlyFrame* Begin(FrameNumber number, const Frame& frame);
  // One of these follows each Begin: once the payload is all there, or once it will never be.
  void Insert(FrameNumber number, EarlyFrame& frame);
  void Drop(EarlyFrame& frame);
  void Clear();

  Frame PeekFrame() override;
  void ConsumeFrame() override { SkipTo(next_ + 1); }
  std::size_t Redirect(Scatter) override { return 0; }  // Its frames are whole.

 private:
  std::size_t IndexOf(FrameNumber number) const { return number & (slots_.size() - 1); }
  void Grow(std::size_t slots);

  BlockPool& pool_;
  std::vector<EarlyFrame*> slots_;  // A ring by number, whose size is a power of two.
  FrameNumber next_ = 0;
  std::size_t count_ = 0;  // In slots_.
  std::size_t bytes_ = 0;  // Of those and of the unfinished ones.
};

}  // namespace towline::core
