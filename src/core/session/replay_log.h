#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/block_pool.h"
#include "core/session/frame_io.h"
#include "core/session/path.h"

namespace towline::core {

class ReplayLog;

// How long a session may use the buffers of a large payload.
enum class Borrow : std::uint8_t {
  kUntilSent,          // It then keeps a copy.
  kUntilAcknowledged,  // For an operation that waits for the peer anyway, this saves the copy.
};

// A frame whose payload travels by reference, or whose sender waits to hear that it has left. It
// stands between that sender's token and the lane, which may fail before either is done with it.
struct TrackedFrame final : SendToken, ListLink<ReplayLog>, ListLink<SendToken> {
  TrackedFrame(ReplayLog& log, FrameNumber number, Gather payload, Borrow borrow)
      : log(log), number(number), payload(payload), borrow(borrow) {}

  void OnSent() override;

  ReplayLog& log;
  const FrameNumber number;
  Gather payload;  // In the sender's buffers, or in `copy`. Empty if the log has the whole frame.
  PooledArray<std::byte> copy;
  SendToken* sender = nullptr;  // Until it has been told, or has taken its buffers back.
  Path* path = nullptr;         // Null if it has been taken back from the one that had it.
  Borrow borrow;
  bool in_lane = false;
};

// The frames that a session has sent and the peer has not acknowledged, for sending them again.
// Small frames lie back to back in blocks. Of a large one there is the header and a TrackedFrame.
class ReplayLog {
 public:
  struct Record {
    FrameNumber number;
    Bytes header;
    Bytes payload;
    TrackedFrame* large;  // If not null, it has the payload.
  };

  static constexpr std::size_t RecordBytes(std::size_t header_size, std::size_t payload_size) {
    return sizeof(Sizes) + header_size + payload_size;
  }

  explicit ReplayLog(BlockPool& pool) : pool_(pool) {}
  ReplayLog(const ReplayLog&) = delete;
  ReplayLog& operator=(const ReplayLog&) = delete;
  ~ReplayLog() { Clear(); }

  FrameNumber acknowledged() const { return acknowledged_; }
  FrameNumber end() const { return end_; }
  std::size_t bytes() const { return bytes_; }
  bool IsFullFor(FrameClass frame_class) const {
    const unsigned windows = frame_class == FrameClass::kData ? 1 : 2;
    return bytes_ >= windows * kWindowBytes || end_ - acknowledged_ >= windows * kWindowFrames;
  }

  // The next record must have room, for which Grow makes a new block.
  bool HasRoomFor(std::size_t record_bytes) const { return record_bytes <= room_; }
  void Grow(std::size_t record_bytes);

  template <FrameHeader Header>
  [[gnu::always_inline]] void Append(const Header& header, Bytes payload) {
    std::byte* to = AddRecord(header.encoded_size(), payload.size(), payload.size());
    header.EncodeTo(to);
    Copy(to + header.encoded_size(), payload);
  }
  // Has the sender told when the last frame has left its path, or else when it is acknowledged.
  TrackedFrame& TrackLast(SendToken& sender, Path& path);

  // A large frame is prepared, offered to a lane, and then either appended or discarded.
  TrackedFrame& Prepare(Gather payload, Borrow borrow) { return Track(end_, payload, borrow); }
  void Append(Bytes header, TrackedFrame& frame, SendToken& sender);
  void Discard(TrackedFrame& frame) { pool_.Delete(frame); }
  // Ends the use of the sender's buffers, and does not tell it.
  void Release(TrackedFrame& frame);

  // As Lane::Reclaim.
  bool Reclaim(const SendToken& sender);
  // Forgets the frames below `number`, and tells their senders, who may call anything.
  void Acknowledge(FrameNumber number);
  // Counts on that path no more, so all that is unacknowledged is due again. Its lane may be gone.
  void TakeBackFrom(const Path& path);
  // The lanes must be closed. It tells nobody.
  void Clear();

  // The frames that are due again, oldest first. Nothing may be appended meanwhile.
  bool replaying() const { return cursor_.block != nullptr; }
  Record Due() const;
  void PassDue();

 private:
  using Sizes = std::uint32_t;  // The header's in its low byte, and the payload's above that.
  static constexpr std::size_t kLarge = 0xffffff;

  struct Block {
    std::byte* records() { return reinterpret_cast<std::byte*>(this + 1); }

    Block* next;
    FrameNumber first;
    std::size_t size;
  };
  struct Cursor {
    Block* block = nullptr;
    const std::byte* record = nullptr;
    FrameNumber number = 0;
  };

  // Returns where the header goes.
  [[gnu::always_inline]] std::byte* AddRecord(std::size_t header_size, std::size_t stated_size,
                                              std::size_t stored_size) {
    std::byte* const record = tail_;
    tail_ += RecordBytes(header_size, stored_size);
    room_ -= RecordBytes(header_size, stored_size);
    ++end_;
    Store(record, static_cast<Sizes>(header_size | (stated_size << 8)));
    return record + sizeof(Sizes);
  }
  TrackedFrame& Track(FrameNumber number, Gather payload, Borrow borrow);
  void Forget(TrackedFrame& frame);
  void FreeBlocksBelow(FrameNumber number);
  void Rewind();
  void SkipFinishedBlocks();

  std::byte* tail_ = nullptr;
  std::size_t room_ = 0;
  FrameNumber end_ = 0;
  FrameNumber acknowledged_ = 0;
  std::size_t bytes_ = 0;  // Of the blocks, and of the large payloads.
  BlockPool& pool_;
  Block* oldest_ = nullptr;
  Block* newest_ = nullptr;
  Cursor cursor_;
  IntrusiveList<TrackedFrame, ReplayLog> tracked_;  // By number.
};

}  // namespace towline::core
