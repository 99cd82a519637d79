#include "support/buffers.h"

#include <algorithm>
#include <cstring>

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

void FillWithPoison(MutableBytes buffer) {
  if (!buffer.empty()) std::memset(buffer.data(), 0xee, buffer.size());
}

testing::AssertionResult SameBytes(Bytes actual, Bytes expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(actual, expected).in1 - actual.begin() << " of "
         << actual.size() << " differs";
}

}  // namespace towline::test
