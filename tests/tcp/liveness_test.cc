// Outages of every phase, against a model of the kernel's timers (G6). `namespace_test.cc` has a
// few against the real ones.
#include "transport/tcp/liveness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>

namespace towline::tcp {
namespace {

using namespace std::chrono_literals;
using State = ConnectionInfo::State;

constexpr Duration kMinRto = 200ms;
constexpr Duration kUncappedRto = 120s;

struct Outage {
  bool Covers(Duration time) const { return time >= start && time - start < length; }

  Duration start;
  Duration length;
};

class TcpLiveness : public testing::TestWithParam<std::tuple<int, bool>> {
 protected:
  // The next two return when the monitor gave up, if it did.

  // The peer last answered at time 0. What is written at `written` is sent until it gets through.
  std::optional<Duration> Retransmit(State state, Duration written, Outage outage) const {
    ConnectionInfo info{.state = state, .since_answer = written};
    LivenessMonitor monitor;
    monitor.Start(info, core::Instant(written));
    Duration rto = kMinRto;
    Duration next_try = written + rto;
    for (Duration now = written + tick;; now += tick) {
      for (; next_try <= now; next_try += rto) {
        if (!outage.Covers(next_try)) return std::nullopt;
        ++info.retransmissions;
        rto = std::min(2 * rto, max_rto);
      }
      info.since_answer = now;
      if (IsSilent(monitor, info, now)) return now;
    }
  }

  // Our window probes have backed off too far to matter, and only the peer's keepalives come.
  std::optional<Duration> AwaitWindow(Outage outage) const {
    ConnectionInfo info{.state = State::kSending};
    LivenessMonitor monitor;
    monitor.Start(info, core::Instant());
    Duration next_keepalive = probes.keepalive_idle;
    for (Duration now = tick; now < outage.start + (3 * timeout); now += tick) {
      while (next_keepalive <= now) {
        const bool lost = outage.Covers(next_keepalive);
        if (!lost) ++info.segments_in;
        next_keepalive += lost ? probes.keepalive_interval : probes.keepalive_idle;
      }
      info.since_answer = now;
      if (IsSilent(monitor, info, now)) return now;
    }
    return std::nullopt;
  }

  bool IsSilent(LivenessMonitor& monitor, const ConnectionInfo& info, Duration now) const {
    return monitor.Check(info, core::Instant(now), timeout) == LivenessMonitor::Finding::kSilent;
  }

  void ExpectInTime(std::optional<Duration> verdict, Duration start, Duration back_off) const {
    EXPECT_GE(verdict.value_or(Duration()), start + timeout);
    EXPECT_LE(verdict.value_or(Duration()), start + timeout + 2s + back_off + (4 * tick));
  }

  const Duration timeout = std::chrono::seconds(std::get<0>(GetParam()));
  const Duration almost = timeout - 1ms;
  const Duration tick = LivenessMonitor::CheckInterval(timeout);
  const ProbeSchedule probes{timeout};
  const Duration max_rto = std::get<1>(GetParam()) ? Duration(probes.max_rto) : kUncappedRto;
  // The longest that the kernel may wait before it tries again, once the timeout has passed.
  const Duration last_rto = std::min(max_rto, timeout + 2s + (2 * tick) + kMinRto);
};
INSTANTIATE_TEST_SUITE_P(, TcpLiveness,
                         testing::Combine(testing::Values(3, 7, 20, 61, 300), testing::Bool()));

TEST_P(TcpLiveness, KeepalivesOutlastTheTimeoutByLittle) {
  const Duration first_to_last = (probes.keepalive_count - 1) * probes.keepalive_interval;
  EXPECT_GE(first_to_last, timeout);
  EXPECT_LT(first_to_last, timeout + probes.keepalive_interval);
  // Unanswered keepalives count against the 15 probes that the kernel allows unsent data.
  EXPECT_LT(probes.keepalive_count, 15);
}

TEST_P(TcpLiveness, DataSurvivesAnOutageWheneverItIsWrittenButNotSilence) {
  for (Duration start{}; start <= probes.keepalive_idle; start += 125ms) {
    for (Duration written = start; written < start + almost; written += timeout / 37) {
      ASSERT_EQ(Retransmit(State::kSending, written, {start, almost}), std::nullopt);
      ExpectInTime(Retransmit(State::kSending, written, {start, kForever}), start, last_rto);
    }
  }
}

TEST_P(TcpLiveness, AConnectSurvivesAnOutageButNotSilence) {
  EXPECT_EQ(Retransmit(State::kConnecting, 1h, {1h, almost}), std::nullopt);
  ExpectInTime(Retransmit(State::kConnecting, 1h, {1h, kForever}), 1h, last_rto);
}

TEST_P(TcpLiveness, AFullWindowSurvivesAnOutageButNotSilence) {
  EXPECT_EQ(AwaitWindow({1h, 0s}), std::nullopt);
  for (Duration start = 10min; start <= 10min + 4s; start += 125ms) {
    ASSERT_EQ(AwaitWindow({start, almost}), std::nullopt);
    ExpectInTime(AwaitWindow({start, kForever}), start, probes.keepalive_interval);
  }
}

}  // namespace
}  // namespace towline::tcp
