#include "core/protocol/device_rails.h"

#include <utility>

namespace towline::core {
namespace {

// The small pieces of a batch go in runs, so that they share doorbells.
constexpr std::size_t kBytesPerRun = std::size_t{32} << 10;
// Smaller work is limited by our CPU, which rails do not help.
constexpr std::size_t kLeastBulkWork = 1024;

// A read window is on one port, and so is a NIC's atomic.
bool WorksOnAnyPort(const Work& work) {
  return work.kind != Work::Kind::kAtomic && work.region != RegionToken();
}

PortKeys::Known OwnKeyOf(const Work& work) {
  PortKeys::Known own;
  if (work.device.port >= kMaxPorts) return own;
  own.keys[work.device.port] = work.device.key;
  own.ports = 1U << work.device.port;
  return own;
}

bool Serves(const Path& path, const PortKeys::Known& keys, const Work& work) {
  if (!keys.Has(path.peer_port)) return false;
  RemoteAccess* device = path.lane->device().access;
  return device != nullptr && device->CanExecute(work) &&
         (work.gpu == nullptr ||
          path.lane->device().registrar->HasRegionAround({work.local, work.size}));
}

}  // namespace

DeviceRails::~DeviceRails() {
  posted_.Prepend(orphans_);
  for (Piece& piece : posted_) runtime_.pool.Delete(piece);
}

// With no path at all, the next one may be right.
bool DeviceRails::CanExecute(const Work& work) {
  return work.kind == Work::Kind::kFence || WorksOnAnyPort(work) || session_.primary() == nullptr ||
         FindPathTo(OwnKeyOf(work), work) != nullptr ||
         (work.kind == Work::Kind::kAtomic && SeekFirstPort());
}

bool DeviceRails::ReachesGpu(const Work& work) {
  if (FindPathTo(OwnKeyOf(work), work) != nullptr) return true;
  return WorksOnAnyPort(work) && FindPathTo(KeysFor(work, false, false), work) != nullptr;
}

bool DeviceRails::SeekFirstPort() {
  return session_.resumable() && channel_.paths()->SeekFirstPort();
}

Path* DeviceRails::FindPathTo(const PortKeys::Known& keys, const Work& work) const {
  Path* const primary = session_.primary();
  if (primary == nullptr || Serves(*primary, keys, work)) return primary;
  for (Path& path : session_.paths()) {
    if (Serves(path, keys, work)) return &path;
  }
  return nullptr;
}

std::size_t DeviceRails::Post(const Work& work, WorkToken& token) {
  if (work.kind == Work::Kind::kFence) return Fence(work, token) ? work.size : 0;
  if (session_.primary() == nullptr) return 0;
  const bool striped = session_.has_rails() && work.kind != Work::Kind::kAtomic &&
                       session_.primary()->meter.in_flight() + work.size >= kLeastStripedBytes;
  PortKeys::Known keys = OwnKeyOf(work);
  Path* path = FindPathTo(keys, work);
  if (WorksOnAnyPort(work) && (striped || path == nullptr)) {
    if (path == nullptr) SeekFirstPort();
    keys = KeysFor(work, striped, /*urgent=*/path == nullptr);
    path = FindPathTo(keys, work);
  }
  if (path == nullptr) return WorksOnAnyPort(work) ? PostOn(nullptr, work, keys, token) : 0;

  Work piece = work;
  if (const Stripe stripe = striped ? ChooseRail(keys, work) : Stripe(); stripe.path != nullptr) {
    piece.size = stripe.bytes;
    const std::size_t taken = PostOn(stripe.path, piece, keys, token);
    // One that is busy with nothing in flight is making its queue pair, which may take long.
    if (taken != 0 || stripe.path == path || stripe.path->meter.in_flight() != 0) return taken;
  }
  return PostOn(path, piece, keys, token);
}

PortKeys::Known DeviceRails::KeysFor(const Work& work, bool striped, bool urgent) {
  std::uint32_t wanted = 0;
  for (const Path& path : session_.paths()) {
    const bool in_use = &path == session_.primary() || (striped && path.is_rail);
    if (in_use && path.confirmed && path.has_device()) wanted |= 1U << path.peer_port;
  }
  if (const std::uint32_t due = keys_.NoteUse(work, wanted, urgent)) {
    Commit();
    keys_.Fetch(work.region, due);
  }
  return keys_.known();
}

Stripe DeviceRails::ChooseRail(const PortKeys::Known& keys, const Work& work) {
  const auto usable = [&](const Path& path) { return Serves(path, keys, work); };
  if (uncommitted_ != nullptr && run_bytes_ + work.size <= kBytesPerRun && usable(*uncommitted_)) {
    return {uncommitted_, work.size};
  }
  run_bytes_ = 0;
  return NextStripe(session_.paths(), work.size, 0, runtime_.clock->Now(), usable);
}

std::size_t DeviceRails::PostOn(Path* path, const Work& work, const PortKeys::Known& keys,
                                WorkToken& token) {
  if (path != uncommitted_) Commit();
  uncommitted_ = path;
  auto& piece = runtime_.pool.New<Piece>(*this, work, token, path);
  posted_.PushBack(piece);
  Work keyed = work;
  if (path != nullptr) keyed.device.key = keys.keys[path->peer_port];
  const std::size_t taken = path == nullptr ? software_.Post(work, piece)
                                            : path->lane->device().access->Post(keyed, piece);
  if (taken == 0) {
    runtime_.pool.Delete(piece);
    return 0;
  }
  piece.work.size = taken;
  token.records.PushBack(piece);
  if (path == nullptr) return taken;
  (work.kind == Work::Kind::kGet ? path->by_device.received : path->by_device.sent) += taken;
  run_bytes_ += taken;
  piece.metered = session_.has_rails();
  if (piece.metered) path->meter.OnPosted(taken, runtime_.clock->Now());
  if (taken >= kLeastBulkWork) session_.CountBulk(taken);
  return taken;
}

void DeviceRails::Commit() {
  run_bytes_ = 0;
  if (Path* path = std::exchange(uncommitted_, nullptr)) path->lane->device().access->Commit();
}

// Software and lost lanes need none: a flush's frame follows those requests, and our kRetire.
bool DeviceRails::Fence(const Work& fence, WorkToken& token) {
  Commit();
  for (Path& path : session_.paths()) {
    if (!path.owes_fence) continue;
    RemoteAccess& device = *path.lane->device().access;
    path.owes_fence = device.Post(fence, token) == 0;
    device.Commit();
    if (path.owes_fence) return false;
  }
  return true;
}

void DeviceRails::OnDone(Piece& piece, const Status& status, std::size_t size,
                         std::uint64_t fetched) {
  if (piece.metered) piece.path->meter.OnCompleted(size, runtime_.clock->Now());
  if (!status.ok() && piece.path != nullptr) piece.path->owes_fence = true;
  WorkToken& token = piece.token;
  const bool may_have_landed = piece.repeated && !status.ok();
  piece.work.Skip(size);
  if (piece.work.size == 0) runtime_.pool.Delete(piece);
  may_have_landed ? token.OnWorkDone(status.WithDelivery(Delivery::kUnknown), size, fetched)
                  : token.OnWorkDone(status, size, fetched);
}

// The newest first: a device that has finished that one has finished the others.
void DeviceRails::Reclaim(const WorkToken& token) {
  while (ListLink<WorkToken>* record = token.records.back()) {
    auto& piece = static_cast<Piece&>(*record);
    if (piece.path == nullptr) {
      piece.is_dealt_anew() ? Reclaim(piece) : software_.Reclaim(piece);
    } else {
      piece.path->lane->device().access->Reclaim(piece);
      piece.path->owes_fence |= piece.work.kind != Work::Kind::kGet;
      if (piece.metered) piece.path->meter.OnAbandoned(piece.work.size);
    }
    runtime_.pool.Delete(piece);
  }
}

void DeviceRails::OnLost(const Path& path) {
  for (Piece& piece : posted_) {
    if (piece.path != &path) continue;
    piece.path = nullptr;
    piece.metered = false;
    piece.repeated = true;
    piece.unposted = piece.work.size;
    orphans_.PushBack(piece);
  }
}

void DeviceRails::Resume() {
  while (Piece* piece = orphans_.front()) {
    if (!WorksOnAnyPort(piece->work) || piece->work.gpu != nullptr) {
      // An atomic may have been executed. A window may be read again once its sender has agreed.
      const Status cause =
          piece->work.kind == Work::Kind::kAtomic
              ? Status(Code::kInterrupted, "its lane failed while it was in flight")
              : Status(Code::kUnavailable, "its lane has failed");
      OnDone(*piece, cause, piece->work.size, 0);
      continue;
    }
    Work rest = piece->work;
    rest.Skip(rest.size - piece->unposted);
    const bool anew = piece->is_dealt_anew();
    const std::size_t taken = anew ? Post(rest, *piece) : software_.Post(rest, *piece);
    Commit();
    if (taken == 0) return;
    if (anew) static_cast<Piece&>(*piece->records.back()).is_repeat = true;
    piece->unposted -= taken;
    if (piece->unposted == 0) posted_.PushBack(*piece);
  }
}

}  // namespace towline::core
