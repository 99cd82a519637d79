#include "core/base/copy.h"

#include "support/testbed.h"

namespace towline::test {
namespace {

TEST(Copy, IsExactAtEveryAlignmentAndAroundEachThreshold) {
  constexpr std::size_t kMargin = 128;
  const Buffer source = Pattern(4200 + kMargin);
  for (const std::size_t around : {20U, 2048U, 4096U}) {
    for (std::size_t size = around - 20; size < around + 70; ++size) {
      for (std::size_t offset = 0; offset < 64; ++offset) {
        const Bytes from = Bytes(source).subspan(size * 7 % 64, size);
        Buffer actual = Poison(size + kMargin);
        Buffer expected = actual;
        std::ranges::copy(from, &expected[offset]);
        core::Copy(&actual[offset], from);
        ASSERT_EQ(std::memcmp(actual.data(), expected.data(), actual.size()), 0)
            << size << " bytes at " << offset;
      }
    }
  }
}

}  // namespace
}  // namespace towline::test
