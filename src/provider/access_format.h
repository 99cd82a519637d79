// A read, write or atomic on the wire. It is an active message, whose header is an AccessHeader,
// the ranges, and an atomic's operands and compares. A write's data are its segments, none of which
// crosses the end of a range. The reply is a tagged message of the data read or fetched, with a
// Verdict as its immediate.
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>

#include <cstdint>

#include "towline/types.h"

namespace towline::provider {

enum class AccessKind : std::uint8_t { kWrite, kRead, kAtomic, kFetch, kCompare };

struct AccessHeader {
  enum Flag : std::uint8_t {
    kHasData = 1,  // For the target's completion queue. It is the message's immediate.
    kInOrder = 2,  // It takes effect after the earlier ones with this flag.
  };

  bool is_atomic() const { return kind >= AccessKind::kAtomic; }
  // As fi_query_atomic takes them.
  std::uint64_t atomic_flags() const {
    if (kind == AccessKind::kCompare) return FI_COMPARE_ATOMIC;
    return kind == AccessKind::kFetch ? FI_FETCH_ATOMIC : 0;
  }
  bool replies_with_data() const {
    return kind != AccessKind::kWrite && kind != AccessKind::kAtomic;
  }

  Tag reply_tag = 0;
  std::uint32_t range_count = 0;
  AccessKind kind = AccessKind::kWrite;
  std::uint8_t flags = 0;
  std::uint8_t datatype = 0;
  std::uint8_t op = 0;
};
static_assert(sizeof(AccessHeader) == 16 && sizeof(fi_rma_iov) == 24);

enum class Verdict : std::uint32_t { kDone, kNoSuchKey, kNotAllowed, kRevoked, kFailed };

}  // namespace towline::provider
