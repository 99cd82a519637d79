#include "core/protocol/inbound_transfer.h"

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "core/protocol/access.h"
#include "core/protocol/receiver.h"

namespace towline::core {

// The read of one of the sender's windows.
class InboundTransfer::RendezvousRead final : public Access, public ListLink<RendezvousRead> {
 public:
  RendezvousRead(InboundTransfer& transfer, const ReadWindow& window, bool yields,
                 PooledArray<Piece> pieces)
      : Access({.kind = Work::Kind::kGet, .yields = yields, .device = window.key}, pieces.span()),
        window(window),
        transfer_(transfer),
        pieces_(std::move(pieces)) {}

  static PooledArray<Piece> PiecesOf(BlockPool& pool, Scatter destination) {
    std::size_t count = 0;
    for (Scatter rest = destination; !rest.empty(); rest.Next()) ++count;
    PooledArray<Piece> pieces(pool, count);
    std::uint64_t offset = 0;
    for (Piece& piece : pieces.span()) {
      piece = {offset, destination.Next()};
      offset += piece.buffer.size();
    }
    return pieces;
  }

  const ReadWindow window;

 private:
  void OnFinished(const Status& status, std::uint64_t) override {
    transfer_.OnReadDone(*this, status);
  }

  InboundTransfer& transfer_;
  const PooledArray<Piece> pieces_;
};

InboundTransfer::~InboundTransfer() {
  Stop();
  DropSpill();
}

void InboundTransfer::Attach(ReceiveOperation& receive) {
  receive_ = &receive;
  receive.transfer = this;
  if (stage_ == Stage::kIdle) ClearToSend();
}

void InboundTransfer::ClearToSend() {
  stage_ = Stage::kFlowing;
  unfilled_ = receive_->buffers.all();
  wanted_ = std::min<std::uint64_t>(message_.header.length, unfilled_.size());
  announced_ = 0;
  if (channel_.open()) {
    const std::size_t usual_piece = unfilled_.size() / receive_->buffers.count();
    only_chunks_ = only_chunks_ || usual_piece < channel_.session().lane().device().least_read;
  }
  channel_.SendControl({.type = FrameType::kClearToSend,
                        .detail = only_chunks_ ? 1U : 0U,
                        .id = message_.header.id,
                        .value = wanted_});
}

void InboundTransfer::Pause() {
  Stop();
  DropSpill();
  stage_ = Stage::kPausing;
  channel_.SendControl({.type = FrameType::kPause, .id = message_.header.id});
}

void InboundTransfer::DropSpill() {
  if (std::exchange(spill_, nullptr) != nullptr) channel_.window().Repay(message_.header.length);
}

void InboundTransfer::Detach() {
  if (stage_ == Stage::kFlowing && spill_ == nullptr && !Spill()) Pause();
  interrupted_before_ = true;
  receive_ = nullptr;
}

// Returns false, having done nothing, if the data cannot be kept.
bool InboundTransfer::Spill() {
  const std::uint64_t length = message_.header.length;
  // Starting afresh for every receive might never end. The application has twice shown that it has
  // a buffer of this size, so from then on the budget does not count.
  const bool allowed = interrupted_before_ || message_.receiver.context().budget.HasRoomFor(length);
  if (wanted_ != length || !allowed) return false;
  spill_.reset(new (std::nothrow) std::byte[length]);
  if (spill_ == nullptr) return false;
  channel_.window().Overdraw(length);

  const MutableBytes spill(spill_.get(), length);
  std::uint64_t written = announced_;
  if (filling_chunk_) {
    const Scatter chunk(spill.subspan(chunk_offset_, announced_ - chunk_offset_));
    written = chunk_offset_ + channel_.session().Redirect(chunk);
  }
  std::vector<ReadWindow> unread;
  for (RendezvousRead& read : reads_) {
    unread.push_back(read.window);
    EndRead(read);
  }
  Flatten(receive_->buffers.all().First(written), spill.data());
  for (const ReadWindow& window : unread) {
    StartRead(window, Scatter(spill.subspan(window.offset, window.size)));
  }
  unfilled_ = Scatter(spill.subspan(announced_));
  return true;
}

void InboundTransfer::Stop() {
  if (std::exchange(filling_chunk_, false) && channel_.open()) channel_.session().Redirect({});
  for (RendezvousRead& read : reads_) EndRead(read);
}

void InboundTransfer::OnPaused() {
  if (stage_ != Stage::kPausing) return channel_.Violation("a pause that was not asked for");
  stage_ = Stage::kIdle;
  if (receive_ != nullptr) ClearToSend();
}

// Returns whether these bytes are to be taken. If not, this object may be gone.
bool InboundTransfer::Expect(std::uint64_t offset, std::size_t size) {
  if (stage_ == Stage::kPausing) return false;
  if (stage_ != Stage::kFlowing || offset != announced_ || size > wanted_ - offset) {
    channel_.Violation("a chunk out of place");
    return false;
  }
  announced_ += size;
  return true;
}

Scatter InboundTransfer::OnChunk(std::uint64_t offset, std::size_t size) {
  if (!Expect(offset, size)) return {};
  filling_chunk_ = true;
  chunk_offset_ = offset;
  return unfilled_.Take(size);
}

void InboundTransfer::OnChunkEnd() {
  if (std::exchange(filling_chunk_, false)) CompleteIfAllThere();
}

void InboundTransfer::OnReadWindow(const ReadWindow& window) {
  if (Expect(window.offset, window.size)) StartRead(window, unfilled_.Take(window.size));
}

void InboundTransfer::StartRead(const ReadWindow& window, Scatter destination) {
  BlockPool& pool = message_.receiver.context().pool;
  auto& read = pool.New<RendezvousRead>(*this, window, channel_.TakeSentEagerly(),
                                        RendezvousRead::PiecesOf(pool, destination));
  reads_.PushBack(read);
  message_.receiver.StartRead(read, window.key.port);
}

void InboundTransfer::OnReadDone(RendezvousRead& read, const Status& status) {
  // Unless it is our lane that cannot read, the sender judges whether a failure is a fault.
  if (status.code() != Code::kUnavailable) {
    channel_.SendControl({.type = FrameType::kReadDone,
                          .detail = status.ok() ? 0U : 1U,
                          .id = read.window.id,
                          .value = read.window.offset});
  }
  if (!status.ok()) {
    // After a lane's loss, other rails may read it. But it may have been this read that failed it.
    only_chunks_ = status.code() != Code::kUnavailable || std::exchange(lost_a_read_, true);
    return Pause();
  }
  EndRead(read);
  CompleteIfAllThere();
}

void InboundTransfer::EndRead(RendezvousRead& read) {
  message_.receiver.EndRead(read);
  message_.receiver.context().pool.Delete(read);
}

void InboundTransfer::CompleteIfAllThere() {
  if (announced_ != wanted_ || filling_chunk_ || !reads_.empty()) return;
  stage_ = Stage::kComplete;
  if (receive_ != nullptr) message_.receiver.OnTransferred(*this);
}

}  // namespace towline::core
