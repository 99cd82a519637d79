#include "core/lane/execution.h"

#include <atomic>

namespace towline::core {
namespace {

template <typename Word>
Word UpdateWord(const Work& atomic, std::byte* address) {
  const std::atomic_ref word(*reinterpret_cast<Word*>(address));
  Word old = word.load();
  while (!word.compare_exchange_weak(old, static_cast<Word>(Apply(atomic, old)))) {
  }
  return old;
}

}  // namespace

Status ToStatus(AccessResult result) {
  const auto untouched = [](const char* why) {
    return Status(Code::kRemoteAccess, why).WithDelivery(Delivery::kNotDelivered);
  };
  switch (result) {
    case AccessResult::kDone: return {};
    case AccessResult::kNoRegion: return untouched("the key is wrong, or has been revoked");
    case AccessResult::kOutOfBounds: return untouched("the access passes the end of the region");
    case AccessResult::kForbidden: return untouched("the key does not allow this operation");
    case AccessResult::kNoReference: return Status(Code::kUnavailable);
    case AccessResult::kGpuFailed: return Status(Code::kDevice).WithDelivery(Delivery::kUnknown);
    case AccessResult::kCutShort: break;
  }
  return Status(Code::kRemoteAccess, "the region was revoked during the put")
      .WithDelivery(Delivery::kUnknown);
}

std::uint64_t Apply(const Work& atomic, std::uint64_t old) {
  switch (atomic.op) {
    case AtomicKind::kAdd: return old + atomic.operand;
    case AtomicKind::kSwap: return atomic.operand;
    case AtomicKind::kCompareSwap: return old == atomic.expected ? atomic.operand : old;
    case AtomicKind::kAnd: return old & atomic.operand;
    case AtomicKind::kOr: return old | atomic.operand;
    case AtomicKind::kXor: break;
  }
  return old ^ atomic.operand;
}

std::uint64_t ExecuteAtomic(const Work& atomic, std::byte* word) {
  return atomic.size == 4 ? UpdateWord<std::uint32_t>(atomic, word)
                          : UpdateWord<std::uint64_t>(atomic, word);
}

}  // namespace towline::core
