#pragma once

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace towline::test {

// Those that a simulation runs.
struct Seeds {
  static Seeds FromEnvironment() {
    const char* text = std::getenv("TOWLINE_TEST_SEEDS");  // NOLINT(*-mt-unsafe)
    const std::pair<std::string, std::string> ends =
        absl::StrSplit(text == nullptr ? "1-500" : text, absl::MaxSplits('-', 1));
    Seeds seeds;
    if (!absl::SimpleAtoi(ends.first, &seeds.first) ||
        !absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second, &seeds.last) ||
        seeds.last < seeds.first) {
      throw std::invalid_argument("TOWLINE_TEST_SEEDS must be FIRST-LAST, or one seed");
    }
    return seeds;
  }

  std::uint64_t first = 0;
  std::uint64_t last = 0;
};

}  // namespace towline::test
