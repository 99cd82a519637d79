// The two ends of a ring of frames. Neither makes a system call, or trusts what it reads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/base/copy.h"
#include "transport/shm/cost_meter.h"
#include "transport/shm/piece_copier.h"
#include "transport/shm/segment.h"
#include "transport/stream/framing.h"
#include "transport/stream/partial_payload.h"

namespace towline::shm {

// Writes frames into our segment, which the peer reads.
class RingWriter {
 public:
  RingWriter() = default;
  RingWriter(Segment& ours, const Segment& theirs) : ours_(&ours), theirs_(&theirs) {}

  // For a cell, and a piece of this size. A reader that lies about its place harms only itself.
  bool HasRoom(std::uint32_t piece) { return KnowsOfRoom(piece) || LooksForRoom(piece); }
  // Whether a large frame should begin. Small ones wait behind all that the ring holds.
  bool HasRoomForBulk() { return HasRoom(wide_ ? kDataBytes - kMostAhead : kMaxPiece); }

  // As Segment::wake_for_data, of the reader.
  std::uint32_t wake_request() const {
    return theirs_->wake_for_data.load(std::memory_order_relaxed);
  }

  std::uint32_t cells_written() const { return next_.cell; }
  // In the data ring: all its bytes so far, and what the latest have cost.
  std::uint64_t bytes_written() const { return bytes_written_; }
  Cost cost() const { return meter_.cost(); }

  // While it holds pages, call Trim about once a second. That returns the part of the data ring
  // which has not been needed since the last call.
  bool holds_pages() const { return holds_pages_; }
  MutableBytes Trim();

  // As those of Lane, for a payload of at most kMaxPiece bytes.
  core::FrameSpace Reserve(std::size_t header_size, std::size_t payload_size);
  void Commit();
  // What those two come to for a frame that fits one cell, while a cell is known to be free.
  bool HasCellFor(std::size_t frame_size) const {
    return frame_size <= sizeof(Cell::bytes) && KnowsOfCell();
  }
  core::FrameSpace ReserveCell(std::size_t header_size, std::size_t payload_size) {
    Cell& next = cell();
    next.prefix = stream::MakePrefix(header_size, payload_size);
    return {.header = next.bytes.data(), .payload = next.bytes.data() + header_size};
  }
  void CommitCell() { Publish(0); }
  // Now and then in a stream, it pays to take the next cells from the reader's cache ahead of time,
  // so that writing them need not wait.
  bool should_prefetch() const { return next_.cell % kCellsPerPrefetch == 0; }
  void Prefetch();
  // A frame has arrived. If one has left since the last did, an answer is likely, and the reader is
  // polling its cell. Taking that line back lasts about as long as the answer takes to be made.
  // The same goes for the lines of its piece, which is likely to be as long as the last.
  void PrefetchAnswer() {
    if (std::exchange(at_arrival_.cell, next_.cell) == next_.cell) return;
    core::PrefetchForWrite(cell().bytes[0]);
    if (at_arrival_.data != next_.data) {
      PrefetchData(0, next_.data - std::exchange(at_arrival_.data, next_.data));
    }
  }

  // Writes what there is room for of a frame of any size, and steps `payload` over it. `header` is
  // empty if the frame has begun. Returns whether it wrote anything. If the reader is `waiting`, a
  // payload goes in four pieces at least, so that its copy overlaps ours.
  bool Write(Bytes header, core::Gather& payload, bool waiting = false);

 private:
  static constexpr std::uint32_t kCellsPerPrefetch = 8;
  // A stream goes round all of a wide ring, but only this far ahead of its reader.
  static constexpr std::uint32_t kMostAhead = 384 << 10;

  [[gnu::noinline]] bool LooksForRoom(std::uint32_t piece);
  bool KnowsOfCell() const { return next_.cell - read_.cell < kCells; }
  bool KnowsOfRoom(std::uint32_t piece) const {
    return KnowsOfCell() && next_.data - read_.data <= kDataBytes - piece;
  }
  Cell& cell() const { return ours_->cells[next_.cell % kCells]; }
  std::byte* piece() const { return &ours_->data[next_.data % kDataBytes]; }

  bool NeedsCopier(std::size_t size) {
    return wide_ && size >= PieceCopier::kLeastBytes && copier_.Wants(piece());
  }
  [[gnu::noinline]] void PrefetchData(std::uint32_t ahead, std::uint32_t size);
  Bytes InOneRun(core::Gather piece);
  MutableBytes Staging();
  void PublishPiece(stream::Prefix prefix, std::uint32_t size);
  void Publish(std::uint32_t stamp) {
    Cell& next = cell();
    next.stamp.store(LapOf(next_.cell++) | stamp, std::memory_order_release);
  }

