// Runs the target that TOWLINE_TEST_FUZZ_TARGET names. scripts/fuzz drives it.
#include <cstdlib>

#include "fuzz/targets.h"

// NOLINTNEXTLINE(*-internal-linkage)
extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  using towline::test::FuzzTarget;
  using towline::test::kFuzzTargets;
  static const auto kRun = [] {
    GTEST_FLAG_SET(throw_on_failure, true);
    const char* name = std::getenv("TOWLINE_TEST_FUZZ_TARGET");  // NOLINT(*-mt-unsafe)
    const auto* target =
        std::ranges::find(kFuzzTargets, name == nullptr ? "" : name, &FuzzTarget::name);
    if (target == kFuzzTargets.end()) throw std::invalid_argument("there is no such target");
    return target->run;
  }();
  kRun({data, size});
  return 0;
}
