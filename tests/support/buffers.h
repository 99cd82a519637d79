// Message contents whose damage shows.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "towline/types.h"

namespace towline::test {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

using Buffer = std::vector<std::byte>;

// Differs from salt to salt and never repeats, so a misplaced or stale piece does not pass.
Buffer Pattern(std::size_t size, std::uint64_t salt = 0);
// What a buffer is filled with when nothing may touch it.
Buffer Poison(std::size_t size);

// These five take GPU memory too.
void Fill(MutableBytes buffer, std::byte value);
void FillWithPoison(MutableBytes buffer);
void CopyTo(MutableBytes to, Bytes from);
Buffer OnHost(Bytes bytes);

// Names the first difference, where EXPECT_EQ would print megabytes.
testing::AssertionResult SameBytes(Bytes actual, Bytes expected);

inline Bytes BytesOf(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view TextOf(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace towline::test
