#pragma once

#include <cstdint>
#include <random>

namespace towline::test {

// Random numbers that a test can replay. The seed is TOWLINE_TEST_SEED, or 1; it is printed once.
class Random {
 public:
  // Different streams of one seed are independent.
  explicit Random(std::uint64_t stream = 0);

  // Both ends are included.
  std::uint64_t Between(std::uint64_t low, std::uint64_t high) {
    return std::uniform_int_distribution(low, high)(engine_);
  }
  bool OneIn(std::uint64_t n) { return Between(1, n) == 1; }
  // From 0 to `high`, with each order of magnitude as likely as the next.
  std::uint64_t Skewed(std::uint64_t high);

 private:
  std::mt19937_64 engine_;
};

}  // namespace towline::test
