// How the provider divides Towline's tags and handlers. docs/wire-format.md has the same.
#pragma once

#include "towline/types.h"

namespace towline::provider {

// The two highest bits are the provider's, and the rest are the application's.
inline constexpr Tag kUntaggedBit = Tag{1} << 63;
inline constexpr Tag kHasDataBit = Tag{1} << 62;
inline constexpr Tag kTagBits = kHasDataBit - 1;

// An untagged message has no other bits, which leaves the tags above it to the provider's own.
inline constexpr TagMatch kAnyUntagged(kUntaggedBit, ~kHasDataBit);
inline constexpr Tag kNameTag = kUntaggedBit + 1;
inline constexpr Tag kStagingTag = kUntaggedBit + 2;
inline constexpr Tag kFirstReplyTag = kUntaggedBit + 3;

inline constexpr HandlerId kAccessHandler = 0;
inline constexpr HandlerId kIntroductionHandler = 1;  // Its header is the sender's ServiceName.

}  // namespace towline::provider
