#include "core/protocol/inbound_transfer.h"

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "core/protocol/access.h"
#include "core/protocol/receiver.h"

namespace towline::core {
namespace {

// Each piece of a buffer is a read of its own, and serving one costs as much as copying this much.
constexpr std::size_t kLeastServedRead = std::size_t{16} << 10;

}  // namespace

// The read of one of the sender's windows.
class InboundTransfer::RendezvousRead final : public Access, public ListLink<RendezvousRead> {
 public:
  RendezvousRead(InboundTransfer& transfer, const ReadWindow& window, bool yields,
                 PooledArray<Piece> pieces, const GpuBuffers* gpu)
      : Access({.kind = Work::Kind::kGet, .yields = yields, .device = window.key}, pieces.span(),
               gpu),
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
  Advance();
}

GpuReceive* InboundTransfer::gpu() const {
  return receive_ == nullptr || spill_ != nullptr ? nullptr : receive_->gpu.get();
}

void InboundTransfer::Advance() {
  if (stage_ == Stage::kFlowing && announced_ == wanted_ && !filling_chunk_ && reads_.empty() &&
      has_data_) {
    if (gpu() != nullptr) gpu()->Submit();
    if (gpu() == nullptr || gpu()->landed()) stage_ = Stage::kComplete;
  }
  if (receive_ == nullptr) return;
  GpuReceive* const on_gpu = receive_->gpu.get();
  if (on_gpu != nullptr && on_gpu->awaits_stream()) return;
  if (stage_ == Stage::kIdle) return ClearToSend();
  if (stage_ != Stage::kComplete) return;
  if (on_gpu != nullptr) on_gpu->CopyWhole(held());
  if (on_gpu == nullptr || on_gpu->landed()) message_.receiver.OnTransferred(*this);
}

void InboundTransfer::ClearToSend() {
  stage_ = Stage::kFlowing;
  unfilled_ = receive_->buffers.all();
  wanted_ = std::min<std::uint64_t>(message_.header.length, unfilled_.size());
  announced_ = 0;
  has_data_ = false;
  // What has landed on a GPU is not moved out again, so it goes to the spill from the start.
  if (gpu() != nullptr && interruptions_ == 2 && AllocateSpill()) {
    unfilled_ = Scatter(MutableBytes(spill_.get(), wanted_));
  }
  std::uint32_t flags = 0;
  if (channel_.open()) {
    if (gpu() != nullptr && gpu()->buffers().has_gpu_memory() && !refuses_references_ &&
        channel_.session().lane().ipc_guard() != nullptr) {
      flags = ClearFlags::kTakesReferences;
    }
    const std::size_t usual_piece = unfilled_.size() / receive_->buffers.count();
    only_chunks_ = only_chunks_ || usual_piece < channel_.session().lane().device().least_read;
    if (usual_piece < kLeastServedRead) flags |= ClearFlags::kNoServedWindows;
  }
  channel_.SendControl({.type = FrameType::kClearToSend,
                        .detail = flags | (only_chunks_ ? ClearFlags::kNoWindows : 0),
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
  if (stage_ == Stage::kFlowing && spill_ == nullptr && (gpu() != nullptr || !Spill())) Pause();
  if (receive_->gpu != nullptr) receive_->gpu->Stop();
  if (interruptions_ < 2) ++interruptions_;
  receive_ = nullptr;
}

bool InboundTransfer::AllocateSpill() {
  const std::uint64_t length = message_.header.length;
  // Starting afresh for every receive might never end. The application has twice shown that it has
  // a buffer of this size, so from then on the budget does not count.
  const bool allowed = interruptions_ != 0 || message_.receiver.context().budget.HasRoomFor(length);
  if (wanted_ != length || !allowed) return false;
  spill_.reset(new (std::nothrow) std::byte[length]);
  if (spill_ == nullptr) return false;
  channel_.window().Overdraw(length);
  return true;
}

// Returns false, having done nothing, if the data cannot be kept.
bool InboundTransfer::Spill() {
  if (!AllocateSpill()) return false;

  const MutableBytes spill(spill_.get(), wanted_);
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
  if (receive_ != nullptr && receive_->gpu != nullptr) receive_->gpu->Stop();
}

void InboundTransfer::OnPaused() {
  if (stage_ != Stage::kPausing) return channel_.Violation("a pause that was not asked for");
  stage_ = Stage::kIdle;
  Advance();
}

// Returns whether these bytes are to be taken. If not, this object may be gone.
bool InboundTransfer::Expect(std::uint64_t offset, std::size_t size) {
  if (stage_ == Stage::kPausing) return false;
  if (stage_ != Stage::kFlowing || offset != announced_ || size > wanted_ - offset) {
    channel_.Violation("a chunk out of place");
    return false;
  }
  announced_ += size;
  has_data_ = true;
  return true;
}

Scatter InboundTransfer::OnChunk(std::uint64_t offset, std::size_t size) {
  if (!Expect(offset, size)) return {};
  filling_chunk_ = true;
  chunk_offset_ = offset;
  return gpu() == nullptr ? unfilled_.Take(size) : gpu()->BeginChunk(unfilled_.Take(size));
}

void InboundTransfer::OnChunkEnd() {
  if (!std::exchange(filling_chunk_, false)) return;
  if (gpu() != nullptr) gpu()->EndChunk();
  Advance();
}

void InboundTransfer::OnReference(std::uint64_t offset, std::size_t size,
                                  const IpcReference& reference) {
  if (!Expect(offset, size)) return;
  const std::shared_ptr<IpcGuard> guard = channel_.session().lane().ipc_guard();
  if (gpu() == nullptr || guard == nullptr || refuses_references_ || size == 0) {
    return channel_.Violation("a reference that was not asked for");
  }
  const Status fetching = gpu()->Fetch(guard, reference, unfilled_.Take(size));
  fetching.ok() ? Advance() : RefuseReferences(fetching);
}

void InboundTransfer::RefuseReferences(const Status& why) {
  channel_.Log(LogLevel::kDebug, "op=receive asks for a copy: %s", why.ToString());
  refuses_references_ = true;
  Pause();
}

void InboundTransfer::OnReadWindow(const ReadWindow& window) {
  if (Expect(window.offset, window.size)) StartRead(window, unfilled_.Take(window.size));
}

void InboundTransfer::StartRead(const ReadWindow& window, Scatter destination) {
  BlockPool& pool = message_.receiver.context().pool;
  auto& read = pool.New<RendezvousRead>(*this, window, channel_.TakeSentEagerly(),
                                        RendezvousRead::PiecesOf(pool, destination),
                                        gpu() == nullptr ? nullptr : &gpu()->buffers());
  reads_.PushBack(read);
  message_.receiver.StartRead(read, window.key.port);
}

void InboundTransfer::OnReadDone(RendezvousRead& read, const Status& status) {
  // Unless it is our lane or our GPU that cannot read, the sender judges whether it is a fault.
  if (status.code() != Code::kUnavailable && (status.code() != Code::kDevice || gpu() == nullptr)) {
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
  Advance();
}

void InboundTransfer::EndRead(RendezvousRead& read) {
  message_.receiver.EndRead(read);
  message_.receiver.context().pool.Delete(read);
}

}  // namespace towline::core
