// The arithmetic of fi_atomic(3).
#pragma once

#include <rdma/fi_atomic.h>

#include "towline/types.h"

namespace towline::provider {

// As fi_query_atomic: `flags` is FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC or neither.
int QueryAtomic(fi_datatype datatype, fi_op op, fi_atomic_attr* attributes, std::uint64_t flags);

// Each as long as the target, or null if the operation has none.
struct AtomicArguments {
  const std::byte* operands = nullptr;
  const std::byte* compares = nullptr;
  std::byte* results = nullptr;
};

// For what QueryAtomic has accepted, and moves `arguments` past what it has used. An aligned
// element of up to 8 bytes is also atomic with what other threads and processes do to it.
void ApplyAtomic(fi_datatype datatype, fi_op op, MutableBytes target, AtomicArguments& arguments);

}  // namespace towline::provider
