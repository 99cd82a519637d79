// Accesses that their memory's owner can stop.
#include "transport/shm/guarded_access.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "support/buffers.h"

namespace towline::test {
namespace {

class GuardedAccess : public testing::Test {
 protected:
  void SetUp() override {
    if (!shm::CanGuardAccesses()) GTEST_SKIP() << "this process has no rseq";
  }

  std::atomic<std::uint64_t> open = 7;
  std::atomic<std::uint32_t> ended = 0;
  const shm::Guard guard{open, 7, ended};
};

TEST_F(GuardedAccess, CopiesExactlyItsBytesAtEverySizeAndAlignment) {
  const Buffer source = Pattern(700);
  for (const shm::Stores stores : {shm::Stores::kThroughCache, shm::Stores::kPastCache}) {
    for (std::size_t size = 0; size < 600; ++size) {
      for (std::size_t start = 0; start < 33; ++start) {
        Buffer actual = Poison(source.size());
        Buffer expected = actual;
        std::copy_n(&source[5], size, &expected[start]);
        ASSERT_EQ(shm::GuardedCopy(guard, &actual[start], &source[5], size, stores),
                  shm::Guarded::kDone);
        ASSERT_TRUE(SameBytes(actual, expected)) << size << " bytes at " << start;
      }
    }
  }
}

TEST_F(GuardedAccess, ACopyStopsAtTheStoreThatShutsItsGuard) {
  for (const shm::Stores stores : {shm::Stores::kThroughCache, shm::Stores::kPastCache}) {
    for (std::size_t word = 0; word < 100; ++word) {
      alignas(64) std::array<std::atomic<std::uint64_t>, 512> words{};
      words[word] = 7;
      const Buffer ones(sizeof words, std::byte{1});
      ASSERT_EQ(shm::GuardedCopy({words[word], 7, ended}, reinterpret_cast<std::byte*>(&words),
                                 ones.data(), ones.size(), stores),
                shm::Guarded::kCutShort);
      const auto is_written = [](const auto& stored) { return stored != 0; };
      // One store takes four words.
      ASSERT_EQ(std::ranges::count_if(words, is_written), (word / 4 + 1) * 4) << word;
    }
  }
}

TEST_F(GuardedAccess, NothingIsTouchedOnceEitherWordHasChanged) {
  for (const bool by_lane : {false, true}) {
    open = by_lane ? 7 : 0;
    ended = by_lane ? 1 : 0;
    Buffer memory(128);
    for (const std::size_t size : {4U, 8U}) {
      std::uint64_t operand = 1;
      EXPECT_EQ(shm::GuardedAdd(guard, memory.data(), size, operand), shm::Guarded::kRefused);
      operand = 0;
      EXPECT_EQ(shm::GuardedCompareSwap(guard, memory.data(), size, operand, 1),
                shm::Guarded::kRefused);
    }
    for (const std::size_t size : {1U, 4U, 8U, 128U}) {
      EXPECT_EQ(shm::GuardedCopy(guard, memory.data(), Pattern(size).data(), size),
                shm::Guarded::kRefused);
    }
    EXPECT_TRUE(SameBytes(memory, Buffer(128)));
  }
}

}  // namespace
}  // namespace towline::test
