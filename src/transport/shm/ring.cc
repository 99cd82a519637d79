#include "transport/shm/ring.h"

namespace towline::shm {
namespace {

// So that one busy peer starves nobody.
constexpr int kCellsPerRead = 32;

}  // namespace

bool RingWriter::Write(Bytes header, core::Gather& payload) {
  if (!header.empty() && FitsCell(header, payload.size())) {
    if (!HasRoom(0)) return false;
    core::Flatten(payload, Begin(header, payload.size()));
    payload = {};
    Publish(0);
    return true;
  }
  bool wrote = false;
  for (; !payload.empty(); wrote = true) {
    const std::uint32_t start = next_.data % kDataBytes;
    const auto piece = static_cast<std::uint32_t>(
        std::min<std::size_t>({payload.size(), kMaxPiece, kDataBytes - start}));
    if (!HasRoom(piece)) break;
    const std::size_t frame_size = payload.size();
    core::Flatten(payload.Take(piece), &ours_->data[start]);
    // Last, since the reader's polling takes the cell's line away between our stores.
    if (header.empty()) {
      cell().prefix = 0;
    } else {
      Begin(std::exchange(header, {}), frame_size);
    }
    Publish(piece);
  }
  return wrote;
}

bool RingWriter::WriteInOnePiece(Bytes header, Bytes payload) {
  core::Gather rest(payload);
  return payload.size() <= std::min(kMaxPiece, kDataBytes - (next_.data % kDataBytes)) &&
         Write(header, rest);
}

bool RingReader::Read(core::LaneEvents* const& events) {
  int cells = 0;
  do {
    if (!ReadCell(events)) [[unlikely]] {
      return false;
    }
  } while (++cells != kCellsPerRead && ready());
  ours_->cells_read.store(next_.cell, std::memory_order_release);
  return true;
}

inline bool RingReader::ReadCell(core::LaneEvents* const& events) {
  const std::uint32_t stamp = cell().stamp.load(std::memory_order_acquire);
  // Copies, because the peer could change the original between a check and its use.
  const stream::Prefix prefix = cell().prefix;
  const auto bytes = cell().bytes;
  std::atomic_signal_fence(std::memory_order_seq_cst);

  const std::uint32_t piece = stamp >> 8;
  const std::uint32_t start = next_.data % kDataBytes;
  if (static_cast<std::uint8_t>(stamp) != LapOf(next_.cell) || piece > kDataBytes - start)
    return false;
  ++next_.cell;
  Bytes part = Bytes(theirs_->data).subspan(start, piece);
  if (payload_missing_ != 0) {
    if (prefix != 0 || piece == 0 || piece > payload_missing_) return false;
    Land(part, events);
  } else {
    if (!stream::IsValid(prefix)) return false;
    const Bytes header = Bytes(bytes).first(stream::HeaderSize(prefix));
    const std::size_t size = stream::PayloadSize(prefix);
    if (piece == 0 ? !RingWriter::FitsCell(header, size) : piece > size) return false;
    if (piece == 0) part = Bytes(bytes).subspan(header.size(), size);
    if (part.size() != size || events == nullptr || !events->OnWholeFrame(header, part)) {
      payload_size_ = payload_missing_ = size;
      if (events != nullptr) destination_ = events->OnFrame(header, size).First(size);
      Land(part, events);
    }
  }
  if (piece != 0) {
    ours_->data_read.store(next_.data += FootprintOf(piece), std::memory_order_release);
  }
  return true;
}

void RingReader::Land(Bytes part, core::LaneEvents* const& events) {
  payload_missing_ -= part.size();
  if (events == nullptr) return;
  core::Fill(destination_, part);
  if (payload_missing_ == 0) events->OnFrameEnd();
}

std::size_t RingReader::Redirect(core::Scatter replacement) {
  const std::size_t arrived = payload_size_ - payload_missing_;
  destination_ = replacement.First(payload_size_);
  destination_.Skip(arrived);
  return arrived;
}

}  // namespace towline::shm
