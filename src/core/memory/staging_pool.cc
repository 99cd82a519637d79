#include "core/memory/staging_pool.h"

#include <new>

namespace towline::core {
namespace {

// Whole pages of any size, so that nothing else is pinned with it.
constexpr std::align_val_t kBlockAlignment{std::size_t{64} << 10};
constexpr Duration kPauseAfterFailure = std::chrono::seconds(1);

}  // namespace

StagingPool::~StagingPool() {
  open_ = {};
  for (const auto& [gpu, bytes] : blocks_) {
    gpu->Unpin(bytes);
    ::operator delete(bytes.data(), kBlockAlignment);
  }
}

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
  const MutableBytes block(static_cast<std::byte*>(::operator new(kBlockBytes, kBlockAlignment)),
                           kBlockBytes);
  if (const Status pinned = gpu.Pin(block); !pinned.ok()) {
    ::operator delete(block.data(), kBlockAlignment);
    runtime_.log(std::exchange(failed_at_, now) ? LogLevel::kDebug : LogLevel::kWarning,
                 "op=copy goes on with %d MiB of pinned memory: %s", blocks_.size(),
                 pinned.ToString());
    return false;
  }
  blocks_.push_back({&gpu, block});
  free_.push_back(block.data());
  return true;
}

}  // namespace towline::core
