// Sharing initiators, on both back ends: no peer holds up or harms another (G3, G5).
#include "dc/dc_test.h"

namespace towline::test {
namespace {

using DcPool = DcTest;
TOWLINE_RUN_ON(Named("dc_model", "dc_mlx5_model"), DcPool);

TEST_P(DcPool, PeersThatNeverPollHoldNoInitiatorAndFindNoSendWaitingForAReceive) {
  const Buffer data(200 * kKiB);
  std::deque<Link> stalled;
  std::vector<Request> sends;
  for (int i = 0; i < 5; ++i) {
    Worker& sleeper = Add();
    Link& link = stalled.emplace_back(Connect(alice, sleeper));
    ExpectTraffic(link.client, link.server, data.size());
    Pause(sleeper);
    for (int n = 0; n < 4; ++n) sends.push_back(link.client.Send(1, data));
  }
  RunFor(1min);
  EXPECT_FALSE(sends.back().done());
  EXPECT_LT(TimeOf([this] { Burst(to_bob, to_alice, 100).ExpectIntact(*this); }), 50ms);
  EXPECT_EQ(fabric().tally().receiver_not_ready, 0);
  for (const Link& link : stalled) EXPECT_OK(link.client.status());
}

TEST_P(DcPool, ADeadPeerHoldsAnInitiatorForOneTimeoutAndFailsAlone) {
  Link doomed = Connect(alice, Add(kDoomedDevice));
  ExpectTraffic(doomed.client, doomed.server);
  RunUntilQuiet();
  fabric().Unplug(kDoomedDevice);
  Request send = doomed.client.Send(1, BytesOf("x"), {.mode = SendMode::kSynchronous});

  Duration held_up{};
  const Duration start = now();
  while (!send.done()) {
    held_up += TimeOf([this] { ExpectTraffic(to_bob, to_alice); });
    RunFor(100ms);
  }
  EXPECT_LT(held_up, 2500ms);
  EXPECT_LT(now() - start, 27s);
  EXPECT_FAILS(send.Wait(), Code::kPeerLost);
  EXPECT_OK(to_bob.status());
}

TEST_P(DcPool, AFailedInitiatorFailsOnlyItsUserWithTheCauseAndServesTheNext) {
  Worker& carol = Add();
  for (const auto& [status, cause] : {std::pair(IBV_WC_LOC_QP_OP_ERR, "local QP operation error"),
                                      std::pair(IBV_WC_REM_OP_ERR, "remote operation error")}) {
    Link victim = Connect(alice, carol);
    RunUntilQuiet();
    fabric().faults().work = [status, first = true](ibv_wr_opcode) mutable {
      return std::exchange(first, false) ? status : IBV_WC_SUCCESS;
    };
    const Buffer data(10 * kKiB);
    Request send = victim.client.Send(1, data, {.mode = SendMode::kSynchronous});
    RunUntil([&send] { return send.done(); });
    EXPECT_FAILS(send.Wait(), Code::kDevice);
    EXPECT_CONTAINS(send.Wait().status.message(), cause);
    EXPECT_LT(TimeOf([&] { RunUntil([&] { return !victim.server.status().ok(); }); }), 100ms);
    Burst(to_bob, to_alice, 50).ExpectIntact(*this);
  }
}

TEST_P(DcPool, IfEveryInitiatorFailsItsFirstSendAttemptsAreBoundedAndTheCauseIsTold) {
  int sends = 0;
  fabric().faults().work = [&sends](ibv_wr_opcode) { return ++sends, IBV_WC_REM_OP_ERR; };
  Endpoint doomed = Must(alice.Connect(Must(bob.Advertise())));
  EXPECT_FALSE(Await(doomed.Flush()).ok());
  EXPECT_CONTAINS(doomed.status().message(), "remote operation error");
  EXPECT_LT(sends, 20);
  fabric().faults().work = nullptr;
  ExpectTraffic(to_bob, to_alice);
}

TEST_P(DcPool, SilenceIsSurvivedUnlessItGoesOn) {
  for (const ibv_wc_status status : {IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR}) {
    fabric().faults().work = [status, count = 0](ibv_wr_opcode) mutable {
      return ++count % 40 == 0 ? status : IBV_WC_SUCCESS;
    };
    Burst(to_bob, to_alice, 200).ExpectIntact(*this);
  }
  EXPECT_GT(alice.counters().packets_resent, 0);

  fabric().faults().work = [](ibv_wr_opcode) { return IBV_WC_RETRY_EXC_ERR; };
  EXPECT_FAILS(Await(to_bob.Send(1, Bytes(), {.mode = SendMode::kSynchronous})), Code::kPeerLost);
  EXPECT_CONTAINS(to_bob.status().message(), "was not acknowledged");
}

TEST_P(DcPool, ALongTransferYieldsToOthersAndEqualOnesShareAlike) {
  const Buffer data(kHugeSize);
  std::deque<Link> links;
  std::deque<Region> regions;
  for (int i = 0; i < 3; ++i) {
    Worker& target = Add();
    links.push_back(Connect(alice, target));
    regions.push_back(Must(target.Allocate(data.size())));
  }
  std::deque<Request> puts;
  for (std::size_t i = 0; i < 3; ++i) {
    puts.push_back(links[i].client.Put(regions[i].key(), 0, data));
  }
  const auto moved = [this, before = fabric().tally().rdma_bytes] {
    return fabric().tally().rdma_bytes - before;
  };
  ExpectTraffic(to_bob, to_alice);
  EXPECT_LT(moved(), 16 * kMiB);

  RunUntil([&puts] { return std::ranges::any_of(puts, &Request::done); });
  EXPECT_GT(moved(), 3 * (kHugeSize - (8 * kMiB)));
  for (Request& put : puts) EXPECT_OK(Await(put));
}

TEST_P(DcPool, OrderIsKeptWhileFewInitiatorsServeManyPeers) {
  Worker& hub = Add("model0", 3);
  std::deque<Link> links;
  for (int i = 0; i < 12; ++i) links.push_back(Connect(hub, Add()));
  const std::size_t queue_pairs = fabric().tally().queue_pairs;
  std::deque<Burst> bursts;
  for (Link& link : links) {
    bursts.emplace_back(link.client, link.server, 150);
    bursts.emplace_back(link.server, link.client, 150);
  }
  for (Burst& burst : bursts) burst.ExpectIntact(*this);
  EXPECT_EQ(fabric().tally().queue_pairs, queue_pairs);
  EXPECT_EQ(fabric().tally().receiver_not_ready + fabric().tally().lost_receives, 0);
  EXPECT_EQ(hub.counters().packets_resent, 0);
}

TEST_P(DcPool, MessagesOutliveTheRefusalsAndCancelsThatStopTheirInitiator) {
  const Region region = Must(bob.Allocate(kHugeSize));
  const RemoteKey revoked = Must(bob.Allocate(8)).key();
  const Buffer data(kHugeSize);
  for (int steps = 0; steps < 12; ++steps) {
    Request refused = to_bob.Put(revoked, 0, BytesOf("x"));
    Burst behind_refusal(to_bob, to_alice, 20);
    EXPECT_FAILS(Await(refused), Code::kRemoteAccess);
    behind_refusal.ExpectIntact(*this);

    Burst beside_cancel(to_bob, to_alice, 20);
    Request put = to_bob.Put(region.key(), 0, data);
    RunUntil([left = steps]() mutable { return left-- == 0; });
    fabric().faults().partitioned = true;  // So that the device cannot finish first.
    put.Cancel();
    fabric().faults().partitioned = false;
    beside_cancel.ExpectIntact(*this);
  }
  EXPECT_GT(alice.counters().packets_resent, 0);
  EXPECT_EQ(fabric().tally().lost_receives, 0);
}

TEST_P(DcPool, APeerThatHasNotHeardOfItsEndpointsEndReachesNoRegionWhileOthersStillDo) {
  const Region region = Must(bob.Allocate(16, {.atomics_by = AtomicsBy::kNic}));
  Link other = Connect(Add("model0"), bob);
  RunUntilQuiet();
  const std::size_t queue_pairs = fabric().tally().queue_pairs;
  for (const bool has_used_it : {true, false}) {
    Link ending = Connect(alice, bob);
    if (has_used_it) ASSERT_OK(Await(ending.client.Put(region.key(), 0, BytesOf("x"))));
    FillWithPoison(region.bytes());
    Pause(bob);
    ending.server.Abort();
    Buffer buffer(8);
    std::array requests{ending.client.Put(region.key(), 0, BytesOf("evicted")),
                        ending.client.Get(region.key(), 0, buffer),
                        ending.client.Atomic64(region.key(), 0, AtomicOp::kAdd, 1)};
    for (Request& request : requests) EXPECT_FALSE(Await(request).ok());
    EXPECT_TRUE(SameBytes(region.bytes(), Poison(16)));
    EXPECT_TRUE(SameBytes(buffer, Buffer(8)));
    EXPECT_OK(Await(other.client.Put(region.key(), 8, BytesOf("allowed"))));
    Resume(bob);
  }
  EXPECT_OK(Await(other.client.Close()));
  RunUntilQuiet();
  EXPECT_EQ(fabric().tally().queue_pairs, queue_pairs);
}

TEST_P(DcPool, LosingTheDeviceFailsEveryEndpointWithThatCause) {
  Request send = to_bob.Send(1, BytesOf("x"), {.mode = SendMode::kSynchronous});
  fabric().Unplug("model0");
  EXPECT_FAILS(Await(send), Code::kDevice);
  EXPECT_CONTAINS(to_bob.status().message(), "model0:1 has failed");
}

TEST_P(DcPool, EachAllocationMayFailWithNoLeak) {
  const std::size_t objects = fabric().tally().objects;
  for (std::size_t nth = 0;; ++nth) {
    SCOPED_TRACE(nth);
    const std::size_t failing = fabric().tally().allocations + nth;
    fabric().faults().failing_allocation = failing;
    const bool created = TryWorker({.dc_initiators = 2}).ok();
    EXPECT_EQ(fabric().tally().objects, objects);
    if (fabric().tally().allocations > failing) continue;
    EXPECT_TRUE(created);
    EXPECT_GT(nth, 16);
    break;
  }
}

}  // namespace
}  // namespace towline::test
