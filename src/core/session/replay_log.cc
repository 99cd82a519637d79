#include "core/session/replay_log.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

namespace towline::core {
namespace {

// Thousands of endpoints may each have sent one message, so the first block is small.
constexpr std::size_t kFirstBlockBytes = 256;
constexpr std::size_t kBlockBytes = 2 * kMaxReservedPayload;

}  // namespace

void TrackedFrame::OnSent() {
  in_lane = false;
  if (borrow == Borrow::kUntilAcknowledged || sender == nullptr) return;
  SendToken& told = *sender;
  log.Release(*this);
  told.OnSent();
}

void ReplayLog::Grow(std::size_t record_bytes) {
  const bool small = newest_ == nullptr && sizeof(Block) + record_bytes <= kFirstBlockBytes;
  const std::size_t size = small ? kFirstBlockBytes : kBlockBytes;
  auto* block = ::new (pool_.Allocate(size)) Block{.next = nullptr, .first = end_, .size = size};
  (newest_ == nullptr ? oldest_ : newest_->next) = block;
  newest_ = block;
  tail_ = block->records();
  room_ = size - sizeof(Block);
  bytes_ += size;
}

TrackedFrame& ReplayLog::Track(FrameNumber number, Gather payload, Borrow borrow) {
  auto& frame = pool_.New<TrackedFrame>(*this, number, payload, borrow);
  tracked_.PushBack(frame);
  return frame;
}

TrackedFrame& ReplayLog::TrackLast(SendToken& sender, Path& path) {
  TrackedFrame& frame = Track(end_ - 1, {}, Borrow::kUntilSent);
  frame.sender = &sender;
  sender.frames.PushBack(frame);
  frame.path = &path;
  frame.in_lane = true;
  return frame;
}

void ReplayLog::Append(Bytes header, TrackedFrame& frame, SendToken& sender) {
  void* const address = &frame;
  std::byte* to = AddRecord(header.size(), kLarge, sizeof address);
  Copy(to, header);
  std::memcpy(to + header.size(), static_cast<const void*>(&address), sizeof address);
  bytes_ += frame.payload.size();
  frame.sender = &sender;
  sender.frames.PushBack(frame);
}

void ReplayLog::Release(TrackedFrame& frame) {
  if (frame.payload.empty()) return pool_.Delete(frame);
  frame.copy = {pool_, frame.payload.size()};
  Flatten(frame.payload, frame.copy.span().data());
  frame.payload = Gather(Bytes(frame.copy.span()));
  frame.sender = nullptr;
  frame.ListLink<SendToken>::Unlink();
}

bool ReplayLog::Reclaim(const SendToken& sender) {
  bool all_left = true;
  while (ListLink<SendToken>* link = sender.frames.front()) {
    auto& frame = static_cast<TrackedFrame&>(*link);
    const bool in_lane = std::exchange(frame.in_lane, false);
    all_left &= in_lane ? frame.path->lane->Reclaim(frame) : frame.path != nullptr;
    Release(frame);
  }
  return all_left;
}

void ReplayLog::Acknowledge(FrameNumber number) {
  if (number <= acknowledged_) return;
  acknowledged_ = number;
  FreeBlocksBelow(number);
  if (replaying() && cursor_.number <= number) Rewind();
  while (!tracked_.empty() && tracked_.front()->number < number) Forget(*tracked_.front());
}

void ReplayLog::Forget(TrackedFrame& frame) {
  // The acknowledgement can overtake the lane's report that the frame has left.
  if (frame.in_lane) frame.path->lane->Reclaim(frame);
  SendToken* const sender = frame.sender;
  bytes_ -= frame.payload.size();
  pool_.Delete(frame);
  if (sender != nullptr) sender->OnSent();
}

void ReplayLog::FreeBlocksBelow(FrameNumber number) {
  while (oldest_ != nullptr && (oldest_->next == nullptr ? end_ : oldest_->next->first) <= number) {
    Block* block = std::exchange(oldest_, oldest_->next);
    bytes_ -= block->size;
    pool_.Free(block, block->size);
  }
  if (oldest_ != nullptr) return;
  newest_ = nullptr;
  room_ = 0;
}

void ReplayLog::TakeBackFrom(const Path& path) {
  for (TrackedFrame& frame : tracked_) {
    if (frame.path != &path) continue;
    if (frame.in_lane && path.lane != nullptr) path.lane->Reclaim(frame);
    frame.path = nullptr;
    frame.in_lane = false;
    frame.borrow = Borrow::kUntilAcknowledged;
  }
  Rewind();
}

void ReplayLog::Clear() {
  for (TrackedFrame& frame : tracked_) pool_.Delete(frame);
  FreeBlocksBelow(end_);
  bytes_ = 0;
  cursor_ = {};
}

void ReplayLog::Rewind() {
  cursor_ = {};
  if (acknowledged_ == end_) return;
  cursor_ = {oldest_, oldest_->records(), oldest_->first};
  SkipFinishedBlocks();
  while (cursor_.number < acknowledged_) PassDue();
}

ReplayLog::Record ReplayLog::Due() const {
  const auto sizes = Load<Sizes>(cursor_.record);
  const Bytes header(cursor_.record + sizeof sizes, sizes & 0xff);
  const std::byte* rest = header.data() + header.size();
  if (sizes >> 8 != kLarge) return {cursor_.number, header, {rest, sizes >> 8}, nullptr};
  void* address = nullptr;
  std::memcpy(static_cast<void*>(&address), rest, sizeof address);
  return {cursor_.number, header, {rest, sizeof address}, static_cast<TrackedFrame*>(address)};
}

void ReplayLog::PassDue() {
  const Bytes payload = Due().payload;
  cursor_.record = payload.data() + payload.size();
  if (++cursor_.number == end_) cursor_ = {};
  SkipFinishedBlocks();
}

void ReplayLog::SkipFinishedBlocks() {
  while (replaying() && cursor_.block->next != nullptr &&
         cursor_.block->next->first == cursor_.number) {
    cursor_.block = cursor_.block->next;
    cursor_.record = cursor_.block->records();
  }
}

}  // namespace towline::core
