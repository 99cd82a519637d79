// An atomic drawn at random, and what it must make of its word.
#pragma once

#include "support/random.h"
#include "towline/endpoint.h"

namespace towline::test {

template <typename Word>
struct RandomAtomic {
  RandomAtomic(Random& random, Word old)
      : op(random.OneIn(6) ? std::nullopt
                           : std::optional(static_cast<AtomicOp>(random.Between(0, 4)))),
        operand(static_cast<Word>(random.OneIn(4) ? 0 : random.Between(0, UINT64_MAX))),
        expected(static_cast<Word>(random.OneIn(2) ? old : random.Between(0, 1))),
        result(AppliedTo(old)) {}

  Request Start(Endpoint& endpoint, const RemoteKey& key, std::uint64_t offset) const {
    if constexpr (sizeof(Word) == 4) {
      return op ? endpoint.Atomic32(key, offset, *op, operand)
                : endpoint.CompareSwap32(key, offset, expected, operand);
    } else {
      return op ? endpoint.Atomic64(key, offset, *op, operand)
                : endpoint.CompareSwap64(key, offset, expected, operand);
    }
  }

  Word AppliedTo(Word old) const {
    if (!op) return old == expected ? operand : old;
    switch (*op) {
      case AtomicOp::kAdd: return old + operand;
      case AtomicOp::kSwap: return operand;
      case AtomicOp::kAnd: return old & operand;
      case AtomicOp::kOr: return old | operand;
      case AtomicOp::kXor: break;
    }
    return old ^ operand;
  }

  std::optional<AtomicOp> op;  // None for a compare-swap.
  Word operand;
  Word expected;
  Word result;
};

}  // namespace towline::test
