#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/lane/lane.h"
#include "transport/stream/framing.h"

namespace towline::stream {

// A batch of frames on their way into a byte stream. It does no I/O. Headers and small pieces are
// copied side by side, so that many frames leave in one write; large pieces are borrowed.
class FrameWriter {
 public:
  // This bounds what Reclaim copies.
  static constexpr std::size_t kMaxBatchBytes = std::size_t{2} << 20;
  // Below this, a copy costs less than the kernel's walk over another vector.
  static constexpr std::size_t kMaxCopiedPiece = 1024;
  // What a batch that is not full has room for. An empty one has room for a handshake's frame.
  static constexpr std::size_t kMaxInlinePayload = 4096;

  // A full batch takes nothing more until it has been written.
  bool full() const {
    return appended_ - batch_start_ >= kMaxBatchBytes ||
           staged_ + kMaxPreamble + kMaxInlinePayload > staging_.size();
  }
  // Reclaim searches the receipts, so a lane takes no more data until it has reported them.
  bool owes_many_receipts() const { return receipts_.size() >= kMaxReceipts; }
  bool has_unwritten() const { return written_ < appended_; }
  std::size_t unwritten_bytes() const { return appended_ - written_; }
  // Nothing to write and nothing to report.
  bool idle() const { return !has_unwritten() && next_receipt_ == receipts_.size(); }

  // Each adds a frame to a batch that is not full: one for the caller to fill in, or one whose
  // payload may be borrowed until it is written.
  core::FrameSpace Reserve(std::size_t header_size, std::size_t payload_size);
  void AppendByReference(Bytes header, core::Gather payload);
  // PopSent returns the token once the last frame is written.
  void TrackLastFrame(core::SendToken& token) { receipts_.push_back({&token, appended_}); }

  std::span<const iovec> unwritten() const { return std::span(vectors_).subspan(next_vector_); }
  void MarkWritten(std::size_t bytes);
  // Writes to memory. There must be enough to fill `to`.
  void WriteTo(MutableBytes to);

  // The token of the oldest frame that has been written and not yet reported, or null.
  core::SendToken* PopSent();

  // As Lane::Reclaim.
  bool Reclaim(const core::SendToken& token);
  void ReclaimAll();

  // Forgets everything, for another lane's use.
  void Clear();

 private:
  static constexpr std::size_t kMaxReceipts = 1024;

  struct Receipt {
    core::SendToken* token;  // Null once reclaimed.
    std::uint64_t end;       // Offset in the stream.
  };

  std::byte* Stage(std::size_t size);
  void Push(const std::byte* data, std::size_t size);
  void CopyBorrowed();
  void Restart();

  std::uint64_t batch_start_ = 0;
  std::uint64_t appended_ = 0;
  std::uint64_t written_ = 0;
  std::vector<iovec> vectors_;
  std::size_t next_vector_ = 0;
  std::vector<Receipt> receipts_;
  std::size_t next_receipt_ = 0;
  bool borrows_ = false;
  std::vector<std::byte> spill_;  // Stands in for borrowed bytes whose owner wanted them back.
  std::size_t staged_ = 0;
  std::array<std::byte, std::size_t{64} << 10> staging_;
};

// Writers are large, so a lane borrows one only while it has something to write or report.
class WriterPool {
 public:
  std::unique_ptr<FrameWriter> Borrow();
  void Return(std::unique_ptr<FrameWriter> writer);

 private:
  static constexpr std::size_t kMaxSpare = 256;

  std::vector<std::unique_ptr<FrameWriter>> spare_;
};

}  // namespace towline::stream
