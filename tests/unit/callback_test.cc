#include "towline/callback.h"

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <memory>

namespace towline {
namespace {

template <std::size_t kPadding>
void ExpectItMovesAndDestroysItsCapture() {
  const auto total = std::make_shared<int>();
  Callback<std::unique_ptr<int>> first = [total, padding = std::array<char, kPadding>{}](
                                             std::unique_ptr<int> n) { *total += *n + padding[0]; };
  Callback<std::unique_ptr<int>> second = std::move(first);
  second(std::make_unique<int>(3));
  EXPECT_EQ(*total, 3);
  EXPECT_EQ(total.use_count(), 2);
  second = {};
  second(nullptr);
  EXPECT_EQ(total.use_count(), 1);
}

TEST(Callback, HoldsASmallCapture) { ExpectItMovesAndDestroysItsCapture<1>(); }
TEST(Callback, HoldsALargeCapture) { ExpectItMovesAndDestroysItsCapture<1000>(); }

TEST(Callback, MayBeAssignedFromOneThatItOwns) {
  int calls = 0;
  auto inner = std::make_unique<Callback<>>([&calls] { ++calls; });
  Callback<>& owned = *inner;
  Callback<> outer = [inner = std::move(inner)] {};
  outer = std::move(owned);
  outer();
  EXPECT_EQ(calls, 1);
}

TEST(Callback, OneMadeFromNullIsEmpty) {
  EXPECT_FALSE(Callback<>(std::function<void()>()));
  EXPECT_FALSE(Callback<>(static_cast<void (*)()>(nullptr)));
  EXPECT_TRUE(Callback<>([] {}));
  static_assert(!std::is_constructible_v<Callback<>, int (*)()>);
}

}  // namespace
}  // namespace towline
