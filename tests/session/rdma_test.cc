// Endpoints that lose their RDMA lanes.

#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "core/handles/handles.h"
#include "support/process.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

class RdmaFailover : public TransportTest {
 protected:
  // Beside the device model, the memory transport stands for TCP.
  void Open(bool with_fallback) {
    Quieten();
    const std::string fallback = has_virtual_clock() ? ",memory" : ",tcp";
    const WorkerOptions options{.transports =
                                    std::string(transport()) + (with_fallback ? fallback : "")};
    alice = &AddWorker(options);
    bob = &AddWorker(options);
    link = Connect(*alice, *bob);
  }
  bool BothAreOn(std::string_view name) const {
    return link.client.transport() == name && link.server.transport() == name;
  }

  Worker* alice = nullptr;
  Worker* bob = nullptr;
  Link link;
};
TOWLINE_RUN_ON(Named("rc_model", "rc_mlx5roce_model", "dc_mlx5_model", "dc_model", "ud_model"),
               RdmaFailover);

TEST_P(RdmaFailover, TrafficFallsBackWhileAPortIsDownAndReturns) {
  Open(/*with_fallback=*/true);
  VerifiedTraffic traffic(*alice, *bob, link, 400 * kKiB);
  for (const std::string& device : rdma_devices()) {
    traffic.RunFor(*this, 50ms);
    fabric().SetPort(device, false);
    const Duration start = now();
    traffic.RunUntil(*this, [this] {
      return link.client.transport() == "memory" || link.server.transport() == "memory";
    });
    EXPECT_LT(now() - start, 50ms);
    traffic.RunUntil(*this, [this] { return BothAreOn("memory"); });
    traffic.RunFor(*this, 100ms);
    fabric().SetPort(device, true);
    traffic.RunUntil(*this, [this] { return BothAreOn(transport()); });
  }
  traffic.RunFor(*this, 50ms);
  traffic.Finish(*this);
  EXPECT_EQ(link.client.counters().failovers, 2);
}

TEST_P(RdmaFailover, ASilentFabricIsLeftWithinASecond) {
  Open(/*with_fallback=*/true);
  VerifiedTraffic traffic(*alice, *bob, link, 400 * kKiB);
  traffic.RunFor(*this, 50ms);
  fabric().faults().partitioned = true;
  const Duration start = now();
  traffic.RunUntil(*this, [this] { return BothAreOn("memory"); });
  EXPECT_LT(now() - start, 1s);
  traffic.Finish(*this);
}

TEST_P(RdmaFailover, WithNoFallbackAnOutageOfNearlyThePeerTimeoutIsSurvived) {
  Open(/*with_fallback=*/false);
  VerifiedTraffic traffic(*alice, *bob, link, 400 * kKiB);
  traffic.RunFor(*this, 50ms);
  fabric().faults().partitioned = true;
  traffic.RunFor(*this, 19s);
  fabric().faults().partitioned = false;
  traffic.Finish(*this);
}

using RealRdmaFailover = RdmaFailover;
TOWLINE_RUN_ON(RdmaDevices().empty() ? Named() : Named("rc", "dc", "ud"), RealRdmaFailover);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RealRdmaFailover);

TEST_P(RealRdmaFailover, TrafficFallsBackToTcpAndReturns) {
  const char* cuttable = std::getenv("TOWLINE_TEST_CUTTABLE");  // NOLINT(*-mt-unsafe)
  if (cuttable == nullptr) GTEST_SKIP() << "only the guest's lossless link is ours to cut";
  Open(/*with_fallback=*/true);
  VerifiedTraffic traffic(*alice, *bob, link, 100 * kKiB);
  const auto run_some = [&] {
    traffic.RunUntil(*this,
                     [&, goal = traffic.completed() + 50] { return traffic.completed() >= goal; });
  };
  run_some();
  const std::string where = std::string(" dev ") + cuttable + " root";
  Shell("tc qdisc add" + where + " netem loss 100%");
  {
    const absl::Cleanup mend = [&where] { Shell("tc qdisc delete" + where); };
    traffic.RunUntil(*this, [this] { return BothAreOn("tcp"); });
    run_some();
  }
  traffic.RunUntil(*this, [this] { return BothAreOn(transport()); });
  run_some();
  traffic.Finish(*this);
}

