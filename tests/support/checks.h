// Assertions on outcomes. A failure prints the whole status.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "towline/towline.h"

namespace towline::test {

// Takes whatever carries a status.
struct Outcome {
  // NOLINTBEGIN(*-explicit-*)
  Outcome(Status status) : status(std::move(status)) {}
  Outcome(const Completion& completion) : status(completion.status) {}
  template <typename T>
  Outcome(const Result<T>& result) : status(result.status()) {}
  // NOLINTEND(*-explicit-*)

  Status status;
};

testing::AssertionResult Is(const Outcome& outcome, Code code,
                            std::optional<Delivery> delivery = std::nullopt);
testing::AssertionResult Contains(std::string_view text, std::string_view part);

// For set-up that a test cannot go on without. The exception fails the test.
template <typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// Of a worker or an endpoint. Empty if no such message is there yet.
Message ClaimNow(auto& source, TagMatch match) {
  Message message;
  source.Claim(match, message).Cancel();
  return message;
}

// Of an address or a key that lasts only for the statement.
Bytes Encoded(const auto& name) { return name.bytes(); }

constexpr SendMode SynchronousIf(bool condition) {
  return condition ? SendMode::kSynchronous : SendMode::kStandard;
}

}  // namespace towline::test

#define EXPECT_OK(...) EXPECT_TRUE(::towline::test::Is((__VA_ARGS__), ::towline::Code::kOk))
#define ASSERT_OK(...) ASSERT_TRUE(::towline::test::Is((__VA_ARGS__), ::towline::Code::kOk))
// EXPECT_FAILS(outcome, code) or EXPECT_FAILS(outcome, code, delivery).
#define EXPECT_FAILS(...) EXPECT_TRUE(::towline::test::Is(__VA_ARGS__))
#define EXPECT_CONTAINS(text, part) EXPECT_TRUE(::towline::test::Contains(text, part))
