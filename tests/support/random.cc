#include "support/random.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <iostream>
#include <string>

namespace towline::test {
namespace {

std::uint64_t ChooseSeed() {
  const char* text = std::getenv("TOWLINE_TEST_SEED");  // NOLINT(*-mt-unsafe)
  const std::uint64_t seed = text == nullptr ? 1 : std::stoull(text);
  std::cout << "TOWLINE_TEST_SEED=" << seed << '\n' << std::flush;
  return seed;
}

std::mt19937_64 MakeEngine(std::uint64_t stream) {
  static const std::uint64_t kSeed = ChooseSeed();
  std::seed_seq sequence{kSeed, kSeed >> 32, stream, stream >> 32};
  return std::mt19937_64(sequence);
}

}  // namespace

Random::Random(std::uint64_t stream) : engine_(MakeEngine(stream)) {}

std::uint64_t Random::Skewed(std::uint64_t high) {
  const std::uint64_t bits = Between(0, std::bit_width(high));
  return Between(0, std::min(high, (std::uint64_t{1} << bits) - 1));
}

}  // namespace towline::test
