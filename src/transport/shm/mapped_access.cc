#include "transport/shm/mapped_access.h"

#include <algorithm>
#include <cstring>

#include "core/lane/execution.h"

namespace towline::shm {
namespace {

using Kind = core::Work::Kind;

// In bytes, so that a large access holds up nothing else for long. Small work counts for more.
constexpr std::size_t kBudgetPerRound = std::size_t{1} << 20;
constexpr std::size_t kLeastWorkCost = 4096;
constexpr std::size_t kMaxMappedRegions = 8192;

Status NoRegion() { return core::Explain(core::Verdict::kNoRegion); }

}  // namespace

std::size_t MappedAccess::Post(const core::Work& work, core::WorkToken& token) {
  if (spent_ >= kBudgetPerRound) {
    turned_away_ = true;
    return 0;
  }
  core::Work part = work;
  part.size = std::min(work.size, kBudgetPerRound);
  spent_ += std::max(part.size, kLeastWorkCost);
  std::uint64_t fetched = 0;
  Status status = Execute(part, fetched);
  outcomes_.push_back({&token, std::move(status), part.size, fetched});
  return part.size;
}

Result<const MappedAccess::Region*> MappedAccess::Find(const core::Work& work) {
  if (const auto known = regions_.find({this, work.shared_at}); known != regions_.end()) {
    return &known->second;
  }
  // Read and not mapped, which would fill the hole that a freed region has left.
  RegionHeader header{};
  if (work.shared_at > INT64_MAX ||
      pread(arena_.get(), &header, sizeof header, static_cast<off_t>(work.shared_at)) !=
          sizeof header ||
      work.region != core::RegionToken{header.open, header.token} || header.size > INT64_MAX) {
    return NoRegion();
  }
  if (regions_.size() == kMaxMappedRegions) regions_.clear();
  Result<Mapping> mapping = Mapping::Create(arena_.get(), work.shared_at, PageSize() + header.size,
                                            Mapping::Mode::kReadWrite);
  if (!mapping.ok()) return mapping.status().WithDelivery(Delivery::kNotDelivered);
  mapping->As<RegionHeader>().visited = 1;
  return &(regions_[{this, work.shared_at}] = {
               *std::move(mapping),
               work.region,
               header.size,
               {header.may_get != 0, header.may_put != 0, header.may_atomic != 0}});
}

Status MappedAccess::Execute(const core::Work& work, std::uint64_t& fetched) {
  const Result<const Region*> found = Find(work);
  if (!found.ok()) return found.status();
  const Region& region = **found;
  if (work.region != region.token) return NoRegion();
  const auto revoked = [&] {
    if (region.mapping.As<RegionHeader>().open == work.region[0]) return false;
    regions_.erase({this, work.shared_at});
    return true;
  };
  if (revoked()) return NoRegion();
  if (const Status status = core::Explain(core::Judge(region.size, region.rights, 0, work));
      !status.ok()) {
    return status;
  }

  std::byte* remote = region.mapping.bytes().last(region.size).data() + work.offset;
  if (work.kind == Kind::kAtomic) {
    fetched = core::ExecuteAtomic(work, remote);
  } else {
    const bool put = work.kind == Kind::kPut;
    std::memmove(put ? remote : work.local, put ? work.local : remote, work.size);
  }
  // If it is still open after this, the owner has yet to move it, and will take our bytes along.
  FullFence();
  if (!revoked()) return {};
  return work.kind == Kind::kGet ? NoRegion() : core::Explain(core::Verdict::kCutShort);
}

void MappedAccess::Abandon(const core::WorkToken& token) {
  for (Outcome& outcome : outcomes_) {
    if (outcome.token == &token) outcome.token = nullptr;
  }
}

bool MappedAccess::Report() {
  // By index, because a call up may post more.
  for (std::size_t i = 0; i < outcomes_.size(); ++i) {  // NOLINT(*-loop-convert)
    const Outcome outcome = std::move(outcomes_[i]);
    if (outcome.token != nullptr)
      outcome.token->OnWorkDone(outcome.status, outcome.size, outcome.fetched);
  }
  outcomes_.clear();
  spent_ = 0;
  return std::exchange(turned_away_, false);
}

void MappedAccess::Close() {
  outcomes_.clear();
  absl::erase_if(regions_, [this](const auto& entry) { return entry.first.first == this; });
  arena_ = {};
}

}  // namespace towline::shm
