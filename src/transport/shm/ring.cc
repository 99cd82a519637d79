#include "transport/shm/ring.h"

namespace towline::shm {
namespace {

// So that one busy peer starves nobody.
constexpr int kCellsPerRead = 32;
// Between two trims. That pays for touching the wide ring's pages, and bounds their sum over all
// lanes by an eighth of what has just been sent.
constexpr std::uint64_t kBytesThatWiden = 8 * std::uint64_t{kDataBytes};

}  // namespace

bool RingWriter::Write(Bytes header, core::Gather& payload) {
  if (!header.empty() && FitsCell(header, payload.size())) {
    if (!HasRoom(0)) return false;
    core::Flatten(payload, Begin(cell(), header, payload.size()));
    payload = {};
    Publish(cell(), 0);
    return true;
  }
  bool wrote = false;
  for (; !payload.empty(); wrote = true) {
    const std::uint32_t start = next_.data % kDataBytes;
    const auto piece = static_cast<std::uint32_t>(std::min(payload.size(), std::size_t{kMaxPiece}));
    if (!HasRoom(piece)) break;
    const std::size_t frame_size = payload.size();
    if (wide_ && core::Gather(payload).Next(piece).size() == kMaxPiece) {
      copier_.Copy(&ours_->data[start], payload.Next(piece).data());
    } else {
      core::Flatten(payload.Take(piece), &ours_->data[start]);
    }
    // Last, since the reader's polling takes the cell's line away between our stores.
    if (header.empty()) {
      cell().prefix = 0;
    } else {
      Begin(cell(), std::exchange(header, {}), frame_size);
    }
    // It wraps early enough for the next piece to fit, whatever its size.
    const bool wraps = start + piece > (wide_ ? kDataBytes : kNarrowDataBytes) - kMaxPiece;
    const std::uint32_t stamp = (piece << 8) | (wraps ? kDataWraps : 0);
    Publish(cell(), stamp);
    next_.data = PlaceAfter(next_.data, stamp);
    holds_pages_ = true;
    data_since_trim_ += piece;
    wide_ = wide_ || data_since_trim_ >= kBytesThatWiden;
  }
  return wrote;
}

MutableBytes RingWriter::Trim() {
  const std::uint64_t written = std::exchange(data_since_trim_, 0);
  if (written >= kBytesThatWiden || !HasRoom(kDataBytes)) return {};
  const bool was_wide = std::exchange(wide_, false);
  holds_pages_ = written != 0;
  if (!holds_pages_) return ours_->data;
  return was_wide ? MutableBytes(ours_->data).subspan(kNarrowDataBytes) : MutableBytes();
}

bool RingWriter::LooksForRoom(std::uint32_t piece) {
  read_ = {theirs_->cells_read.load(std::memory_order_acquire),
           theirs_->data_read.load(std::memory_order_acquire)};
  return KnowsOfRoom(piece);
}

bool RingWriter::WriteInOnePiece(Bytes header, Bytes payload) {
  core::Gather rest(payload);
  return payload.size() <= kMaxPiece && Write(header, rest);
}

bool RingReader::Read(core::LaneEvents* const& events, Extent extent) {
  Outcome last = Outcome::kTaken;
  int cells = 0;
  do {
    last =
        ReadCell(events, /*may_leave=*/last == Outcome::kDelivered && extent == Extent::kAwaited);
    if (last == Outcome::kNonsense) [[unlikely]] {
      return false;
    }
    if (last == Outcome::kLeft) {
      // A writer that waits for room polls this count, so each store of it is a cache miss.
      if (next_.cell - reported_ < kCellsPerRead) return true;
      break;
    }
    ++next_.cell;
  } while (++cells != kCellsPerRead && ready());
  ours_->cells_read.store(reported_ = next_.cell, std::memory_order_release);
  return true;
}

inline RingReader::Outcome RingReader::ReadCell(core::LaneEvents* const& events, bool may_leave) {
  const Cell& shared = cell();
  const std::uint32_t stamp = shared.stamp.load(std::memory_order_acquire);
  // Copies, because the peer could change the original between a check and its use.
  const stream::Prefix prefix = shared.prefix;
  const auto bytes = shared.bytes;
  std::atomic_signal_fence(std::memory_order_seq_cst);

  if (const std::uint8_t lap = LapOf(next_.cell); stamp != lap) {
    return static_cast<std::uint8_t>(stamp) == lap && ReadPiece(prefix, bytes, stamp, events)
               ? Outcome::kTaken
               : Outcome::kNonsense;
  }
  const std::size_t header_size = stream::HeaderSize(prefix);
  const std::size_t size = stream::PayloadSize(prefix);
  if (payload_missing_ != 0 || header_size == 0 || header_size + size > bytes.size()) {
    return Outcome::kNonsense;
  }
  const Bytes header(bytes.data(), header_size);
  const Bytes payload(bytes.data() + header_size, size);
  if (events != nullptr && events->OnWholeFrame(header, payload)) return Outcome::kDelivered;
  if (may_leave) return Outcome::kLeft;
  Begin(header, size, payload, events);
  return Outcome::kTaken;
}

bool RingReader::ReadPiece(stream::Prefix prefix, Bytes bytes, std::uint32_t stamp,
                           core::LaneEvents* const& events) {
  const std::uint32_t piece = PieceOf(stamp);
  const std::uint32_t start = next_.data % kDataBytes;
  if (piece > kDataBytes - start) return false;
  const Bytes part = Bytes(theirs_->data).subspan(start, piece);
  if (payload_missing_ != 0) {
    if (prefix != 0 || piece > payload_missing_) return false;
    Land(part, events);
  } else {
    const std::size_t size = stream::PayloadSize(prefix);
    if (!stream::IsValid(prefix) || piece > size) return false;
    const Bytes header = bytes.first(stream::HeaderSize(prefix));
    if (piece != size || events == nullptr || !events->OnWholeFrame(header, part)) {
      Begin(header, size, part, events);
    }
  }
  ours_->data_read.store(next_.data = PlaceAfter(next_.data, stamp), std::memory_order_release);
  return true;
}

void RingReader::Begin(Bytes header, std::size_t size, Bytes part,
                       core::LaneEvents* const& events) {
  payload_size_ = payload_missing_ = size;
  if (events != nullptr) destination_ = events->OnFrame(header, size).First(size);
  Land(part, events);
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
