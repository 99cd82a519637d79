// A worker that sleeps on its descriptor learns in time that its RDMA link has fallen silent (G6).
#include <poll.h>

#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

using SilentRdmaLink = TransportTest;
TOWLINE_RUN_ON(RdmaDevices().empty() ? Named() : Named("rc", "ud", "dc"), SilentRdmaLink);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SilentRdmaLink);

TEST_P(SilentRdmaLink, WakesASleepingWorkerAndFailsItsIdleEndpoint) {
  const char* interface = std::getenv("TOWLINE_TEST_CUTTABLE");  // NOLINT(*-mt-unsafe)
  if (interface == nullptr) GTEST_SKIP() << "only the guest's lossless link is ours to cut";
  constexpr Duration kTimeout = 6s;
  Worker& sleeper = AddWorker({.peer_timeout = kTimeout});
  Link link = Connect(sleeper, AddWorker());
  Request receive = link.client.Receive(1);
  RunUntilQuiet();

  const std::string where = std::string(" dev ") + interface + " root";
  Shell("tc qdisc add" + where + " netem loss 100%");
  const absl::Cleanup mend = [&where] { Shell("tc qdisc delete" + where); };
  const Duration start = now();
  while (!receive.done()) {
    pollfd entry{.fd = sleeper.fd(), .events = POLLIN, .revents = 0};
    if (!sleeper.Progress() && sleeper.Arm()) ASSERT_EQ(poll(&entry, 1, 60'000), 1);
  }
  EXPECT_FAILS(receive.Wait(), Code::kPeerLost);
  EXPECT_LE(now() - start, 2 * kTimeout) << "even allowing for an emulator";
}

}  // namespace
}  // namespace towline::test
