// Runs the seeds in TOWLINE_TEST_SEEDS, which is FIRST-LAST, or one seed whose trace is printed.
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "simulation/simulation.h"
#include "support/process.h"
#include "support/seeds.h"

namespace towline::simulation {
namespace {

std::string TraceOf(std::uint64_t seed) {
  Simulation simulation(seed);
  simulation.Run();
  return simulation.trace();
}

class WholeStack : public testing::Test {
 protected:
  // A crowd takes up to a dozen descriptors for each node.
  static void SetUpTestSuite() {
    rlimit limit{};
    ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = limit.rlim_max;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  }
};

TEST_F(WholeStack, KeepsTheGuarantees) {
  const auto [first, last] = test::Seeds::FromEnvironment();
  std::cout << "TOWLINE_TEST_SEEDS=" << first << '-' << last << '\n';
  // Faulting the workers' buffers in anew would take as long as all else.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // NOLINT(*-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 1 << 30);   // NOLINT(*-mt-unsafe)
  TraceOf(0);                           // libuv keeps descriptors from its first use.
  const auto before = test::Resources::OfThisProcess();
  std::map<std::string_view, std::uint64_t> outcomes;
  for (std::uint64_t seed = first; seed <= last; ++seed) {
    {
      Simulation simulation(seed, first == last ? &std::cout : nullptr);
      simulation.Run();
      for (const Operation& operation : simulation.ledger().operations()) {
        ++outcomes[operation.outcome ? ToString(operation.outcome->status.code()) : "dropped"];
      }
    }
    ASSERT_FALSE(HasFailure()) << "see its trace with TOWLINE_TEST_SEEDS=" << seed;
  }
  EXPECT_EQ(test::Resources::OfThisProcess(), before);
  for (const auto& [outcome, count] : outcomes) std::cout << count << '\t' << outcome << '\n';
}

TEST_F(WholeStack, ASeedReplaysExactly) {
  const auto [first, last] = test::Seeds::FromEnvironment();
  for (std::uint64_t seed = first; seed <= first + ((last - first) / 20); ++seed) {
    const std::string one = TraceOf(seed);
    const std::string other = TraceOf(seed);
    const auto agreed =
        static_cast<std::size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
    const std::size_t from = agreed - std::min<std::size_t>(agreed, 1000);
    ASSERT_EQ(one.substr(from, 2000), other.substr(from, 2000)) << "TOWLINE_TEST_SEEDS=" << seed;
  }
}

}  // namespace
}  // namespace towline::simulation
