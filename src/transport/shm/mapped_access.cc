#include "transport/shm/mapped_access.h"

#include <algorithm>

#include "core/lane/execution.h"

namespace towline::shm {
namespace {

using Kind = core::Work::Kind;

// In bytes, so that a large access holds up nothing else for long. Small work that is posted counts
// for more.
constexpr std::size_t kBudgetPerRound = std::size_t{1} << 20;
constexpr std::size_t kLeastWorkCost = 4096;
// What an access may count on of the cache. All of its source passes through there, so only as much
// of its end as fits beside that is stored there too. More would push out the rest.
constexpr std::size_t kCacheBytes = std::size_t{16} << 20;
// Through the kernel, parts of a quarter the size cost a tenth of the rate.
constexpr std::size_t kWeightOfYielding = 4;

core::AccessResult Check(const PeerArena::Region& region, const core::Work& work) {
  return core::CheckAccess(region.bytes.size(), region.rights,
                           reinterpret_cast<std::uintptr_t>(region.bytes.data()), work);
}

Guarded Update(const Guard& guard, const core::Work& atomic, std::byte* word, std::uint64_t& old) {
  if (atomic.op == core::AtomicKind::kAdd) {
    old = atomic.operand;
    return GuardedAdd(guard, word, atomic.size, old);
  }
  // Only a guess, which the swap corrects.
  old = 0;
  GuardedCopy(guard, reinterpret_cast<std::byte*>(&old), word, atomic.size);
  while (true) {
    const std::uint64_t guess = old;
    const Guarded swap = GuardedCompareSwap(guard, word, atomic.size, old, Apply(atomic, guess));
    if (swap != Guarded::kDone || old == guess) return swap;
  }
}

}  // namespace

[[gnu::always_inline]] inline Guarded MappedAccess::Touch(const PeerArena::Region& region,
                                                          const core::Work& work, Stores stores,
                                                          std::uint64_t& fetched) {
  const Guard guard{region.header->open, work.region[0], theirs_.ended};
  std::byte* const remote = region.bytes.data() + work.offset;
  // The owner shuts the guard and then reads this, so it either waits for us or is seen by us.
  ours_.accessing = work.shared_at;
  Guarded result = Guarded::kRefused;
  if (work.kind == Kind::kAtomic) {
    result = Update(guard, work, remote, fetched);
  } else if (work.kind == Kind::kPut) {
    result = GuardedCopy(guard, remote, work.local, work.size, stores);
  } else if (GuardedCopy(guard, work.local, remote, work.size, stores) == Guarded::kDone) {
    result = Guarded::kDone;  // Half a get has had no effect.
  }
  ours_.accessing.store(0, std::memory_order_release);
  return result;
}

// The budget holds here too. So a program that spins on a remote word still polls now and then, as
// the peer that it waits for may need.
MappedAccess::Executed MappedAccess::ExecuteNow(const core::Work& work, std::uint64_t& fetched) {
  const std::size_t cost = std::max(work.size, kCacheLine);
  if (spent_ >= kBudgetPerRound || cost > kBudgetPerRound) return Executed::kNothing;
  const PeerArena::Region* region = arena_.FindMapped(work.shared_at, work.region);
  if (region == nullptr || Check(*region, work) != core::AccessResult::kDone ||
      !owner_.CheckPeerIsThere()) {
    return Executed::kNothing;
  }
  if (std::exchange(spent_, spent_ + cost) == 0) owner_.OnPosted();
  const Guarded result = Touch(*region, work, Stores::kThroughCache, fetched);
  if (result == Guarded::kDone) return Executed::kAll;
  return result == Guarded::kRefused ? Executed::kNothing : Executed::kCutShort;
}

std::size_t MappedAccess::Post(const core::Work& work, core::WorkToken& token) {
  if (spent_ >= kBudgetPerRound) {
    turned_away_ = true;
    return 0;
  }
  const bool of_window = work.shared_at == 0;
  if ((!of_window || work.offset == 0) && !owner_.CheckPeerIsThere()) return 0;
  core::Work part = work;
  const std::size_t weight = work.yields ? kWeightOfYielding : 1;
  part.size = std::min(work.size, kBudgetPerRound / weight);
  spent_ += std::max(part.size * weight, kLeastWorkCost);
  std::uint64_t fetched = 0;
  if (std::exchange(unposted_, work.size - part.size) != work.size) whole_ = work.size;
  const Stores stores =
      whole_ + work.size > kCacheBytes ? Stores::kPastCache : Stores::kThroughCache;
  Status status = of_window ? windows_.Read(part) : Execute(part, stores, fetched);
  // If the peer has gone meanwhile, the work fails with the lane, which knows the cause.
  if (!status.ok() && !owner_.CheckPeerIsThere()) return part.size;
  outcomes_.push_back({&token, std::move(status), part.size, fetched});
  return part.size;
}

Status MappedAccess::Execute(const core::Work& work, Stores stores, std::uint64_t& fetched) {
  const Result<const PeerArena::Region*> found = arena_.Find(work.shared_at, work.region);
  if (!found.ok()) return found.status();
  const PeerArena::Region& region = **found;
  const core::AccessResult check = Check(region, work);
  if (check != core::AccessResult::kDone) return core::ToStatus(check);
  const Guarded result = Touch(region, work, stores, fetched);
  if (result == Guarded::kDone) return {};
  return core::ToStatus(result == Guarded::kRefused ? core::AccessResult::kNoRegion
                                                    : core::AccessResult::kCutShort);
}

void MappedAccess::Reclaim(const core::WorkToken& token) {
  for (Outcome& outcome : outcomes_) {
    if (outcome.token == &token) outcome.token = nullptr;
  }
}

bool MappedAccess::Report() {
  // By index, because an upcall may post more.
  for (std::size_t i = 0; i < outcomes_.size(); ++i) {  // NOLINT(*-loop-convert)
    const Outcome outcome = std::move(outcomes_[i]);
    if (outcome.token != nullptr) {
      outcome.token->OnWorkDone(outcome.status, outcome.size, outcome.fetched);
    }
  }
  outcomes_.clear();
  spent_ = 0;
  return std::exchange(turned_away_, false);
}

}  // namespace towline::shm
