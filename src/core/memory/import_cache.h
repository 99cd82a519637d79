#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "core/base/timer.h"
#include "core/memory/gpu.h"

namespace towline::core {

// Other processes' allocations, as a worker has mapped them. Mapping one takes as long as copying
// hundreds of megabytes, so it is kept while it is in use. An owner names the allocation anew with
// each transfer, and so a mapping is never taken for a later one at its address. But it keeps
// memory that the owner has freed from being used again, and therefore goes once it is idle.
class ImportCache {
 public:
  explicit ImportCache(TimerQueue& timers) : sweep_(timers, [this] { Sweep(); }) {}

  // As Gpu::Import.
  Result<std::shared_ptr<const std::byte>> Import(Gpu& gpu, const IpcHandle& handle);

 private:
  using Key = std::tuple<Gpu*, std::uint64_t, std::uint64_t>;  // With the process and the address.

  struct Entry {
    std::uint64_t serial;
    std::uint64_t size;
    Result<std::shared_ptr<const std::byte>> mapping;  // A failure is as dear to repeat.
    bool used = true;                                  // Since the last sweep.
  };

  void EraseOverlapping(Gpu& gpu, const IpcHandle& handle);
  void Sweep();

  std::map<Key, Entry> entries_;
  Timer sweep_;
};

}  // namespace towline::core
