#include "core/base/timer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <memory>

#include "support/random.h"

namespace towline::core {
namespace {

using namespace std::chrono_literals;

class Timers : public testing::Test, public Clock {
 protected:
  Instant Now() const override { return now; }
  void Advance(Duration time) { queue.Fire(now += time); }

  Instant now{};
  TimerQueue queue{*this};
};

TEST_F(Timers, EachFiresOnceAtItsTimeUnlessStoppedOrRestarted) {
  test::Random random;
  std::vector<Instant> due(200, kNever);
  std::deque<Timer> timers;
  Instant latest{};
  std::deque<std::function<void()>> checks;
  for (Instant& expiry : due) {
    timers.emplace_back(queue, std::ref(checks.emplace_back([this, &expiry, &latest] {
                          EXPECT_LE(expiry, now);
                          EXPECT_GE(expiry, latest);
                          latest = std::exchange(expiry, kNever);
                        })));
  }
  for (int step = 0; step < 10'000 && !HasFailure(); ++step) {
    const std::size_t chosen = random.Between(0, due.size() - 1);
    const Duration delay = random.OneIn(5) ? kForever : Duration(random.Skewed(10'000));
    timers[chosen].Start(delay);
    due[chosen] = After(now, delay);
    Advance(Duration(random.Between(0, 10)));
    ASSERT_EQ(queue.next_expiry(), std::ranges::min(due));
    ASSERT_GT(queue.next_expiry(), now);
  }
}

TEST_F(Timers, OneThatKeepsRestartingItselfDoesNotTrapFire) {
  int fired = 0;
  std::unique_ptr<Timer> timer;
  const auto restart = [&] {
    ++fired;
    timer->Start(0s);
  };
  timer = std::make_unique<Timer>(queue, std::ref(restart));
  timer->Start(0s);
  Advance(0s);
  EXPECT_EQ(fired, 1);
}

TEST_F(Timers, APatientOneCountsAStallAsAnEighthOfItsTime) {
  bool fired = false;
  PeerTimeout timer(queue, *this, [&fired] { fired = true; });
  timer.Start(8s);
  Advance(1h);
  for (int second = 0; second < 6; ++second) Advance(1001ms);
  EXPECT_FALSE(fired);
  Advance(1001ms);
  EXPECT_TRUE(fired);
}

}  // namespace
}  // namespace towline::core
