#include "core/protocol/gpu_access.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "core/endpoint/access_frames.h"

namespace towline::core {
namespace {

// Half is being copied while the other is in the network.
constexpr std::size_t kMostStagedBytes = 2 * CopyQueue::kBytesAhead;
constexpr std::size_t kBytesAfterFailedReference = std::size_t{64} << 20;

// As IpcGuard names it.
std::uint64_t UserOf(const WorkToken& token) { return absl::Hash<const void*>()(&token); }

MutableBytes LocalOf(const Work& work) { return {work.local, work.size}; }

}  // namespace

GpuAccess::GpuAccess(CopyEngine& engine, Channel& channel, RemoteAccess& backend,
                     RemoteAccess& software, std::shared_ptr<IpcGuard> guard)
    : CopyQueue(engine),
      pool_(engine.runtime().pool),
      channel_(channel),
      backend_(backend),
      software_(software),
      guard_(std::move(guard)) {}

// What cannot go in place is staged, and then is like any other work.
bool GpuAccess::CanExecute(const Work& work) {
  Work staged = work;
  staged.gpu = nullptr;
  return backend_.CanExecute(staged);
}

std::size_t GpuAccess::Post(const Work& work, WorkToken& token) {
  if (work.gpu == nullptr) return backend_.Post(work, token);
  if (pieces_ >= kMaxOpenRequests || !repeats_.empty()) return 0;
  if (backend_.ReachesGpu(work)) {
    engine().LogOnce(CopyEngine::Way::kRdma, channel_.transport());
    return PostAtOnce(NewPiece(work, SIZE_MAX, token, backend_, Way::kInPlace), work);
  }
  if (const std::optional<std::size_t> taken = PostByReference(work, token)) return *taken;
  const Piece* piece = PostStaged(work, token, backend_);
  return piece == nullptr ? 0 : piece->work.size;
}

GpuAccess::Piece& GpuAccess::NewPiece(const Work& work, std::size_t most, WorkToken& token,
                                      RemoteAccess& backend, Way way) {
  auto& piece = pool_.New<Piece>(*this, work, token, backend, way);
  piece.work.size = std::min(work.size, most);
  posted_.PushBack(piece);
  ++pieces_;
  return piece;
}

// The piece is cut to what the backend takes.
std::size_t GpuAccess::PostAtOnce(Piece& piece, const Work& work) {
  const std::size_t taken = piece.work.size = piece.posted = backend_.Post(work, piece);
  if (taken == 0) Delete(piece);
  return taken;
}

// None if it cannot go that way.
std::optional<std::size_t> GpuAccess::PostByReference(const Work& work, WorkToken& token) {
  if (guard_ == nullptr || bytes_to_stage_ != 0) return std::nullopt;
  Piece& piece =
      NewPiece(work, IpcReference::kMaxReferencedBytes, token, backend_, Way::kByReference);
  if (work.kind == Work::Kind::kPut) {
    const Result<IpcReference> reference =
        work.gpu->Export(LocalOf(piece.work), guard_->KeyFor(UserOf(token)));
    if (!reference.ok()) {
      channel_.Log(LogLevel::kDebug, "op=put copies its data: %s", reference.status().ToString());
      Delete(piece);
      bytes_to_stage_ = work.size;
      return std::nullopt;
    }
    piece.reference = reference->Encode();
  }
  engine().LogOnce(CopyEngine::Way::kIpc, channel_.transport());
  Work request = piece.work;
  request.by_reference = true;
  request.local = piece.reference.data();
  return PostAtOnce(piece, request);
}

// Null if it must wait.
GpuAccess::Piece* GpuAccess::PostStaged(const Work& work, WorkToken& token, RemoteAccess& backend) {
  if (staged_bytes_ >= kMostStagedBytes) return nullptr;
  engine().LogOnce(CopyEngine::Way::kStaged, channel_.transport());
  Piece& piece = NewPiece(work, kStageBytes, token, backend, Way::kStaged);
  unposted_.PushBack(piece);
  piece.staged = Stage(*work.gpu, piece.work.size);
  staged_bytes_ += piece.work.size;
  bytes_to_stage_ -= std::min(bytes_to_stage_, piece.work.size);
  if (work.kind == Work::Kind::kPut) {
    Download(*work.gpu, Gather(Bytes(LocalOf(piece.work))), piece.staged, piece.copies);
  }
  return &piece;
}

void GpuAccess::PostRepeats() {
  while (Piece* failed = repeats_.front()) {
    Piece* const piece = PostStaged(failed->work, failed->token, *failed->backend);
    if (piece == nullptr) return;
    piece->is_repeat = true;
    failed->work.Skip(piece->work.size);
    if (failed->work.size == 0) Delete(*failed);
  }
}

// Hands staged pieces to their backends.
void GpuAccess::Forward() {
  while (Piece* piece = unposted_.front()) {
    if (!piece->copies.done()) return;
    Work rest = piece->work;
    rest.gpu = nullptr;
    rest.local = piece->staged.bytes.data();
    rest.Skip(piece->posted);
    if (!piece->copies.status().ok()) {
      Report(*piece, piece->copies.status().WithDelivery(Delivery::kNotDelivered));
    } else if (!piece->backend->CanExecute(rest)) {
      Report(*piece, {Code::kUnavailable, "its lane has failed"});
    } else {
      if (piece->backend != &backend_) backend_.Commit();
      const std::size_t taken = piece->backend->Post(rest, *piece);
      if (taken == 0) return;
      piece->posted += taken;
      if (taken == rest.size) posted_.PushBack(*piece);
    }
  }
}

void GpuAccess::Commit() {
  Forward();
  backend_.Commit();
  Submit();
}

void GpuAccess::OnDone(Piece& piece, const Status& status, std::size_t size) {
  piece.done += size;
  if (status.ok()) {
    if (piece.done == piece.work.size) Land(piece);
    return;
  }
  // A read window that has failed is sent again by its owner.
  const bool repeats = status.code() == Code::kUnavailable && piece.way != Way::kStaged &&
                       piece.work.region != RegionToken();
  if (repeats) return Repeat(piece);
  const bool alone = piece.posted == size && !piece.is_repeat;
  Report(piece, alone ? status : status.WithDelivery(Delivery::kUnknown));
}

void GpuAccess::Land(Piece& piece) {
  landing_.PushBack(piece);
  if (piece.work.kind != Work::Kind::kGet || piece.way == Way::kInPlace) return Notify();
  const GpuBuffers& buffers = *piece.work.gpu;
  const Scatter local(LocalOf(piece.work));
  if (piece.way == Way::kStaged) return Upload(buffers, piece.staged, local, piece.copies);
  const Status pulling =
      Pull(buffers, guard_, IpcReference::Decode(piece.reference), local, piece.copies);
  if (pulling.ok()) return;
  channel_.Log(LogLevel::kDebug, "op=get asks for a copy: %s", pulling.ToString());
  Repeat(piece);
}

// A put whose lane was lost must go as frames, which no late write of that lane can follow (G2).
void GpuAccess::Repeat(Piece& piece) {
  TakeBack(piece);
  if (piece.way == Way::kByReference) bytes_to_stage_ = kBytesAfterFailedReference;
  if (piece.work.kind == Work::Kind::kPut) piece.backend = &software_;
  piece.way = Way::kStaged;
  piece.copies.Clear();
  repeats_.PushBack(piece);
  Notify();
}

// Its token hears in OnCopied, where it may call anything.
void GpuAccess::Report(Piece& piece, const Status& status) {
  TakeBack(piece);
  piece.status = status;
  landing_.PushFront(piece);
  Notify();
}

void GpuAccess::TakeBack(Piece& piece) {
  if (std::exchange(piece.posted, piece.done) == piece.done) return;
  backend_.Commit();
  piece.backend->Reclaim(piece);
}

void GpuAccess::OnCopied() {
  while (Piece* piece = landing_.front()) {
    if (!piece->copies.done()) break;
    Status status = piece->status.ok() ? piece->copies.status() : piece->status;
    if (!status.ok() && status.delivery() == Delivery::kNotApplicable) {
      status = status.WithDelivery(Delivery::kUnknown);
    }
    if (status.code() == Code::kUnavailable && piece->way == Way::kByReference) {
      Repeat(*piece);
      continue;
    }
    WorkToken& token = piece->token;
    const std::size_t size = piece->work.size;
    Delete(*piece);
    token.OnWorkDone(status, size, 0);
  }
  if (channel_.open()) Pump();
}

void GpuAccess::Pump() {
  PostRepeats();
  Commit();
  queue_.Pump();
}

void GpuAccess::Reclaim(const WorkToken& token) {
  // The newest first, since copies that have not started then never do.
  for (Pieces* pieces : {&repeats_, &unposted_, &posted_, &landing_}) {
    Pieces its_own;
    for (Piece& piece : *pieces) {
      if (&piece.token == &token) its_own.PushFront(piece);
    }
    for (Piece& piece : its_own) {
      RevokeIfOpen(piece);
      TakeBack(piece);
      Delete(piece);
    }
  }
  backend_.Reclaim(token);
  Notify();
}

void GpuAccess::RevokeIfOpen(const Piece& piece) {
  if (piece.way == Way::kByReference && piece.work.kind == Work::Kind::kPut && piece.done == 0) {
    guard_->Revoke(UserOf(piece.token));
  }
}

void GpuAccess::Delete(Piece& piece) {
  --pieces_;
  staged_bytes_ -= piece.staged.bytes.size();
  pool_.Delete(piece);
}

void GpuAccess::Clear() {
  for (Pieces* pieces : {&repeats_, &unposted_, &posted_, &landing_}) {
    while (Piece* piece = pieces->back()) {
      RevokeIfOpen(*piece);
      Delete(*piece);
    }
  }
}

void GpuAccess::FailAll(const Status& cause) {
  Clear();
  queue_.FailAll(cause);
}

}  // namespace towline::core
