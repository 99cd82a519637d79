#include "core/session/reorder_buffer.h"

#include <bit>
#include <utility>

namespace towline::core {
namespace {

// A sender checks its window now and then, and not for each frame, so these leave it some slack.
constexpr std::size_t kMostEarlyBytes = 3 * kWindowBytes;
constexpr FrameNumber kFurthestAhead = 4 * kWindowFrames;

}  // namespace

void ReorderBuffer::SkipTo(FrameNumber next) {
  for (; next_ < next && !empty(); ++next_) {
    if (EarlyFrame* frame = std::exchange(slots_[IndexOf(next_)], nullptr)) {
      --count_;
      Drop(*frame);
    }
  }
  next_ = next;
}

EarlyFrame* ReorderBuffer::Begin(FrameNumber number, const Frame& frame) {
  const std::size_t size = frame.header.size() + frame.payload_size;
  if (number - next_ >= kFurthestAhead || bytes_ + size > kMostEarlyBytes) return nullptr;
  if (number - next_ >= slots_.size()) Grow(std::bit_ceil(number - next_ + 1));
  auto& early = pool_.New<EarlyFrame>(pool_, frame);
  bytes_ += size;
  return &early;
}

void ReorderBuffer::Grow(std::size_t slots) {
  std::vector<EarlyFrame*> grown(slots);
  for (FrameNumber number = next_; number < next_ + slots_.size(); ++number) {
    grown[number & (slots - 1)] = slots_[IndexOf(number)];
  }
  slots_ = std::move(grown);
}

void ReorderBuffer::Insert(FrameNumber number, EarlyFrame& frame) {
  if (number < next_ || Has(number)) return Drop(frame);  // A replay has been quicker.
  slots_[IndexOf(number)] = &frame;
  ++count_;
}

void ReorderBuffer::Drop(EarlyFrame& frame) {
  bytes_ -= frame.bytes.span().size();
  pool_.Delete(frame);
}

void ReorderBuffer::Clear() { SkipTo(next_ + slots_.size()); }

Frame ReorderBuffer::PeekFrame() {
  if (!Has(next_)) return {};
  const EarlyFrame& frame = *slots_[IndexOf(next_)];
  return {frame.header(), frame.payload(), frame.payload().size()};
}

}  // namespace towline::core
