#include "transport/shm/ring.h"

#include <algorithm>
#include <bit>

namespace towline::shm {
namespace {

// Between two trims. That pays for touching the wide ring's pages, and bounds their sum over all
// lanes by an eighth of what has just been sent.
constexpr std::uint64_t kBytesThatWiden = 8 * std::uint64_t{kDataBytes};
// Any nearer, and the reader's own prefetcher would take the lines back before they are written.
constexpr std::uint32_t kStreamPrefetchDistance = 1024;

}  // namespace

core::FrameSpace RingWriter::Reserve(std::size_t header_size, std::size_t payload_size) {
  const bool fits_cell = header_size + payload_size <= sizeof(Cell::bytes);
  if (!HasRoom(fits_cell ? 0 : static_cast<std::uint32_t>(payload_size))) return {};
  if (fits_cell) return ReserveCell(header_size, payload_size);
  staged_ = payload_size <= kMaxInlinePayload && NeedsCopier(payload_size);
  const core::FrameSpace space =
      staged_ ? core::FrameSpace{.header = &Staging()[kMaxPiece], .payload = staging_.data()}
              : core::FrameSpace{.header = cell().bytes.data(), .payload = piece()};
  piece_prefix_ = stream::MakePrefix(header_size, payload_size);
  return space;
}

Bytes RingWriter::InOneRun(core::Gather piece) {
  if (const Bytes run = core::Gather(piece).Next(); run.size() == piece.size()) return run;
  core::Flatten(piece, Staging().data());
  return Bytes(staging_).first(piece.size());
}

// Room for a piece and then a header, since the copier needs its source in one run.
MutableBytes RingWriter::Staging() {
  staging_.resize(kMaxPiece + sizeof(Cell::bytes));
  return staging_;
}

void RingWriter::Commit() {
  if (piece_prefix_ == 0) return CommitCell();
  const stream::Prefix prefix = std::exchange(piece_prefix_, 0);
  const auto size = static_cast<std::uint32_t>(stream::PayloadSize(prefix));
  if (staged_) {
    copier_.Copy(piece(), Bytes(staging_).first(size));
    // Last, as in Write.
    std::ranges::copy(Bytes(staging_).last<sizeof(Cell::bytes)>(), cell().bytes.begin());
  }
  PublishPiece(prefix, size);
}

void RingWriter::PublishPiece(stream::Prefix prefix, std::uint32_t size) {
  cell().prefix = prefix;
  // It wraps early enough for the next piece to fit, whatever its size.
  const std::uint32_t end = (next_.data % kDataBytes) + size;
  const bool wraps = end > (wide_ ? kDataBytes : kNarrowDataBytes) - kMaxPiece;
  const std::uint32_t stamp = (size << 8) | (wraps ? kDataWraps : 0);
  const bool answers = at_arrival_.cell == next_.cell;
  Publish(stamp);
  next_.data = PlaceAfter(next_.data, stamp);
  if (!answers) PrefetchData(kStreamPrefetchDistance, size);
  holds_pages_ = true;
  bytes_written_ += size;
  wide_ = wide_ || bytes_written_ - written_at_trim_ >= kBytesThatWiden;
}

bool RingWriter::Write(Bytes header, core::Gather& payload, bool waiting) {
  if (!header.empty() && payload.size() <= kMaxInlinePayload) {
    const core::FrameSpace space = Reserve(header.size(), payload.size());
    if (!space) return false;
    core::Flatten(std::exchange(payload, {}), space.payload);
    core::Copy(space.header, header);
    Commit();
    return true;
  }
  const std::size_t quarter = std::bit_floor(payload.size() / 4);
  const std::size_t most =
      waiting ? std::clamp<std::size_t>(quarter, kLeastPiece, kMaxPiece) : kMaxPiece;
  bool wrote = false;
  for (; !payload.empty(); wrote = true) {
    const auto size = static_cast<std::uint32_t>(std::min(payload.size(), most));
    if (!HasRoom(size)) break;
    const auto prefix = header.empty() ? 0 : stream::MakePrefix(header.size(), payload.size());
    meter_.Run(size, [&] {
      if (NeedsCopier(size)) {
        copier_.Copy(piece(), InOneRun(payload.Take(size)));
      } else if (size == kMaxPiece && payload.HasRun(size)) {
        core::CopyPiece(piece(), payload.Next(size), core::FetchAhead::kInSource);
      } else {
        core::Flatten(payload.Take(size), piece());
      }
    });
    // Last, since the reader's polling takes the cell's line away between our stores.
    core::Copy(cell().bytes.data(), std::exchange(header, {}));
    PublishPiece(prefix, size);
  }
  return wrote;
}

void RingWriter::Prefetch() {
  const auto are_free = [&] { return next_.cell - read_.cell <= kCells - (2 * kCellsPerPrefetch); };
  if (!are_free() && !(LooksForRoom(0) && are_free())) return;
  for (std::uint32_t ahead = kCellsPerPrefetch; ahead < 2 * kCellsPerPrefetch; ++ahead) {
    core::PrefetchForWrite(ours_->cells[(next_.cell + ahead) % kCells].bytes[0]);
  }
}

void RingWriter::PrefetchData(std::uint32_t ahead, std::uint32_t size) {
  if (size >= PieceCopier::kLeastBytes) return;  // That may not want the lines in our cache.
  for (std::uint32_t at = ahead; at < ahead + size; at += kCacheLine) {
    core::PrefetchForWrite(ours_->data[(next_.data + at) % kDataBytes]);
  }
}

MutableBytes RingWriter::Trim() {
  const std::uint64_t written = bytes_written_ - std::exchange(written_at_trim_, bytes_written_);
  if (written >= kBytesThatWiden || !HasRoom(kDataBytes)) return {};
  const bool was_wide = std::exchange(wide_, false);
  staging_ = std::vector<std::byte>();
  holds_pages_ = written != 0;
  if (!holds_pages_) return ours_->data;
  return was_wide ? MutableBytes(ours_->data).subspan(kNarrowDataBytes) : MutableBytes();
}

bool RingWriter::LooksForRoom(std::uint32_t piece) {
  read_ = {theirs_->cells_read.load(std::memory_order_acquire),
           theirs_->data_read.load(std::memory_order_acquire)};
  return KnowsOfRoom(piece);
}

// Of the next cell, which has a new stamp. Returns false if that is nonsense.
bool RingReader::FindPiece(std::uint32_t stamp, Bytes& piece) {
  const std::uint32_t start = next_.data % kDataBytes;
  if (static_cast<std::uint8_t>(stamp) != LapOf(next_.cell) || PieceOf(stamp) == 0 ||
      PieceOf(stamp) > kDataBytes - start) {
    return false;
  }
  piece = Bytes(theirs_->data).subspan(start, PieceOf(stamp));
  return true;
}

core::Frame RingReader::ShowPiece(std::uint32_t stamp) {
  const stream::Prefix prefix = CopyOut(cell());
  const std::size_t size = stream::PayloadSize(prefix);
  Bytes piece;
  if (!FindPiece(stamp, piece) || !stream::IsValid(prefix) || piece.size() > size) {
    return RejectCell();
  }
  piece_stamp_ = stamp;
  payload_size_ = static_cast<std::uint32_t>(size);
  return {
      .header = {copy_.data(), stream::HeaderSize(prefix)}, .data = piece, .payload_size = size};
}

// Tells the writer of the cell that has just been consumed.
void RingReader::FreeRoom() {
  made_room_ = true;
  if (at_report()) {
    ours_->cells_read.store(next_.cell, std::memory_order_release);
  }
  const std::uint32_t stamp = std::exchange(piece_stamp_, 0);
  if (stamp == 0) return;
  ours_->data_read.store(next_.data = PlaceAfter(next_.data, stamp), std::memory_order_release);
  if (const std::uint32_t size = std::exchange(payload_size_, 0); size > PieceOf(stamp)) {
    payload_.Begin(size, size - PieceOf(stamp));
    read_limit_ = next_.cell;  // The next cells are not frames, so Peek must not show them.
  }
}

void RingReader::Append(Bytes piece) {
  const core::Scatter& destination = payload_.destination();
  if (piece.size() != kMaxPiece || !destination.HasRun(kMaxPiece)) return payload_.Append(piece);
  core::CopyPiece(destination.data(), piece, core::FetchAhead::kInDestination);
  payload_.MarkArrived(kMaxPiece);
}

// Reads the cells that continue a payload, and the frames after it for as long as they have such.
void RingReader::ReadLargeFrames(core::LaneEvents* const& events) {
  for (std::uint32_t cells = 0; cells < kPiecesPerRead; ++cells) {
    const std::uint32_t stamp = cell().stamp.load(std::memory_order_acquire);
    if (events == nullptr || payload_.missing() == 0 || !IsNew(stamp)) return;
    Bytes piece;
    if (!FindPiece(stamp, piece) || cell().prefix != 0 || piece.size() > payload_.missing()) {
      RejectCell();
      return;
    }
    if (meter_.Run(piece.size(), [&] { Append(piece); })) {
      ours_->ring_cost.store(meter_.cost(), std::memory_order_relaxed);
    }
    piece_stamp_ = stamp;
    Consume();
    read_limit_ = next_.cell;
    if (payload_.missing() != 0) continue;
    events->OnPayloadEnd();
    read_limit_ = next_.cell + kCellsPerPoll;
    if (events != nullptr) events->OnReadable();
  }
}

}  // namespace towline::shm
