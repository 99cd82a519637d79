// Peers, paths and queue pairs that fail, on the device model (G5, G6).
#include <algorithm>

#include "support/testbed.h"
#include "support/ud_packets.h"

namespace towline::test {
namespace {

constexpr Duration kDefaultPeerTimeout = 20s;

using UdFaults = PairTest;
TOWLINE_RUN_ON(Named("ud_model"), UdFaults);

TEST_P(UdFaults, APeerThatComputesForMinutesStaysAliveWithOrWithoutDataWaiting) {
  Pause(bob);
  RunFor(10min);
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  RunFor(10min);
  EXPECT_OK(to_bob.status());

  Resume(bob);
  const Duration start = now();
  EXPECT_OK(Await(to_alice.Receive(1, buffer)));
  EXPECT_LT(now() - start, 1s);
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_P(UdFaults, APeerThatFallsSilentBeforeItHasAnsweredTheHelloIsNotDialledAgain) {
  Worker& busy = AddWorker();
  const Address address = Must(busy.Advertise());
  Pause(busy);
  Endpoint waiting = Must(bob.Connect(address, {.timeout = kForever}));
  RunFor(1s);
  fabric().faults().partitioned = true;
  const Duration start = now();
  EXPECT_FAILS(Await(waiting.Flush()), Code::kPeerLost);
  EXPECT_LT(now() - start, kDefaultPeerTimeout + 7s);
}

TEST_P(UdFaults, AWorkerThatComputesDoesNotTakeItsOwnSilenceForThePeers) {
  Request send = to_bob.Send(7, BytesOf("x"));
  Pause(alice);
  Pause(bob);
  RunFor(10min);
  Resume(alice);
  RunFor(1s);
  Resume(bob);
  ExpectTraffic(to_bob, to_alice);
}

TEST_P(UdFaults, APeerThatHasGivenUpOnUsIsNoticedThoughWeOnlyListen) {
  Worker& impatient = AddWorker({.devices = "lo,model1", .peer_timeout = 3s});
  Link other = Connect(alice, impatient);
  fabric().faults().partitioned = true;
  RunUntil([&other] { return !other.server.status().ok(); });
  fabric().faults().partitioned = false;
  EXPECT_FAILS(Await(other.client.Receive(1)), Code::kPeerLost);
  EXPECT_CONTAINS(other.client.status().message(), "the peer no longer knows the connection");
  ExpectTraffic(to_bob, to_alice);
}

TEST_P(UdFaults, APathThatDropsLargePacketsIsNamedAndDoesNotHang) {
  fabric().faults().datagram = [](Bytes datagram) {
    return model::Fate{.copies = datagram.size() > 1500 ? 0 : 1};
  };
  ExpectTraffic(to_bob, to_alice, 1000);
  const Duration start = now();
  const Buffer data(3000);
  EXPECT_FAILS(Await(to_bob.Send(1, data, {.mode = SendMode::kSynchronous})), Code::kPeerLost);
  EXPECT_CONTAINS(to_bob.status().message(), "check the MTU");
  EXPECT_GE(now() - start, kDefaultPeerTimeout);
  EXPECT_LE(now() - start, kDefaultPeerTimeout + 2s);
}

TEST_P(UdFaults, ASendThatBreaksTheQueuePairOnceCostsNoConnectionAndNoByte) {
  for (const int nth : {0, 1, 5, 40, 100}) {
    fabric().faults().datagram = [left = nth](Bytes datagram) mutable {
      const bool fails = EngineHeader(datagram) && left-- == 0;
      return model::Fate{.status = fails ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_SUCCESS};
    };
    const std::size_t logged = log().size();
    ExpectTraffic(to_bob, to_alice, kRendezvousSize);
    EXPECT_CONTAINS(log().substr(logged), "restarts the UD queue pair");
    RunFor(1min);
  }
}

TEST_P(UdFaults, APeerWhoseEverySendBreaksTheQueuePairFailsAloneWithThatCause) {
  Link doomed = Connect(alice, AddWorker());
  const Buffer poison = Pattern(777, 99);
  fabric().faults().datagram = [poison, victim = ib::ConnectionId()](Bytes datagram) mutable {
    const std::optional<ud::Header> header = EngineHeader(datagram);
    if (header && !std::ranges::search(datagram, poison).empty()) victim = header->from;
    const bool fails = header && header->from == victim;
    return model::Fate{.status = fails ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_SUCCESS};
  };
  Request send = doomed.client.Send(1, poison, {.mode = SendMode::kSynchronous});
  while (!send.done()) {
    ExpectTraffic(to_bob, to_alice, 64 * kKiB);
    ExpectTraffic(to_alice, to_bob);
    RunFor(50ms);
  }
  EXPECT_FALSE(send.Wait().ok());
  EXPECT_CONTAINS(doomed.client.status().message(), "local QP operation error");
  RunFor(1min);
  ExpectTraffic(to_bob, to_alice, kRendezvousSize);
}

TEST_P(UdFaults, ACloseSurvivesTheLossOfAnyOfItsPackets) {
  for (unsigned pattern = 0; pattern < 256; ++pattern) {
    SCOPED_TRACE(pattern);
    RunUntilQuiet();
    fabric().faults().datagram = [rest = pattern](Bytes datagram) mutable {
      return model::Fate{
          .copies = EngineHeader(datagram) && std::exchange(rest, rest / 2) % 2 == 1 ? 0 : 1};
    };
    Request last_words = to_bob.Send(1, BytesOf("bye"));
    Buffer buffer(3);
    Request receive = to_alice.Receive(1, buffer);
    ASSERT_OK(Await(to_bob.Close()));
    ASSERT_OK(Await(receive));
    ASSERT_OK(Await(to_alice.Close()));
    RunFor(2s);
    fabric().faults().datagram = nullptr;
    link = Connect(alice, bob);
  }
  ASSERT_OK(Await(to_bob.Close()));
  RunFor(1s);
  const std::uint64_t datagrams = fabric().tally().datagrams;
  RunFor(1min);
  EXPECT_EQ(fabric().tally().datagrams, datagrams) << "some connection lingers";
}

TEST_P(UdFaults, MoreClosesThanTheQueueHoldsNeedNoProgressOnceTheyHaveSucceeded) {
  std::vector<Link> links(200);
  for (Link& each : links) {
    each = Connect(alice, bob);
    ExpectTraffic(each.server, each.client);
  }
  Pause(bob);
  std::deque<Request> closes;
  for (Link& each : links) closes.push_back(each.client.Close());
  RunFor(100us);
  // All the answers wait for alice, who then polls no more than she must.
  Pause(alice);
  Resume(bob);
  RunFor(100us);
  while (!std::ranges::all_of(closes, &Request::done)) alice.Progress();
  for (Request& close : closes) ASSERT_OK(close.Wait());
  for (Link& each : links) ASSERT_OK(Await(each.server.Close()));
}

TEST_P(UdFaults, AHostThatCallsButCannotBeAnsweredSeldomRestartsTheQueuePairs) {
  Link one_way = Connect(alice, AddWorker({.log = LogLevel::kOff}));
  to_bob.Abort();
  RunFor(1s);
  const Buffer poison = Pattern(777, 99);
  int faults = 0;
  fabric().faults().datagram = [&, victim = ib::ConnectionId()](Bytes datagram) mutable {
    const std::optional<ud::Header> header = EngineHeader(datagram);
    if (header && !std::ranges::search(datagram, poison).empty()) victim = header->to;
    const bool fails = header && header->from == victim;
    faults += fails ? 1 : 0;
    return model::Fate{.status = fails ? IBV_WC_LOC_QP_OP_ERR : IBV_WC_SUCCESS};
  };
  EXPECT_FALSE(Await(one_way.server.Send(1, poison, {.mode = SendMode::kSynchronous})).ok());
  EXPECT_LE(faults, 20);

  link = Connect(alice, bob);
  faults = 0;
  fabric().faults().datagram = [&faults](Bytes datagram) {
    faults += EngineHeader(datagram) ? 0 : 1;
    return model::Fate{.status = IBV_WC_LOC_QP_OP_ERR};
  };
  RunFor(kDefaultPeerTimeout);
  EXPECT_LE(faults, 2 * 20);  // Each of the two control threads, once a second.
  fabric().faults().datagram = nullptr;
}

TEST_P(UdFaults, ADeviceThatIsGoneFailsItsEndpointsAndLaterConnects) {
  const Buffer data = Pattern(kHugeSize);
  Buffer buffer(kHugeSize);
  Request send = to_alice.Send(1, data);
  Request receive = to_bob.Receive(1, buffer);
  RunUntil([&buffer] { return buffer.front() != std::byte{0}; });
  fabric().Unplug("model0");

  EXPECT_FAILS(Await(receive), Code::kDevice);
  EXPECT_FAILS(Await(send), Code::kPeerLost);
  EXPECT_FAILS(Await(Must(alice.Connect(Must(bob.Advertise()))).Flush()), Code::kDevice);
}

TEST_P(UdFaults, EachAllocationMayFailWithNoLeak) {
  const std::size_t objects = fabric().tally().objects;
  for (std::size_t nth = 0;; ++nth) {
    SCOPED_TRACE(nth);
    const std::size_t failing = fabric().tally().allocations + nth;
    fabric().faults().failing_allocation = failing;
    const bool created = TryWorker().ok();
    EXPECT_EQ(fabric().tally().objects, objects);
    if (fabric().tally().allocations > failing) continue;
    EXPECT_TRUE(created);
    EXPECT_GT(nth, 8);
    break;
  }
}

}  // namespace
}  // namespace towline::test
