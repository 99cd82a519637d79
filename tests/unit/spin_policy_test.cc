#include "core/worker/spin_policy.h"

#include <atomic>
#include <thread>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

TEST(SpinPolicy, ItSpinsLongerOnlyWherePreparingToSleepIsSlowEachTime) {
  core::SpinPolicy policy;
  const Duration usual = core::Settings().spin;
  for (const Duration cost : {2us, 5000us, 2us, 5000us}) {
    policy.OnPreparedToSleep(cost);
    EXPECT_LT(policy.least_spin(), usual);
  }
  policy.OnPreparedToSleep(5ms);
  EXPECT_EQ(policy.least_spin(), 1ms);
  policy.OnPreparedToSleep(2us);
  EXPECT_LT(policy.least_spin(), usual);
}

TEST(SpinPolicy, ItBacksOffFurtherWhileAnotherThreadWantsItsCpu) {
  Child child([](const Line&) {
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    const std::jthread rival([](const std::stop_token& stop) {
      while (!stop.stop_requested()) sched_yield();
    });
    core::SpinPolicy policy;
    EXPECT_TRUE(policy.ShouldSpin());
    int skipped = 0;
    for (int spins = 0; skipped < 100 && spins < 10'000'000; ++spins) {
      policy.OnSpunInVain(core::SpinPolicy::IsCpuContended());
      for (skipped = 0; !policy.ShouldSpin();) ++skipped;
    }
    EXPECT_GE(skipped, 100);
  });
  EXPECT_EQ(child.Join(), "exit 0");
}

}  // namespace
}  // namespace towline::test
