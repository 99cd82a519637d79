#include "transport/ib_rc/bulk_queue.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace towline::rc {
namespace {

using Kind = core::Work::Kind;

constexpr std::size_t kMaxFragment = std::size_t{1} << 20;
// Enough to keep a fast link busy, and little enough that a cancel can usually wait for it.
constexpr std::size_t kMaxBytesInFlight = std::size_t{4} << 20;
constexpr auto kLongestWaitForDevice = std::chrono::milliseconds(2);
constexpr std::size_t kMinPinnedBytes = std::size_t{32} << 10;
constexpr std::size_t kWorkPerSignal = 16;
constexpr std::size_t kSmallestMtu = 256;
// A responder that has refused something falls silent, and its refusal can be lost. So silence is
// only the peer's death if it goes on, or if the lane's probe meets it too.
constexpr int kMaxSilences = 3;

const char* NameOf(Kind kind) {
  if (kind == Kind::kAtomic) return "an RDMA atomic";
  return kind == Kind::kPut ? "an RDMA write" : "an RDMA read";
}

}  // namespace

std::size_t BulkQueue::Post(const core::Work& work, core::WorkToken& token) {
  const std::size_t taken = flushed_.empty() ? TryPost(work, token) : 0;
  if (taken == 0) owner_.OnBulkBusy();
  return taken;
}

std::size_t BulkQueue::TryPost(const core::Work& work, core::WorkToken& token) {
  // The depth is enforced here too: some devices exceed the one that they were given.
  const bool reads = work.kind != Kind::kPut;
  if (pair_.qp == nullptr || !resources_.HasPlaceFor(count_) || bytes_ >= kMaxBytesInFlight ||
      (reads && reads_ == limits_.read_depth)) {
    return 0;
  }
  auto& entry = pool_.New<Entry>(work, token);
  entry.work.size = std::min({work.size, limits_.max_message, kMaxFragment});
  ibv_sge data{};
  unsigned flags = 0;
  if (!PlaceLocalBytes(entry, data, flags)) {
    pool_.Delete(entry);
    return 0;
  }
  entry.id = ++resources_.last_bulk_work | kIdBit;
  posted_.PushBack(entry);
  resources_.TakePlace();
  ++count_;
  reads_ += reads ? 1 : 0;
  bytes_ += entry.work.size;
  // Each large one is signalled, so that the next can follow as soon as it has gone.
  if (++unsignalled_ == kWorkPerSignal || entry.work.size >= kMinPinnedBytes) {
    unsignalled_ = 0;
    flags |= IBV_SEND_SIGNALED;
  }

  ib::WorkChain& chain = resources_.bulk_chain;
  const std::uint64_t address = work.device.address + work.offset;
  if (work.kind != Kind::kAtomic) {
    chain.Add(entry.id, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, data, flags).wr.rdma = {
        address, work.device.key};
  } else if (work.op == AtomicOp::kAdd) {
    chain.Add(entry.id, IBV_WR_ATOMIC_FETCH_AND_ADD, data, flags).wr.atomic = {
        address, work.operand, 0, work.device.key};
  } else {
    chain.Add(entry.id, IBV_WR_ATOMIC_CMP_AND_SWP, data, flags).wr.atomic = {
        address, work.expected, work.operand, work.device.key};
  }
  return entry.work.size;
}

// Inline, in place if a region covers them, registered for this work if they are many, and
// otherwise copied through a slot, which may shorten the work.
bool BulkQueue::PlaceLocalBytes(Entry& entry, ibv_sge& data, unsigned& flags) {
  core::Work& work = entry.work;
  if (work.kind != Kind::kAtomic) {
    const MutableBytes local(work.local, work.size);
    const bool filled = work.kind == Kind::kGet;
    if (!filled && work.size <= pair_.max_inline) {
      data = ib::WorkChain::Inline(local);
      flags = IBV_SEND_INLINE;
      return true;
    }
    if (const ib::Memory::Found found = resources_.memory->Find(local, filled);
        found.region != nullptr) {
      entry.region = found.region;
      data = found.description;
      return true;
    }
    if (work.size >= kMinPinnedBytes && unpinnable_bytes_ == 0) {
      entry.pinned = resources_.memory->Pin(local, filled);
      if (entry.pinned != nullptr) {
        data = {reinterpret_cast<std::uintptr_t>(work.local), static_cast<std::uint32_t>(work.size),
                entry.pinned->lkey};
        return true;
      }
      unpinnable_bytes_ = work.size;
    }
  }
  entry.slot = resources_.slots->Take(slots_held_);
  if (entry.slot == nullptr) return false;
  ++slots_held_;
  work.size = std::min(work.size, entry.slot->bytes.size());
  unpinnable_bytes_ -= std::min(unpinnable_bytes_, work.size);
  if (work.kind == Kind::kPut) std::memcpy(entry.slot->bytes.data(), work.local, work.size);
  data = resources_.slots->Describe(entry.slot->bytes.first(work.size));
  return true;
}

void BulkQueue::Commit() {
  ib::WorkChain& chain = resources_.bulk_chain;
  if (chain.empty()) return;
  chain.back().send_flags |= IBV_SEND_SIGNALED;
  unsignalled_ = 0;
  if (const int error = chain.Post(*pair_.qp)) {
    owner_.OnBulkFailed({Code::kDevice, "cannot post RDMA work", error});
  }
}

void BulkQueue::OnCompletion(const ibv_wc& completion) {
  const bool ok = completion.status == IBV_WC_SUCCESS;
  completed_ = std::max(completed_, completion.wr_id - (ok ? 0 : 1));
  // Ids only grow, so those of an earlier queue pair with the same number name nothing.
  while (Entry* entry = posted_.front()) {
    if (entry->id > completion.wr_id) return;
    if (entry->id == completion.wr_id && !ok) return OnError(*entry, completion.status);
    Finish(*entry);
  }
}

