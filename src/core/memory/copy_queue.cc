#include "core/memory/copy_queue.h"

#include <algorithm>

namespace towline::core {
namespace {

constexpr std::size_t kMostCopiesInBatch = 8192;
constexpr std::size_t kLargestCopy = IpcReference::kMaxReferencedBytes;

template <typename T>
void MakeRoomForOne(std::vector<T>& list) {
  if (list.size() == list.capacity()) list.reserve(std::max<std::size_t>(4, 2 * list.size()));
}

}  // namespace

bool Copies::done() {
  for (; ended_ < batches_.size() && status_.ok(); ++ended_) {
    const std::optional<Status>& outcome = batches_[ended_]->outcome();
    if (!outcome) return false;
    status_ = *outcome;
    const Ref<CopyBatch> released = std::move(batches_[ended_]);
  }
  if (status_.ok()) Clear();
  return true;
}

void Copies::Await() {
  for (std::size_t i = ended_; i < batches_.size(); ++i) batches_[i]->Await();
}

// The newest first, so that those which have not started never do. One that others share must.
void Copies::Clear() {
  for (; batches_.size() > ended_; batches_.pop_back()) {
    if (batches_.back()->references() > 1) batches_.back()->Await();
  }
  batches_.clear();
  ended_ = 0;
  status_ = {};
}

void CopyQueue::AwaitStreams(const GpuBuffers& buffers, Copies& done) {
  for (const auto& [gpu, stream] : buffers.streams()) {
    engine_.Mark(NewBatch({*gpu, Gpu::Direction::kToHost}, done), stream);
  }
}

void CopyQueue::Download(const GpuBuffers& buffers, Gather from, const Staged& to, Copies& done) {
  for (std::byte* next = to.bytes.data(); !from.empty();) {
    const Bytes run = from.Next(kLargestCopy);
    Gpu* const gpu = buffers.GpuOf(run.data());
    gpu == nullptr ? CopyLong(next, run)
                   : Add({*gpu, Gpu::Direction::kToHost}, next, run, to.owner, done);
    next += run.size();
  }
}

void CopyQueue::Upload(const GpuBuffers& buffers, const Staged& from, Scatter to, Copies& done) {
  const std::byte* next = from.bytes.data();
  for (to = to.First(from.bytes.size()); !to.empty();) {
    const MutableBytes run = to.Next(kLargestCopy);
    Gpu* const gpu = buffers.GpuOf(run.data());
    gpu == nullptr
        ? CopyLong(run.data(), {next, run.size()})
        : Add({*gpu, Gpu::Direction::kToGpu}, run.data(), {next, run.size()}, from.owner, done);
    next += run.size();
  }
}

Status CopyQueue::Pull(const GpuBuffers& buffers, const std::shared_ptr<IpcGuard>& guard,
                       const IpcReference& from, Scatter to, Copies& done) {
  const IpcHandle& allocation = from.allocation;
  if (!guard->IsValid(from.key) || to.size() > allocation.size ||
      from.offset > allocation.size - to.size()) {
    return {Code::kUnavailable, "the reference has been revoked"};
  }
  Gpu* const first = buffers.GpuOf(Scatter(to).Next().data());
  Gpu& gpu = first != nullptr ? *first : buffers.any_gpu();
  const Result<std::shared_ptr<const std::byte>> mapping = engine_.imports_.Import(gpu, allocation);
  if (!mapping.ok()) return mapping.status();
  Route route{gpu, Gpu::Direction::kFromPeer, {guard, from.key}};
  for (const std::byte* next = mapping->get() + from.offset; !to.empty();) {
    const MutableBytes run = to.Next();
    // It stays so, because each change would start another batch.
    if (buffers.GpuOf(run.data()) != &gpu) route.direction = Gpu::Direction::kToGpu;
    Add(route, run.data(), {next, run.size()}, *mapping, done);
    next += run.size();
  }
  return {};
}

void CopyQueue::Add(const Route& route, std::byte* to, Bytes from,
                    const std::shared_ptr<const void>& kept, Copies& done) {
  CopyBatch* batch = open_batch();
  if (batch == nullptr || &batch->gpu_ != &route.gpu || batch->direction_ != route.direction ||
      batch->guarded_ != route.guarded) {
    Submit();
    batch = &NewBatch(route, done);
    engine_.Open(*batch);
  } else if (done.batches_.size() == done.ended_ || &*done.batches_.back() != batch) {
    done.batches_.emplace_back(*batch);
  }
  if (batch->kept_.empty() || batch->kept_.back() != kept) batch->kept_.push_back(kept);

  auto& [destinations, sources, sizes] = batch->copies_;
  MakeRoomForOne(destinations);
  MakeRoomForOne(sources);
  MakeRoomForOne(sizes);
  destinations.push_back(to);
  sources.push_back(from.data());
  sizes.push_back(from.size());
  batch->bytes_ += from.size();
  const std::size_t full = route.guarded.guard == nullptr ? kStageBytes : kLargestCopy;
  if (batch->bytes_ >= full || sizes.size() == kMostCopiesInBatch) Submit();
}

CopyBatch& CopyQueue::NewBatch(const Route& route, Copies& done) {
  MakeRoomForOne(done.batches_);
  auto& batch = *new CopyBatch(engine_, *this, route.gpu, route.direction, route.guarded);
  done.batches_.emplace_back(batch);
  batches_.PushBack(batch);
  return batch;
}

CopyBatch* CopyQueue::open_batch() const {
  CopyBatch* const last = batches_.back();
  return last != nullptr && last->open_ && !last->started() ? last : nullptr;
}

void CopyQueue::Submit() {
  CopyBatch* const batch = open_batch();
  if (batch == nullptr) return;
  engine_.Close(*batch);
  // Reads of a peer's memory are cheaper together, and so wait for the end of the round.
  if (batch->guarded_.guard == nullptr) engine_.StartWaiting();
}

}  // namespace towline::core
