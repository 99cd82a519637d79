#include "transport/ib_common/rdma_queue.h"

#include <algorithm>
#include <cstring>

#include "transport/ib_common/work_chain.h"

namespace towline::ib {
namespace {

using Kind = core::Work::Kind;

constexpr std::size_t kMaxFragment = std::size_t{1} << 20;
// Enough to keep a fast link busy, and little enough that a cancel can usually wait for it.
constexpr std::size_t kMaxBytesInFlight = std::size_t{4} << 20;
constexpr std::size_t kMinPinnedBytes = std::size_t{32} << 10;
constexpr std::size_t kWorkPerSignal = 16;
constexpr std::size_t kSmallestMtu = 256;

const char* NameOf(Kind kind) {
  if (kind == Kind::kAtomic) return "an RDMA atomic";
  return kind == Kind::kPut ? "an RDMA write" : "an RDMA read";
}

ibv_wr_opcode OpcodeOf(const core::Work& work) {
  if (work.kind == Kind::kPut) return IBV_WR_RDMA_WRITE;
  if (work.kind == Kind::kGet) return IBV_WR_RDMA_READ;
  return work.op == core::AtomicKind::kAdd ? IBV_WR_ATOMIC_FETCH_AND_ADD
                                           : IBV_WR_ATOMIC_CMP_AND_SWP;
}

}  // namespace

std::size_t RdmaQueue::Post(const core::Work& work, core::WorkToken& token) {
  const std::size_t taken = flushed_.empty() ? TryPost(work, token) : 0;
  if (taken != 0) return taken;
  core_waits_ = true;
  queue_.OnBusy();
  return 0;
}

std::size_t RdmaQueue::TryPost(const core::Work& work, core::WorkToken& token) {
  // The last packets of a stopped send queue cannot land after a later flush. On RC its successor
  // is usable only once the peer has reset its end. On DC the flush takes the same way behind them.
  if (work.kind == Kind::kFence) return posted_.empty() && queue_.usable() ? work.size : 0;
  if (MustWait(work) || !queue_.Admit(work, requests_)) return 0;
  auto& entry = pool().New<Entry>(work, token);
  entry.work.size = std::min({work.size, std::size_t{terms_.max_message}, kMaxFragment});
  ibv_sge data{};
  unsigned flags = 0;
  if (!PlaceLocalBytes(entry, data, flags)) {
    pool().Delete(entry);
    return 0;
  }
  core::Work last = entry.work;
  // A read that is cut short reports success, but fails the next request on its queue pair. A read
  // of one packet cannot be cut short. So the last bytes are such a read, and only it counts: if
  // the send queue is replaced before it has succeeded, both are posted again.
  if (adapter_.device().quirks().cuts_reads_short && last.kind == Kind::kGet &&
      last.size > kSmallestMtu) {
    const auto leading = static_cast<std::uint32_t>(last.size - kSmallestMtu);
    AddRequest(last, {data.addr, leading, data.lkey}, 0);
    entry.requests = 2;
    last.offset += leading;
    data = {data.addr + leading, kSmallestMtu, data.lkey};
    flags |= FlagIf(terms_.read_depth == 1, IBV_SEND_FENCE);
  }
  // Each large one is signalled, so that the next can follow as soon as it has gone.
  if (++unsignalled_ == kWorkPerSignal || entry.work.size >= kMinPinnedBytes) {
    unsignalled_ = 0;
    flags |= IBV_SEND_SIGNALED;
  }
  if (posted_.empty()) completed_ = 0;
  posted_.PushBack(entry);
  requests_ += entry.requests;
  reads_ += work.kind == Kind::kPut ? 0 : entry.requests;
  bytes_ += entry.work.size;
  entry.id = AddRequest(last, data, flags);
  return entry.work.size;
}

bool RdmaQueue::MustWait(const core::Work& work) {
  if (bytes_ >= kMaxBytesInFlight) return true;
  if (work.kind == Kind::kPut) return false;
  const bool fragile = adapter_.device().quirks().cuts_reads_short && work.kind == Kind::kGet;
  // The depth is enforced here too: some devices exceed the one that they were given.
  if (reads_ != 0 && reads_ + (fragile ? 2 : 1) > terms_.read_depth) return true;
  // What cuts a read short is the repeated acknowledgement of an earlier send or write, so those
  // must complete first. IBV_SEND_FENCE would not do: it waits only for reads and atomics.
  return fragile && (requests_ != reads_ || !queue_.Fence());
}

std::uint64_t RdmaQueue::AddRequest(const core::Work& work, const ibv_sge& data, unsigned flags) {
  ibv_send_wr& request = queue_.Add(OpcodeOf(work), data, flags);
  const std::uint64_t address = work.device.address + work.offset;
  if (work.kind != Kind::kAtomic) {
    request.wr.rdma = {address, work.device.key};
  } else if (work.op == core::AtomicKind::kAdd) {
    request.wr.atomic = {address, work.operand, 0, work.device.key};
  } else {
    request.wr.atomic = {address, work.expected, work.operand, work.device.key};
  }
  return request.wr_id;
}

// Inline, in place if a region covers them, registered for this work if that costs less, and
// otherwise copied through a slot, which may shorten the work.
bool RdmaQueue::PlaceLocalBytes(Entry& entry, ibv_sge& data, unsigned& flags) {
  core::Work& work = entry.work;
  if (work.kind != Kind::kAtomic) {
    const MutableBytes local(work.local, work.size);
    const bool filled = work.kind == Kind::kGet;
    if (!filled && work.gpu == nullptr && work.size <= queue_.max_inline()) {
      data = WorkChain::Inline(local);
      flags = IBV_SEND_INLINE;
      return true;
    }
    if (const Memory::Found found = adapter_.memory().Find(local, filled, *this);
        found.region != nullptr) {
      entry.region = found.region;
      data = found.description;
      return true;
    }
    if (work.size >= kMinPinnedBytes && unpinnable_bytes_ == 0 &&
        adapter_.memory().ShouldPin(local, choice_)) {
      entry.pinned = adapter_.memory().Pin(local, filled);
      if (entry.pinned != nullptr) {
        data = {reinterpret_cast<std::uintptr_t>(work.local), static_cast<std::uint32_t>(work.size),
                entry.pinned->lkey};
        return true;
      }
      unpinnable_bytes_ = work.size;
    }
  }
  entry.slot = slots_.Take(slots_held_);
  if (entry.slot == nullptr) return false;
  ++slots_held_;
  work.size = std::min(work.size, entry.slot->bytes.size());
  unpinnable_bytes_ -= std::min(unpinnable_bytes_, work.size);
  if (work.kind == Kind::kPut) std::memcpy(entry.slot->bytes.data(), work.local, work.size);
  data = slots_.Describe(entry.slot->bytes.first(work.size));
  return true;
}

void RdmaQueue::Commit() {
  unsignalled_ = 0;
  queue_.PostAdded();
}

Status RdmaQueue::OnCompletion(const ibv_wc& completion) {
  const bool ok = completion.status == IBV_WC_SUCCESS;
  completed_ = std::max(completed_, completion.wr_id - (ok ? 0 : 1));
  // What a callback posts meanwhile may be on another send queue, whose ids do not compare.
  while (Entry* entry = completed_ == 0 ? nullptr : posted_.front()) {
    const bool is_its_own = entry->id - completion.wr_id < entry->requests;
    if (is_its_own && !ok) return OnError(*entry, completion);
    if (entry->id > completion.wr_id) break;
    Finish(*entry);
  }
  return {};
}

void RdmaQueue::Finish(Entry& entry) {
  core::WorkToken* const token = entry.token;
  const std::size_t size = entry.work.size;
  std::uint64_t fetched = 0;
  if (token != nullptr && entry.slot != nullptr && entry.work.kind != Kind::kPut) {
    std::memcpy(entry.work.kind == Kind::kGet ? static_cast<void*>(entry.work.local) : &fetched,
                entry.slot->bytes.data(), size);
  }
  Retire(entry);
  pool().Delete(entry);
  if (token != nullptr) token->OnWorkDone({}, size, fetched);
}

Status RdmaQueue::OnError(Entry& entry, const ibv_wc& completion) {
  Status failure = WorkFailure(NameOf(entry.work.kind), completion);
  if (completion.status != IBV_WC_REM_ACCESS_ERR) return failure;
  core::WorkToken* const token = std::exchange(entry.token, nullptr);
  const core::Work work = entry.work;
  const bool repeated = entry.repeated;
  queue_.Replace();
  if (token == nullptr) return {};
  // The key can be revoked between two packets of a write.
  const bool untouched = work.kind != Kind::kPut || (work.size <= kSmallestMtu && !repeated);
  token->OnWorkDone(Status(Code::kRemoteAccess, "the key is wrong, or has been revoked: " +
                                                    std::string(failure.message()))
                        .WithDelivery(untouched ? Delivery::kNotDelivered : Delivery::kUnknown),
                    work.size, 0);
  return {};
}

bool RdmaQueue::Resume() {
  if (flushed_.empty()) return true;
  while (Entry* entry = queue_.usable() ? flushed_.front() : nullptr) {
    core::Work& work = entry->work;
    core::WorkToken& token = *entry->token;
    // Without its region, GPU memory can only be staged.
    if (work.kind == Kind::kAtomic ||
        (work.gpu != nullptr && !adapter_.memory().HasRegionAround({work.local, work.size}))) {
      Commit();
      const std::size_t size = work.size;
      const Code code = work.gpu == nullptr ? Code::kInterrupted : Code::kUnavailable;
      pool().Delete(*entry);
      token.OnWorkDone(Status(code, "its queue pair was replaced while it was in flight")
                           .WithDelivery(Delivery::kUnknown),
                       size, 0);
      continue;
    }
    const std::size_t taken = TryPost(work, token);
    if (taken == 0) break;
    posted_.back()->repeated = true;
    work.Skip(taken);
    if (work.size == 0) pool().Delete(*entry);
  }
  Commit();
  return flushed_.empty() || !queue_.usable();
}

void RdmaQueue::Reclaim(const core::WorkToken& token) {
  FreeBuffers([&token](const Entry& entry) { return entry.token == &token; });
  for (Entry& entry : posted_) {
    if (entry.token == &token) entry.token = nullptr;
  }
  for (Entry& entry : flushed_) {
    if (entry.token == &token) pool().Delete(entry);
  }
}

void RdmaQueue::Release(Bytes memory) {
  if (idle()) return Unlink();
  FreeBuffers([memory](const Entry& entry) {
    return Overlap({entry.work.local, entry.work.size}, memory);
  });
}

// Afterwards the device has done with the application's memory of those entries (G2).
void RdmaQueue::FreeBuffers(absl::FunctionRef<bool(const Entry&)> selected) {
  std::uint64_t newest = 0;
  for (const Entry& entry : posted_) {
    if (selected(entry) && (entry.region != nullptr || entry.pinned != nullptr)) newest = entry.id;
  }
  if (newest == 0) return;
  bool done = completed_ >= newest;
  // Destructors come here. A halt stops the device too.
  adapter_.Attempt([&] {
    done = done || queue_.Await(newest);
    if (!done) queue_.Replace();
  });
  if (!done) return;
  completed_ = std::max(completed_, newest);
  for (Entry& entry : posted_) {
    if (!selected(entry)) continue;
    entry.region = nullptr;
    entry.pinned.reset();
  }
}

void RdmaQueue::Retire(Entry& entry) {
  queue_.OnRetired(entry.requests);
  requests_ -= entry.requests;
  reads_ -= entry.work.kind == Kind::kPut ? 0 : entry.requests;
  bytes_ -= entry.work.size;
  if (entry.slot != nullptr) {
    slots_.Return(*std::exchange(entry.slot, nullptr));
    --slots_held_;
  }
  entry.region = nullptr;
  entry.pinned.reset();
}

void RdmaQueue::OnStopped() {
  for (Entry& entry : posted_) {
    Retire(entry);
    if (entry.token == nullptr) pool().Delete(entry);
  }
  flushed_.Prepend(posted_);
  completed_ = 0;
}

void RdmaQueue::DropFlushed() {
  for (Entry& entry : flushed_) pool().Delete(entry);
}

}  // namespace towline::ib
