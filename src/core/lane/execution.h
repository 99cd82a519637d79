// The checks and the atomics of one-sided work, wherever a CPU executes it.
#pragma once

#include "core/lane/remote_access.h"

namespace towline::core {

// How an access to a region ended. The numbers are those on the wire.
enum class AccessResult : std::uint8_t {
  kDone = 0,
  kNoRegion = 1,
  kOutOfBounds = 2,
  kForbidden = 3,
  kCutShort = 4,     // The region was revoked while this put was landing.
  kNoReference = 5,  // It cannot be done by IpcReference, so ask again with plain bytes.
  kGpuFailed = 6,    // The response's payload says why.
};

// Whether a region of that size and at that address allows the work.
inline AccessResult CheckAccess(std::uint64_t size, Rights rights, std::uint64_t address,
                                const Work& work) {
  if (work.size > size || work.offset > size - work.size) return AccessResult::kOutOfBounds;
  bool allowed = work.kind == Work::Kind::kPut ? rights.put : rights.get;
  if (work.kind == Work::Kind::kAtomic) {
    allowed = rights.atomic && ((address + work.offset) & (work.size - 1)) == 0;
  }
  return allowed ? AccessResult::kDone : AccessResult::kForbidden;
}

Status ToStatus(AccessResult result);

// The value that an atomic leaves in place of `old`.
std::uint64_t Apply(const Work& atomic, std::uint64_t old);
// Returns the old value. `word` must be aligned to the work's size.
std::uint64_t ExecuteAtomic(const Work& atomic, std::byte* word);

}  // namespace towline::core
