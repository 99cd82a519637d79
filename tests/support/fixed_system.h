#pragma once

#include <chrono>

#include "support/random.h"

namespace towline::test {

// While one exists, the library's entropy and its few looks at the real clock are repeatable. The
// program must link fixed_system, and have one thread.
class FixedSystem {
 public:
  explicit FixedSystem(std::uint64_t stream = 0);
  FixedSystem(const FixedSystem&) = delete;
  FixedSystem& operator=(const FixedSystem&) = delete;
  ~FixedSystem();

  Random entropy;
  std::chrono::steady_clock::time_point time;
};

}  // namespace towline::test
