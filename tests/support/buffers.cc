#include "support/buffers.h"

#include <algorithm>
#include <cstring>

#include "support/cuda.h"

namespace towline::test {

Buffer Pattern(std::size_t size, std::uint64_t salt) {
  Buffer buffer(size);
  std::uint64_t word = (salt + 1) * 0x9e3779b97f4a7c15;
  for (std::size_t offset = 0; offset < size; offset += sizeof word) {
    word = (word ^ (word >> 29)) * 0xbf58476d1ce4e5b9;
    std::memcpy(&buffer[offset], &word, std::min(sizeof word, size - offset));
  }
  return buffer;
}

Buffer Poison(std::size_t size) {
  Buffer buffer(size);
  FillWithPoison(buffer);
  return buffer;
}

void Fill(MutableBytes buffer, std::byte value) {
  if (buffer.empty()) return;
  if (cuda::IsOnGpu(buffer.data())) return cuda::Fill(buffer, value);
  std::memset(buffer.data(), std::to_integer<int>(value), buffer.size());
}

void FillWithPoison(MutableBytes buffer) { Fill(buffer, std::byte{0xee}); }

void CopyTo(MutableBytes to, Bytes from) {
  if (from.empty()) return;
  if (cuda::IsOnGpu(to.data()) || cuda::IsOnGpu(from.data()))
    return cuda::Copy(to.data(), from.data(), from.size());
  std::memcpy(to.data(), from.data(), from.size());
}

Buffer OnHost(Bytes bytes) {
  Buffer copy(bytes.size());
  CopyTo(copy, bytes);
  return copy;
}

// NOLINTNEXTLINE(misc-no-recursion)
testing::AssertionResult SameBytes(Bytes actual, Bytes expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  if (!actual.empty() && cuda::IsOnGpu(actual.data())) return SameBytes(OnHost(actual), expected);
  if (!actual.empty() && cuda::IsOnGpu(expected.data())) return SameBytes(actual, OnHost(expected));
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(actual, expected).in1 - actual.begin() << " of "
         << actual.size() << " differs";
}

}  // namespace towline::test
