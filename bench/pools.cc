// Taking a window of blocks and giving them back, beside the system's allocator.
#include <benchmark/benchmark.h>

#include <array>
#include <new>

#include "core/base/block_pool.h"

namespace towline::core {
namespace {

struct SystemAllocator {
  static void* Allocate(std::size_t bytes) { return ::operator new(bytes); }
  static void Free(void* block, std::size_t) { ::operator delete(block); }
};

template <typename Allocator>
void AllocateAndFree(benchmark::State& state) {
  const auto bytes = static_cast<std::size_t>(state.range(0));
  Allocator allocator;
  std::array<void*, 256> blocks{};
  while (state.KeepRunningBatch(blocks.size())) {
    for (void*& block : blocks) block = allocator.Allocate(bytes);
    benchmark::DoNotOptimize(blocks);
    for (void* block : blocks) allocator.Free(block, bytes);
  }
}
BENCHMARK(AllocateAndFree<BlockPool>)->Arg(256)->Arg(64 << 10);
BENCHMARK(AllocateAndFree<SystemAllocator>)->Arg(256)->Arg(64 << 10);

}  // namespace
}  // namespace towline::core