void BulkQueue::Finish(Entry& entry) {
  core::WorkToken* const token = entry.token;
  const std::size_t size = entry.work.size;
  std::uint64_t fetched = 0;
  if (token != nullptr && entry.slot != nullptr && entry.work.kind != Kind::kPut) {
    std::memcpy(entry.work.kind == Kind::kGet ? static_cast<void*>(entry.work.local) : &fetched,
                entry.slot->bytes.data(), size);
  }
  Retire(entry);
  pool_.Delete(entry);
  silences_ = 0;
  if (token != nullptr) token->OnWorkDone({}, size, fetched);
}

void BulkQueue::OnError(Entry& entry, ibv_wc_status status) {
  if (status == IBV_WC_RETRY_EXC_ERR && ++silences_ <= kMaxSilences) return Replace();
  const Status failure = ib::WorkFailure(NameOf(entry.work.kind), status);
  if (status != IBV_WC_REM_ACCESS_ERR) {
    DestroyQueuePair();
    return owner_.OnBulkFailed(failure);
  }
  core::WorkToken* const token = std::exchange(entry.token, nullptr);
  const core::Work work = entry.work;
  Replace();
  if (token == nullptr) return;
  // The key can be revoked between two packets of a write.
  const bool untouched = work.kind != Kind::kPut || work.size <= kSmallestMtu;
  token->OnWorkDone(Status(Code::kRemoteAccess, "the key is wrong, or has been revoked: " +
                                                    std::string(failure.message()))
                        .WithDelivery(untouched ? Delivery::kNotDelivered : Delivery::kUnknown),
                    work.size, 0);
}

bool BulkQueue::Resume() {
  while (Entry* entry = pair_.qp == nullptr ? nullptr : flushed_.front()) {
    core::Work& work = entry->work;
    core::WorkToken& token = *entry->token;
    if (work.kind != Kind::kGet) {
      Commit();
      const std::size_t size = work.size;
      pool_.Delete(*entry);
      token.OnWorkDone(
          Status(Code::kInterrupted, "its queue pair was replaced while it was in flight")
              .WithDelivery(Delivery::kUnknown),
          size, 0);
      continue;
    }
    const std::size_t taken = TryPost(work, token);
    if (taken == 0) break;
    work.Skip(taken);
    if (work.size == 0) pool_.Delete(*entry);
  }
  Commit();
  return flushed_.empty() || pair_.qp == nullptr;
}

void BulkQueue::Abandon(const core::WorkToken& token) {
  FreeBuffers([&token](const Entry& entry) { return entry.token == &token; });
  for (Entry& entry : posted_) {
    if (entry.token == &token) entry.token = nullptr;
  }
  for (Entry& entry : flushed_) {
    if (entry.token == &token) pool_.Delete(entry);
  }
}

void BulkQueue::Release(const ibv_mr& region) {
  FreeBuffers([&region](const Entry& entry) { return entry.region == &region; });
}

// Afterwards the device has done with the application's memory of those entries (G2).
void BulkQueue::FreeBuffers(absl::FunctionRef<bool(const Entry&)> selected) {
  std::uint64_t newest = 0;
  for (const Entry& entry : posted_) {
    if (selected(entry) && (entry.region != nullptr || entry.pinned != nullptr)) newest = entry.id;
  }
  if (newest == 0) return;
  if (!AwaitDevice(newest)) return Replace();
  for (Entry& entry : posted_) {
    if (!selected(entry)) continue;
    entry.region = nullptr;
    entry.pinned.reset();
  }
}

// By the real clock, whatever the worker's is: it bounds how long the caller is held up.
bool BulkQueue::AwaitDevice(std::uint64_t id) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForDevice;
  for (std::size_t seen = 0; completed_ < id; resources_.cq->GatherAll()) {
    for (const ibv_wc& completion : resources_.cq->backlog().subspan(seen)) {
      if (completion.qp_num != number() || (completion.wr_id & kIdBit) == 0) continue;
      if (completion.status != IBV_WC_SUCCESS) return false;
      completed_ = std::max(completed_, completion.wr_id);
    }
    seen = resources_.cq->backlog().size();
    if (std::chrono::steady_clock::now() > deadline) break;
  }
  return completed_ >= id;
}

void BulkQueue::Retire(Entry& entry) {
  resources_.ReturnPlaces(1);
  --count_;
  reads_ -= entry.work.kind == Kind::kPut ? 0 : 1;
  bytes_ -= entry.work.size;
  if (entry.slot != nullptr) {
    resources_.slots->Return(*std::exchange(entry.slot, nullptr));
    --slots_held_;
  }
  entry.region = nullptr;
  entry.pinned.reset();
}

// Once it is destroyed, the device touches none of its work's memory.
void BulkQueue::DestroyQueuePair() {
  if (pair_.qp == nullptr) return;
  pair_ = {};
  // Some devices leave its completions in the queue, where they would outlast their places.
  if (!posted_.empty()) resources_.cq->GatherAll();
  for (Entry& entry : posted_) {
    Retire(entry);
    if (entry.token == nullptr) pool_.Delete(entry);
  }
  flushed_.Prepend(posted_);
}

void BulkQueue::Replace() {
  const std::uint32_t lost = number();
  DestroyQueuePair();
  owner_.OnBulkLost(lost);
}

void BulkQueue::Close() {
  DestroyQueuePair();
  for (Entry& entry : flushed_) pool_.Delete(entry);
}

}  // namespace towline::rc
