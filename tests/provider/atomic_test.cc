// Atomics through the provider, by fi_atomic(3).
#include <complex>
#include <numeric>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

class FabricAtomic : public FabricTest {
 protected:
  FabricAtomic() : FabricTest(Hints(kAllCaps)) {}

  // What `value` becomes. It lies at an odd address in every other call.
  template <typename T>
  T After(fi_datatype datatype, fi_op op, T value, T operand, T compare = {}) {
    const std::size_t at = calls_++ % 2;
    std::memcpy(&target[at], &value, sizeof value);
    T fetched{};
    RequireZero(op >= FI_CSWAP
                    ? fi_compare_atomic(a, &operand, 1, nullptr, &compare, nullptr, &fetched,
                                        nullptr, bob.address, at, 1, datatype, op, nullptr)
                    : fi_fetch_atomic(a, &operand, 1, nullptr, &fetched, nullptr, bob.address, at,
                                      1, datatype, op, nullptr));
    const fi_cq_err_entry done = Next(alice);
    EXPECT_EQ(std::tie(done.err, done.flags, fetched), std::tuple(0, FI_ATOMIC | FI_READ, value));
    std::memcpy(&value, &target[at], sizeof value);
    return value;
  }

  Buffer target = Buffer(32 * kKiB);
  Owned<fid_mr> region = Register(target, 1);

 private:
  std::size_t calls_ = 0;
};
TOWLINE_RUN_ON(Named("tcp", "shm"), FabricAtomic);

TEST_P(FabricAtomic, NoCallTakesANullBufferThatHasALength) {
  const fi_addr_t to = bob.address;
  std::int32_t word = 0;
  for (const std::int64_t result : {
           fi_tsend(a, nullptr, 4, nullptr, to, 1, nullptr),
           fi_inject(a, nullptr, 4, to),
           fi_recv(a, nullptr, 4, nullptr, to, nullptr),
           fi_write(a, nullptr, 4, nullptr, to, 0, 1, nullptr),
           fi_read(a, nullptr, 4, nullptr, to, 0, 1, nullptr),
           fi_atomic(a, nullptr, 1, nullptr, to, 0, 1, FI_INT32, FI_SUM, nullptr),
           fi_fetch_atomic(a, &word, 1, nullptr, nullptr, nullptr, to, 0, 1, FI_INT32, FI_SUM,
                           nullptr),
       }) {
    EXPECT_EQ(result, -FI_EINVAL);
  }
  // A read has no operand.
  RequireZero(fi_fetch_atomic(a, nullptr, 1, nullptr, &word, nullptr, to, 0, 1, FI_INT32,
                              FI_ATOMIC_READ, nullptr));
  EXPECT_EQ(Next(alice).err, 0);
}

TEST_P(FabricAtomic, EachOperationOnIntegers) {
  const std::vector<std::pair<fi_op, int>> plain = {
      {FI_MIN, -6}, {FI_MAX, 12},   {FI_SUM, 6},          {FI_PROD, -72},
      {FI_LOR, 1},  {FI_LAND, 1},   {FI_BOR, -2},         {FI_BAND, 8},
      {FI_LXOR, 0}, {FI_BXOR, -10}, {FI_ATOMIC_READ, 12}, {FI_ATOMIC_WRITE, -6}};
  for (const auto& [op, expected] : plain) {
    EXPECT_EQ(After<std::int32_t>(FI_INT32, op, 12, -6), expected) << op;
    EXPECT_EQ(After<std::int64_t>(FI_INT64, op, 12, -6), expected) << op;
  }
  // Whether it swaps if what it is given is below, at or above the target.
  const std::vector<std::pair<fi_op, std::array<bool, 3>>> comparing = {
      {FI_CSWAP, {false, true, false}},   {FI_CSWAP_NE, {true, false, true}},
      {FI_CSWAP_LE, {true, true, false}}, {FI_CSWAP_LT, {true, false, false}},
      {FI_CSWAP_GE, {false, true, true}}, {FI_CSWAP_GT, {false, false, true}}};
  for (const auto& [op, swaps] : comparing) {
    for (std::uint16_t i = 0; i < 3; ++i) {
      EXPECT_EQ(After<std::uint16_t>(FI_UINT16, op, 1, 9, i), swaps[i] ? 9 : 1) << op << " " << i;
    }
  }
  EXPECT_EQ(After<std::uint8_t>(FI_UINT8, FI_MSWAP, 0xab, 0xcd, 0x0f), 0xad);
  EXPECT_EQ(After<std::int8_t>(FI_INT8, FI_SUM, 127, 1), -128);
  EXPECT_EQ(After<std::uint64_t>(FI_UINT64, FI_MAX, 1, UINT64_MAX), UINT64_MAX);
}

