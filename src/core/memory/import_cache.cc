#include "core/memory/import_cache.h"

namespace towline::core {
namespace {

constexpr Duration kSweepInterval = std::chrono::milliseconds(250);

}  // namespace

Result<std::shared_ptr<const std::byte>> ImportCache::Import(Gpu& gpu, const IpcHandle& handle) {
  const Key key(&gpu, handle.process, handle.address);
  auto found = entries_.find(key);
  if (found == entries_.end() || found->second.serial != handle.serial ||
      found->second.size != handle.size) {
    EraseOverlapping(gpu, handle);
    found = entries_.emplace(key, Entry{handle.serial, handle.size, gpu.Import(handle)}).first;
    if (!sweep_.running()) sweep_.Start(kSweepInterval);
  }
  found->second.used |= found->second.mapping.ok();
  return found->second.mapping;
}

// Those have been freed, and the driver may refuse their successor while they are mapped.
void ImportCache::EraseOverlapping(Gpu& gpu, const IpcHandle& handle) {
  const Key start(&gpu, handle.process, handle.address);
  for (auto next = entries_.lower_bound({&gpu, handle.process, handle.address + handle.size});
       next != entries_.begin();) {
    const auto& [key, entry] = *std::prev(next);
    const auto& [owner, process, address] = key;
    if (Key(owner, process, address + entry.size) <= start) break;
    entries_.erase(std::prev(next));
  }
  entries_.erase(start);
}

void ImportCache::Sweep() {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = std::exchange(entry->second.used, false) ? std::next(entry) : entries_.erase(entry);
  }
  if (!entries_.empty()) sweep_.Start(kSweepInterval);
}

}  // namespace towline::core
