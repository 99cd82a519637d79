#include "core/memory/staging_pool.h"

#include <utility>

namespace towline::core {
namespace {

constexpr Duration kPauseAfterFailure = std::chrono::seconds(1);

}  // namespace

Staged StagingPool::Take(Gpu& gpu, std::size_t size) {
  if (size > open_.bytes.size() && (size > kBlockBytes || !OpenBlock(gpu))) {
    auto pageable = std::make_shared_for_overwrite<std::byte[]>(size);  // NOLINT(*-c-arrays)
    const MutableBytes bytes(pageable.get(), size);
    return {std::move(pageable), bytes};
  }
  Staged staged{open_.owner, open_.bytes.first(size)};
  open_.bytes = open_.bytes.subspan(size);
  return staged;
}

bool StagingPool::OpenBlock(Gpu& gpu) {
  open_ = {};
  if (free_.empty() && !AddBlock(gpu)) return false;
  std::byte* const block = free_.back();
  free_.pop_back();
  const auto give_back = [this](std::byte* unused) { free_.push_back(unused); };
  open_ = {std::shared_ptr<std::byte>(block, give_back), {block, kBlockBytes}};
  return true;
}

bool StagingPool::AddBlock(Gpu& gpu) {
  const std::size_t count = blocks_.size() + 1;
  if (count * kBlockBytes > runtime_.settings.pinned_memory) return false;
  const Instant now = runtime_.clock->Now();
  if (failed_at_ && now - *failed_at_ < kPauseAfterFailure) return false;
  blocks_.reserve(count);
  free_.reserve(count);
  const Result<std::shared_ptr<std::byte>> block = gpu.AllocatePinned(kBlockBytes);
  if (!block.ok()) {
    runtime_.log(std::exchange(failed_at_, now) ? LogLevel::kDebug : LogLevel::kWarning,
                 "op=copy goes on with %d MiB of pinned memory: %s", blocks_.size(),
                 block.status().ToString());
    return false;
  }
  blocks_.push_back(*block);
  free_.push_back(block->get());
  return true;
}

}  // namespace towline::core
