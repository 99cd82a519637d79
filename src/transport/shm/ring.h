// The two ends of a ring of frames. Neither makes a system call, or trusts what it reads.
#pragma once

#include <algorithm>
#include <cstring>

#include "transport/shm/piece_copier.h"
#include "transport/shm/segment.h"
#include "transport/stream/framing.h"

namespace towline::shm {

class RingWriter {
 public:
  RingWriter() = default;
  RingWriter(Segment& ours, const Segment& theirs) : ours_(&ours), theirs_(&theirs) {}

  static bool FitsCell(Bytes header, std::size_t payload_size) {
    return header.size() + payload_size <= sizeof(Cell::bytes);
  }

  // For a cell, and a piece of this size. A reader that lies about its place harms only itself.
  bool HasRoom(std::uint32_t piece) { return KnowsOfRoom(piece) || LooksForRoom(piece); }

  // While it holds pages, call Trim about once a second. That returns the part of the data ring
  // which has not been needed since the last call.
  bool holds_pages() const { return holds_pages_; }
  MutableBytes Trim();

  // Returns false, having done nothing, unless the frame goes with one cell.
  bool WriteWhole(Bytes header, Bytes payload) {
    if (!FitsCell(header, payload.size())) return WriteInOnePiece(header, payload);
    if (!HasRoom(0)) return false;
    Cell& next = cell();
    core::CopySmall(Begin(next, header, payload.size()), payload);
    Publish(next, 0);
    return true;
  }

  // Writes what there is room for, and steps `payload` over it. `header` is empty if the frame has
  // begun. Returns whether it wrote anything.
  bool Write(Bytes header, core::Gather& payload);

 private:
  [[gnu::noinline]] bool WriteInOnePiece(Bytes header, Bytes payload);
  [[gnu::noinline]] bool LooksForRoom(std::uint32_t piece);
  bool KnowsOfRoom(std::uint32_t piece) const {
    return next_.cell - read_.cell < kCells && next_.data - read_.data <= kDataBytes - piece;
  }
  Cell& cell() const { return ours_->cells[next_.cell % kCells]; }

  // Returns where a payload that fits the cell goes.
  static std::byte* Begin(Cell& cell, Bytes header, std::size_t payload_size) {
    cell.prefix = stream::MakePrefix(header.size(), payload_size);
    core::CopySmall(cell.bytes.data(), header);
    return cell.bytes.data() + header.size();
  }
  void Publish(Cell& cell, std::uint32_t stamp) {
    cell.stamp.store(LapOf(next_.cell) | stamp, std::memory_order_release);
    ++next_.cell;
  }

  Segment* ours_ = nullptr;
  const Segment* theirs_ = nullptr;
  Position next_;
  Position read_;  // As last seen.
  std::uint64_t data_since_trim_ = 0;
  bool holds_pages_ = false;
  bool wide_ = false;  // Whether it uses all of the data ring.
  PieceCopier copier_;
};

class RingReader {
 public:
  enum class Extent : std::uint8_t {
    kAll,
    // Straight after a delivery, stop at a frame that no receive waits for. The application is
    // likely to post that next, which saves holding the message meanwhile. Not before timers fire:
    // the answer that one waits for could lie behind.
    kAwaited,
  };

  RingReader() = default;
  RingReader(Segment& ours, const Segment& theirs) : ours_(&ours), theirs_(&theirs) {}

  // Whether the next cell has changed.
  bool ready() const {
    return static_cast<std::uint8_t>(cell().stamp.load(std::memory_order_relaxed)) !=
           LapOf(next_.cell - kCells);
  }

  // Reads a bounded number of cells, and calls `events`, which is read afresh each time. If that is
  // null they are dropped. Returns false if the ring holds nonsense.
  [[nodiscard]] bool Read(core::LaneEvents* const& events, Extent extent = Extent::kAll);
  // Whether the writer can see all the room that has been made.
  bool has_reported() const { return reported_ == next_.cell; }

  // As Lane::Redirect.
  std::size_t Redirect(core::Scatter replacement);

 private:
  enum class Outcome : std::uint8_t { kDelivered, kTaken, kLeft, kNonsense };

  const Cell& cell() const { return theirs_->cells[next_.cell % kCells]; }
  Outcome ReadCell(core::LaneEvents* const& events, bool may_leave);
  [[gnu::noinline]] bool ReadPiece(stream::Prefix prefix, Bytes bytes, std::uint32_t stamp,
                                   core::LaneEvents* const& events);
  [[gnu::noinline]] void Begin(Bytes header, std::size_t size, Bytes part,
                               core::LaneEvents* const& events);
  void Land(Bytes part, core::LaneEvents* const& events);

  Segment* ours_ = nullptr;
  const Segment* theirs_ = nullptr;
  Position next_;
  std::uint32_t reported_ = 0;  // Of cells.
  core::Scatter destination_;
  std::size_t payload_size_ = 0;
  std::size_t payload_missing_ = 0;
};

}  // namespace towline::shm
