#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/base/runtime.h"
#include "core/memory/gpu.h"

namespace towline::core {

// Host memory that a GPU's data passes through. It lasts as long as any copy of this.
struct Staged {
  std::shared_ptr<void> owner;
  MutableBytes bytes;
};

// Hands out pinned memory, up to a limit, from blocks that it makes as they are needed. Past that
// it hands out ordinary memory, which is slower. Waiting instead would let peers that have stalled
// hold up all others, and each user bounds what it takes anyway.
class StagingPool {
 public:
  static constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

  explicit StagingPool(Runtime& runtime) : runtime_(runtime) {}
  StagingPool(const StagingPool&) = delete;
  StagingPool& operator=(const StagingPool&) = delete;
  // All that it has handed out must be gone.
  ~StagingPool() = default;

  Staged Take(Gpu& gpu, std::size_t size);

 private:
  bool OpenBlock(Gpu& gpu);
  bool AddBlock(Gpu& gpu);

  Runtime& runtime_;
  std::optional<Instant> failed_at_;  // Of the last block that could not be pinned.
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::vector<std::byte*> free_;  // It has room for all.
  Staged open_;                   // What is left of the latest block.
};

}  // namespace towline::core