TEST_P(FabricAtomic, RealAndComplexNumbers) {
  using Complex = std::complex<double>;
  EXPECT_EQ(After(FI_FLOAT, FI_SUM, 1.5F, 0.25F), 1.75F);
  EXPECT_EQ(After(FI_DOUBLE, FI_MIN, 1.5, -0.25), -0.25);
  EXPECT_EQ(After(FI_LONG_DOUBLE, FI_CSWAP, 1.5L, 3.0L, 1.5L), 3.0L);
  EXPECT_EQ(After(FI_DOUBLE_COMPLEX, FI_PROD, Complex(1, 2), Complex(3, 4)), Complex(-5, 10));
  std::size_t count = 0;
  EXPECT_EQ(fi_atomicvalid(a, FI_FLOAT, FI_BOR, &count), -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_atomicvalid(a, FI_FLOAT_COMPLEX, FI_MAX, &count), -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_atomicvalid(a, FI_INT32, FI_CSWAP, &count), -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_atomic(a, &count, 1, nullptr, bob.address, 0, 1, FI_FLOAT, FI_BOR, nullptr),
            -FI_EOPNOTSUPP);
}

TEST_P(FabricAtomic, AnArrayMayBeAsLongAsItSaysAndMustLieInTheRegion) {
  std::size_t count = 0;
  RequireZero(fi_atomicvalid(a, FI_UINT32, FI_SUM, &count));
  std::vector<std::uint32_t> operands(count + 1);
  std::iota(operands.begin(), operands.end(), 1);
  const auto add = [&](std::size_t length, std::uint64_t at) {
    return fi_atomic(a, operands.data(), length, nullptr, bob.address, at, 1, FI_UINT32, FI_SUM,
                     nullptr);
  };
  EXPECT_EQ(add(count + 1, 0), -FI_EMSGSIZE);
  RequireZero(add(2, target.size() - 4));
  EXPECT_EQ(Next(alice).err, FI_EACCES);
  EXPECT_TRUE(SameBytes(target, Buffer(target.size())));
  RequireZero(add(count, 0));
  EXPECT_EQ(Next(alice).flags, FI_ATOMIC | FI_WRITE);
  operands.back() = 0;
  const Bytes expected = std::as_bytes(std::span(operands));
  EXPECT_TRUE(SameBytes(Bytes(target).first(expected.size()), expected));
}

TEST_P(FabricAtomic, AFetchSeesEveryEarlierInject) {
  constexpr std::uint64_t kCount = 5000;
  for (std::uint64_t i = 1; i <= kCount; ++i) {
    RequireZero(
        Insist([&] { return fi_inject_atomic(a, &i, 1, bob.address, 0, 1, FI_UINT64, FI_SUM); }));
  }
  std::uint64_t sum = 0;
  RequireZero(fi_fetch_atomic(a, nullptr, 1, nullptr, &sum, nullptr, bob.address, 0, 1, FI_UINT64,
                              FI_ATOMIC_READ, nullptr));
  EXPECT_EQ(Next(alice).err, 0);
  EXPECT_EQ(sum, kCount * (kCount + 1) / 2);
}

}  // namespace
}  // namespace towline::test
