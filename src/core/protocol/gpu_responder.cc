#include "core/protocol/gpu_responder.h"

#include "core/base/wire.h"
#include "core/protocol/responder.h"

namespace towline::core {
namespace {

std::uint64_t UserOf(const RegionCore& region) { return region.key().token[0]; }

}  // namespace

GpuResponder::Request::Request(GpuResponder& owner, const Work& work, const RegionCore& region)
    : owner_(owner),
      region_(region),
      place_(region.bytes().subspan(work.offset, work.size)),
      is_put_(work.kind == Work::Kind::kPut),
      by_reference_(work.by_reference),
      refused_(by_reference_ && owner.guard_ == nullptr) {}

Scatter GpuResponder::Request::destination() {
  if (!is_put_) return {};
  if (by_reference_) return Scatter(MutableBytes(reference_));
  staged_ = owner_.Stage(*region_.gpu(), place_.size());
  return Scatter(staged_.bytes);
}

void GpuResponder::Request::OnArrived() {
  if (refused_) return;
  const GpuBuffers& memory = *region_.gpu();
  const std::shared_ptr<IpcGuard>& guard = owner_.guard_;
  if (!by_reference_) {
    if (!is_put_) return owner_.unstaged_gets_.PushBack(*this);
    return owner_.Upload(memory, std::exchange(staged_, {}), Scatter(place_), copies_);
  }
  if (is_put_) {
    const IpcReference reference = IpcReference::Decode(reference_);
    refused_ = !owner_.Pull(memory, guard, reference, Scatter(place_), copies_).ok();
    return;
  }
  const Result<IpcReference> reference = memory.Export(place_, guard->KeyFor(UserOf(region_)));
  refused_ = !reference.ok();
  reference_ = reference->Encode();
  owner_.referenced_.insert(UserOf(region_));
}

std::optional<GpuResponder::Request::Outcome> GpuResponder::Request::outcome() {
  if (linked() || !copies_.done()) return std::nullopt;
  owner_.staged_bytes_ -= std::exchange(ahead_, 0);
  const Status& status = copies_.status();
  if (refused_ || (by_reference_ && status.code() == Code::kUnavailable)) {
    return Outcome{AccessResult::kNoReference};
  }
  if (!status.ok()) return Outcome{AccessResult::kGpuFailed, AsBytes(status.message())};
  if (is_put_) return Outcome();
  return Outcome{.payload = by_reference_ ? Bytes(reference_) : staged_.bytes};
}

GpuResponder::~GpuResponder() {
  for (const std::uint64_t user : referenced_) guard_->Revoke(user);
}

void GpuResponder::Pump() {
  while (Request* get = staged_bytes_ < kBytesAhead ? unstaged_gets_.PopFront() : nullptr) {
    const GpuBuffers& memory = *get->region_.gpu();
    get->staged_ = Stage(memory, get->place_.size());
    staged_bytes_ += get->ahead_ = get->place_.size();
    Download(memory, Gather(Bytes(get->place_)), get->staged_, get->copies_);
  }
}

void GpuResponder::OnRevoked(const RegionCore& region) {
  if (referenced_.erase(UserOf(region)) != 0) guard_->Revoke(UserOf(region));
  Notify();  // Responses that waited for a copy may now go.
}

void GpuResponder::OnCopied() { responder_.Pump(); }

}  // namespace towline::core