using DeviceFailover = RdmaFailover;
TOWLINE_RUN_ON(Named("rc_model", "dc_model", "dc_mlx5_model"), DeviceFailover);

TEST_P(DeviceFailover, AnAtomicThatTheNicMayHaveExecutedIsNotRepeated) {
  Open(/*with_fallback=*/true);
  const Region region = Must(bob->Allocate(8, {.atomics_by = AtomicsBy::kNic}));
  ASSERT_OK(Await(link.client.Atomic64(region.key(), 0, AtomicOp::kAdd, 1)));
  fabric().faults().unacknowledged = [] { return true; };
  Request atomic = link.client.Atomic64(region.key(), 0, AtomicOp::kAdd, 1);
  RunUntil([&region] { return region.bytes()[0] == std::byte{2}; });
  fabric().faults() = {};
  fabric().SetPort("model0", false);
  EXPECT_FAILS(Await(atomic), Code::kInterrupted, Delivery::kUnknown);
  EXPECT_OK(Await(link.client.Flush()));
  EXPECT_EQ(region.bytes()[0], std::byte{2});
}

TEST_P(DeviceFailover, SilenceIsNoticedWhileOldWorkIsAllThatWaits) {
  Open(/*with_fallback=*/true);
  const Region region = Must(bob->Allocate(8));
  Buffer word(8);
  ASSERT_OK(Await(link.client.Get(region.key(), 0, word)));
  RunFor(1s);
  fabric().faults().only_datagrams_pass = true;  // So the peer answers our first question.
  Request get = link.client.Get(region.key(), 0, word);
  RunFor(700ms);
  ASSERT_FALSE(get.done());
  fabric().faults().partitioned = true;
  const Duration start = now();
  EXPECT_OK(Await(get));
  EXPECT_LT(now() - start, 1s);
}

// Only the owner sees its port go down, and it closes its lane long before we hear of that.
TEST_P(DeviceFailover, ALaneThatTheOwnerHasClosedDoesNotLookLikeAWrongKey) {
  Open(/*with_fallback=*/true);
  const Region region = Must(bob->Allocate(8));
  Buffer word(8);
  ASSERT_OK(Await(link.client.Get(region.key(), 0, word)));
  core::Channel& owner = core::Handles::CoreOf(*bob).endpoints().Find(link.server.id())->channel();
  // Its last bytes find no credit, so its lane lingers.
  Pause(*alice);
  const Buffer data = Pattern(200 * kKiB);
  const Request send = link.server.Send(1, data);
  RunUntilQuiet();
  owner.session().primary()->OnLaneFailed({Code::kPeerLost, "as the test says", ECONNRESET});
  Pause(*bob);
  Resume(*alice);
  Request get = link.client.Get(region.key(), 0, word);
  RunFor(3s);
  Resume(*bob);
  EXPECT_OK(Await(get));
}

// Until the peer has closed its end, a write of the old lane could land after the repeated one.
TEST_P(DeviceFailover, ARepeatedPutCompletesOnlyOnceThePeerHasClosedTheOldLane) {
  Open(/*with_fallback=*/true);
  const Region region = Must(bob->Allocate(8));
  ASSERT_OK(Await(link.client.Put(region.key(), 0, BytesOf("a"))));
  fabric().SetPort("model0", false);
  RunUntil([this] { return BothAreOn("memory"); });
  fabric().SetPort("model0", true);
  RunUntil([this] { return BothAreOn(transport()); });
  RunFor(1s);

  fabric().faults().partitioned = true;
  Request put = link.client.Put(region.key(), 0, BytesOf("b"));
  Pause(*bob);
  fabric().SetPort("model0", false);
  RunUntil([this] { return link.client.transport() == "memory"; });
  RunFor(1s);
  EXPECT_FALSE(put.done());
  Resume(*bob);
  EXPECT_OK(Await(put));
  EXPECT_EQ(TextOf(region.bytes().first(1)), "b");
}

}  // namespace
}  // namespace towline::test
