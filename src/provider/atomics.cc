#include "provider/atomics.h"

#include <rdma/fi_errno.h>

#include <array>
#include <atomic>
#include <complex>
#include <cstring>
#include <type_traits>

#include "provider/info.h"

namespace towline::provider {
namespace {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

template <typename T>
constexpr bool kIsOrdered = !std::is_class_v<T>;  // The classes are complex numbers.
template <typename T>
constexpr bool kIsInteger = kIsOrdered<T> && !std::is_floating_point_v<T>;

template <typename T>
T CombineIntegers(fi_op op, T value, T operand, T compare) {
  switch (op) {
    // These two wrap around, also for signed types.
    case FI_SUM: __builtin_add_overflow(value, operand, &value); return value;
    case FI_PROD: __builtin_mul_overflow(value, operand, &value); return value;
    case FI_BOR: return static_cast<T>(value | operand);
    case FI_BAND: return static_cast<T>(value & operand);
    case FI_BXOR: return static_cast<T>(value ^ operand);
    default: return static_cast<T>((operand & compare) | (value & ~compare));
  }
}

template <typename T>
bool Replaces(fi_op op, T value, T operand, T compare) {
  if constexpr (kIsOrdered<T>) {
    switch (op) {
      case FI_MIN: return operand < value;
      case FI_MAX: return operand > value;
      case FI_CSWAP_LE: return compare <= value;
      case FI_CSWAP_LT: return compare < value;
      case FI_CSWAP_GE: return compare >= value;
      case FI_CSWAP_GT: return compare > value;
      default: break;
    }
  }
  return op == FI_ATOMIC_WRITE || (op == FI_CSWAP) == (compare == value);
}

bool IsBitwise(fi_op op) {
  return op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;
}
bool NeedsOrder(fi_op op) { return op <= FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT); }

template <typename T>
T Combine(fi_op op, T value, T operand, T compare) {
  const auto truth = [](bool holds) { return holds ? T(1) : T(0); };
  if (op == FI_LOR) return truth(value != T(0) || operand != T(0));
  if (op == FI_LAND) return truth(value != T(0) && operand != T(0));
  if (op == FI_LXOR) return truth((value != T(0)) != (operand != T(0)));
  if (op != FI_SUM && op != FI_PROD && !IsBitwise(op)) {
    return Replaces(op, value, operand, compare) ? operand : value;
  }
  if constexpr (kIsInteger<T>) {
    return CombineIntegers(op, value, operand, compare);
  } else {
    return op == FI_SUM ? value + operand : value * operand;
  }
}

// Puts what it was before into `result`, unless that is null.
template <typename T>
void Update(std::byte* element, fi_op op, T operand, T compare, std::byte* result) {
  if constexpr (sizeof(T) <= sizeof(std::uint64_t)) {
    if (reinterpret_cast<std::uintptr_t>(element) % sizeof(T) == 0) {
      const std::atomic_ref word(*reinterpret_cast<T*>(element));
      T value = word.load();
      while (op != FI_ATOMIC_READ &&
             !word.compare_exchange_weak(value, Combine(op, value, operand, compare))) {
      }
      if (result != nullptr) std::memcpy(result, &value, sizeof value);
      return;
    }
  }
  if (result != nullptr) std::memcpy(result, element, sizeof(T));
  if (op == FI_ATOMIC_READ) return;
  T value{};
  std::memcpy(&value, element, sizeof value);
  const T combined = Combine(op, value, operand, compare);
  std::memcpy(element, &combined, sizeof combined);
}

template <typename T>
void Apply(fi_op op, MutableBytes target, AtomicArguments& arguments) {
  const auto take = [](const std::byte*& from) {
    T value{};
    if (from == nullptr) return value;
    std::memcpy(&value, from, sizeof value);
    from += sizeof value;
    return value;
  };
  for (std::size_t at = 0; at < target.size(); at += sizeof(T)) {
    Update(&target[at], op, take(arguments.operands), take(arguments.compares), arguments.results);
    if (arguments.results != nullptr) arguments.results += sizeof(T);
  }
}

struct Datatype {
  std::size_t size;
  bool is_ordered;
  bool is_integer;
  void (*apply)(fi_op, MutableBytes, AtomicArguments&);
};

template <typename... T>
constexpr std::array kDescribed{Datatype{sizeof(T), kIsOrdered<T>, kIsInteger<T>, Apply<T>}...};

// In the order of fi_datatype.
constexpr auto kDatatypes =
    kDescribed<std::int8_t, std::uint8_t, std::int16_t, std::uint16_t, std::int32_t, std::uint32_t,
               std::int64_t, std::uint64_t, float, double, std::complex<float>,
               std::complex<double>, long double, std::complex<long double>, Int128, Uint128>;
static_assert(kDatatypes.size() == FI_UINT128 + 1);

}  // namespace

int QueryAtomic(fi_datatype datatype, fi_op op, fi_atomic_attr* attributes, std::uint64_t flags) {
  if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
  if (datatype >= kDatatypes.size() || op > FI_MSWAP) return -FI_EOPNOTSUPP;
  const Datatype& type = kDatatypes[datatype];
  if ((op >= FI_CSWAP) != (flags == FI_COMPARE_ATOMIC) || (op == FI_ATOMIC_READ && flags == 0) ||
      (IsBitwise(op) && !type.is_integer) || (NeedsOrder(op) && !type.is_ordered)) {
    return -FI_EOPNOTSUPP;
  }
  if (attributes != nullptr)
    *attributes = {.count = kMaxAtomicBytes / type.size, .size = type.size};
  return 0;
}

void ApplyAtomic(fi_datatype datatype, fi_op op, MutableBytes target, AtomicArguments& arguments) {
  kDatatypes[datatype].apply(op, target, arguments);
}

}  // namespace towline::provider
