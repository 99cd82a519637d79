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
  kCutShort = 4,  // The region was revoked while this put was landing.
};

// Whether a region of that size and at that address allows the work.
AccessResult CheckAccess(std::uint64_t size, Rights rights, std::uint64_t address,
                         const Work& work);
Status ToStatus(AccessResult result);

// The value that an atomic leaves in place of `old`.
std::uint64_t Apply(const Work& atomic, std::uint64_t old);
// Returns the old value. `word` must be aligned to the work's size.
std::uint64_t ExecuteAtomic(const Work& atomic, std::byte* word);

}  // namespace towline::core