  Segment* ours_ = nullptr;
  const Segment* theirs_ = nullptr;
  Position next_;
  Position read_;                    // As last seen.
  stream::Prefix piece_prefix_ = 0;  // Of a reserved frame whose payload is in the data ring.
  Position at_arrival_;              // What next_ was when the latest frame arrived.
  std::uint64_t bytes_written_ = 0;
  std::uint64_t written_at_trim_ = 0;
  bool holds_pages_ = false;
  bool wide_ = false;    // Whether it uses all of the data ring.
  bool staged_ = false;  // The reserved payload is built in staging_, for the copier.
  std::vector<std::byte> staging_;
  PieceCopier copier_;
  CostMeter meter_;
};

// Reads frames from the peer's segment, and says in ours how far it has come.
class RingReader {
 public:
  RingReader() = default;
  RingReader(Segment& ours, const Segment& theirs) : ours_(&ours), theirs_(&theirs) {}

  // Whether the next cell has changed.
  bool ready() const { return IsNew(cell().stamp.load(std::memory_order_relaxed)); }

  // Lets `events` read a bounded number of cells. That pointer is read afresh after each upcall,
  // and may become null.
  [[gnu::always_inline]] void Read(core::LaneEvents* const& events) {
    if (payload_.missing() == 0) [[likely]] {
      read_limit_ = next_.cell + kCellsPerPoll;
      events->OnReadable();
    }
    if (payload_.missing() != 0) [[unlikely]] {
      ReadLargeFrames(events);
    }
  }
  std::uint32_t cells_read() const { return next_.cell; }
  std::uint32_t data_read() const { return next_.data; }
  // Whether the writer is more than a stretch between two reports ahead.
  bool is_far_behind() const {
    const std::uint32_t ahead = next_.cell + kCellsPerReport;
    return static_cast<std::uint8_t>(theirs_->cells[ahead % kCells].stamp.load(
               std::memory_order_relaxed)) == LapOf(ahead);
  }
  bool at_report() const { return next_.cell % kCellsPerReport == 0; }
  // Until the next Read.
  void ShowNoMore() { read_limit_ = next_.cell; }
  bool met_nonsense() const { return met_nonsense_; }
  // Whether it has told the writer of room since the last call.
  bool TakeMadeRoom() { return made_room_ && std::exchange(made_room_, false); }

  // As those of Lane. Peek shows what is left of the cells that the last Read allowed.
  core::Frame Peek() {
    const Cell& shared = cell();
    const std::uint32_t stamp = shared.stamp.load(std::memory_order_acquire);
    if (stamp != LapOf(next_.cell) || next_.cell == read_limit_) [[unlikely]] {
      return PeekPiece(stamp);
    }
    const stream::Prefix prefix = CopyOut(shared);
    const std::size_t header_size = stream::HeaderSize(prefix);
    const std::size_t size = stream::PayloadSize(prefix);
    if (header_size == 0 || header_size + size > copy_.size()) [[unlikely]] {
      return RejectCell();
    }
    return {.header = {copy_.data(), header_size},
            .data = {copy_.data() + header_size, size},
            .payload_size = size};
  }
  // Returns false if that cannot have made room.
  bool Consume() {
    if (++next_.cell % kCellsPerReport != 0 && piece_stamp_ == 0) [[likely]] {
      return false;
    }
    FreeRoom();
    return true;
  }
  std::size_t Redirect(core::Scatter destination) { return payload_.Redirect(destination); }

 private:
  // Receives take messages straight from the ring. After this many, one must wait, and so poll.
  static constexpr std::uint32_t kCellsPerPoll = 2048;
  // So that a large message holds up nothing else for long.
  static constexpr std::uint32_t kPiecesPerRead = 8;
  // A writer that waits for room polls our count of cells, so each store of it is a cache miss.
  static constexpr std::uint32_t kCellsPerReport = 32;

  const Cell& cell() const { return theirs_->cells[next_.cell % kCells]; }
  bool IsNew(std::uint32_t stamp) const {
    return static_cast<std::uint8_t>(stamp) != LapOf(next_.cell - kCells);
  }
  // The peer could change the original between a check and its use.
  stream::Prefix CopyOut(const Cell& shared) {
    const stream::Prefix prefix = shared.prefix;
    copy_ = shared.bytes;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return prefix;
  }

  core::Frame PeekPiece(std::uint32_t stamp) {
    return IsNew(stamp) && next_.cell != read_limit_ ? ShowPiece(stamp) : core::Frame();
  }
  [[gnu::noinline]] core::Frame ShowPiece(std::uint32_t stamp);
  [[gnu::noinline]] void FreeRoom();
  [[gnu::noinline]] void ReadLargeFrames(core::LaneEvents* const& events);
  void Append(Bytes piece);
  bool FindPiece(std::uint32_t stamp, Bytes& piece);
  core::Frame RejectCell() {
    met_nonsense_ = true;
    return {};
  }

  Segment* ours_ = nullptr;
  const Segment* theirs_ = nullptr;
  Position next_;
  std::uint32_t read_limit_ = 0;  // The first cell that Peek must not show.
  // If the cell in hand has a piece: its stamp, and the size of a payload that begins there.
  std::uint32_t piece_stamp_ = 0;
  std::uint32_t payload_size_ = 0;
  bool made_room_ = false;
  bool met_nonsense_ = false;
  alignas(16) decltype(Cell::bytes) copy_{};  // So that no store to it spans two lines.
  stream::PartialPayload payload_;
  CostMeter meter_;
};

}  // namespace towline::shm
