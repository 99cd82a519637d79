// The back end of RC pools: attaching and detaching neither deadlocks nor reorders.
#include "dc/dc_test.h"

namespace towline::test {
namespace {

class DcAttach : public DcTest {
 protected:
  // Every pair of `count` workers, which is more than their one initiator and two targets serve.
  std::deque<Link> ConnectAll(std::size_t count) {
    std::deque<Link> links;
    while (workers.size() < count) {
      Worker& newcomer = Add(workers.size() % 2 == 0 ? "model0" : "model1");
      for (Worker* other : workers) links.push_back(Connect(newcomer, *other));
      workers.push_back(&newcomer);
    }
    return links;
  }

  void ExchangeAll(std::deque<Link>& links, std::size_t messages) {
    std::deque<Burst> bursts;
    for (Link& link : links) {
      bursts.emplace_back(link.client, link.server, messages);
      bursts.emplace_back(link.server, link.client, messages);
    }
    for (Burst& burst : bursts) burst.ExpectIntact(*this);
  }

  // If none was, no target was taken from under its initiator.
  void ExpectNothingSentTwice() {
    for (const Worker* worker : workers) EXPECT_EQ(worker->counters().packets_resent, 0);
    EXPECT_EQ(fabric().tally().lost_receives, 0);
  }

  std::vector<Worker*> workers{};
};
TOWLINE_RUN_ON(Named("dc_model", "dc_soft_model"), DcAttach);

TEST_P(DcAttach, AnAttachmentIsKeptWhileNobodyElseNeedsIt) {
  const std::uint64_t wirings = fabric().tally().wirings;
  for (int round = 0; round < 3; ++round) {
    Burst(to_bob, to_alice, 300).ExpectIntact(*this);
    RunFor(1min);
  }
  EXPECT_EQ(fabric().tally().wirings, wirings);
}

TEST_P(DcAttach, BothPoolsOfEveryWorkerAreExhaustedAtOnceOverALossyNetwork) {
  std::deque<Link> links = ConnectAll(8);
  fabric().faults().datagram = RoughNetwork();
  ExchangeAll(links, 30);
  ExpectNothingSentTwice();
}

TEST_P(DcAttach, EveryWayOfLosingDoublingAndDelayingFiveControlPacketsIsSurvived) {
  std::deque<Link> links = ConnectAll(4);
  static constexpr std::array<model::Fate, 4> kFates{
      {{}, {.copies = 0}, {.copies = 2}, {.delay = 30ms}}};
  // Each exchange begins with crossed attaches, and their recalls and detaches follow.
  for (int pattern = 0; pattern < 1024; ++pattern) {
    SCOPED_TRACE(pattern);
    fabric().faults().datagram = [rest = static_cast<unsigned>(pattern),
                                  skipped = pattern % 23](Bytes) mutable {
      return skipped-- > 0 ? model::Fate() : kFates[std::exchange(rest, rest / 4) % 4U];
    };
    ExchangeAll(links, 1);
    if (HasFailure()) break;
  }
  ExpectNothingSentTwice();
}

TEST_P(DcAttach, OldControlPacketsHarmNothing) {
  std::deque<Link> links = ConnectAll(4);
  ExchangeAll(links, 3);
  for (int round = 0; round < 10; ++round) {
    Burst burst(links.back().client, links.back().server, 50);
    RunUntil([steps = round]() mutable { return steps-- == 0; });
    fabric().ReplayDatagrams();
    burst.ExpectIntact(*this);
    ExchangeAll(links, 3);
  }
}

TEST_P(DcAttach, ItNeedsNoProgressOfTheTargetNorOfThoseWhoHoldItsTargets) {
  const Region counter = Must(bob.Allocate(8, {.atomics_by = AtomicsBy::kNic}));
  std::deque<Link> links;
  for (int i = 0; i < 10; ++i) links.push_back(Connect(*workers.emplace_back(&Add("model0")), bob));
  Pause(bob);
  std::vector<Request> unpolled;
  for (std::size_t i = 0; i < links.size(); ++i) {
    Endpoint& endpoint = links[i].client;
    EXPECT_LT(
        TimeOf([&] { EXPECT_OK(Await(endpoint.Atomic64(counter.key(), 0, AtomicOp::kAdd, 1))); }),
        50ms);
    unpolled.push_back(endpoint.Send(1, BytesOf("x")));
    unpolled.push_back(endpoint.Atomic64(counter.key(), 0, AtomicOp::kAdd, 1));
    Pause(*workers[i]);
  }

  Resume(bob);
  for (Worker* worker : workers) Resume(*worker);
  for (Request& request : unpolled) EXPECT_OK(Await(request));
  Buffer buffer(1);
  for (Link& link : links) EXPECT_OK(Await(link.server.Receive(1, buffer)));
  EXPECT_EQ(Await(to_bob.Atomic64(counter.key(), 0, AtomicOp::kAdd, 0)).fetched, 2 * links.size());
  ExpectNothingSentTwice();
}

TEST_P(DcAttach, StoppedPeersForfeitTheirTargetsAndLoseNoMessageWhenTheyResume) {
  std::deque<Link> links;
  for (int i = 0; i < 2; ++i) links.push_back(Connect(*workers.emplace_back(&Add("model0")), bob));
  RunUntilQuiet();
  const auto set_stopped = [&](bool stopped) {
    for (std::size_t i = 0; i < workers.size(); ++i) {
      fabric().StopThread(2 + i, stopped);
      stopped ? Pause(*workers[i]) : Resume(*workers[i]);
    }
  };
  set_stopped(true);
  const Duration held_up = TimeOf([this] { ExpectTraffic(to_bob, to_alice); });
  EXPECT_GT(held_up, 1s);
  EXPECT_LT(held_up, 3s);

  // They send before their control threads have read the recall.
  Burst first(links[0].client, links[0].server, 20);
  Burst second(links[1].client, links[1].server, 20);
  set_stopped(false);
  first.ExpectIntact(*this);
  second.ExpectIntact(*this);
  EXPECT_GT(workers[0]->counters().packets_resent + workers[1]->counters().packets_resent, 0);
}

TEST_P(DcAttach, NobodyWaitsForTheInitiatorOfADeadPeerWhileAnotherIsIdle) {
  Worker& hub = Add("model0", 2);
  std::deque<Link> links;
  for (int i = 0; i < 3; ++i) links.push_back(Connect(hub, Add()));
  Link doomed = Connect(hub, Add(kDoomedDevice));
  ExpectTraffic(doomed.client, doomed.server);
  fabric().Unplug(kDoomedDevice);
  Request send = doomed.client.Send(1, BytesOf("x"), {.mode = SendMode::kSynchronous});
  for (int round = 0; round < 10; ++round) {
    for (Link& link : links) {
      EXPECT_LT(TimeOf([&] { ExpectTraffic(link.client, link.server); }), 100ms);
      RunFor(10ms);
    }
  }
}

TEST_P(DcAttach, ACancelJustBeforeComputingDoesNotKeepTheTarget) {
  const Region region = Must(bob.Allocate(64 * kKiB));
  const Buffer data(64 * kKiB);
  std::deque<Link> links;
  for (int i = 0; i < 2; ++i) links.push_back(Connect(*workers.emplace_back(&Add("model0")), bob));
  for (std::size_t i = 0; i < links.size(); ++i) {
    EXPECT_OK(Await(links[i].client.Put(region.key(), 0, data)));
    links[i].client.Put(region.key(), 0, data).Cancel();
    Pause(*workers[i]);
  }
  EXPECT_LT(TimeOf([this] { ExpectTraffic(to_bob, to_alice); }), 100ms);
}

TEST_P(DcAttach, AnInitiatorThatStopsWithinAReadServesTheNext) {
  Buffer buffer(kHugeSize);
  for (const bool cancels : {true, false}) {
    Worker& owner = Add(kDoomedDevice);
    Link reading = Connect(alice, owner);
    const Region region = Must(owner.Allocate(kHugeSize));
    const std::uint64_t moved = fabric().tally().rdma_bytes;
    Request get = reading.client.Get(region.key(), 0, buffer);
    RunUntil([this, moved] { return fabric().tally().rdma_bytes > moved; });
    fabric().Isolate(kDoomedDevice, true);
    if (cancels) get.Cancel();
    EXPECT_FAILS(Await(get), cancels ? Code::kCancelled : Code::kPeerLost);
    fabric().Isolate(kDoomedDevice, false);

    Link next = Connect(alice, Add(kDoomedDevice));
    ExpectTraffic(next.client, next.server);
  }
}

TEST_P(DcAttach, WaitingForAPeerThatDoesNotAnswerHoldsNoInitiator) {
  Link silent = Connect(alice, Add());
  ExpectTraffic(to_bob, to_alice);
  RunUntilQuiet();
  fabric().StopThread(2, true);
  Burst waiting(silent.client, silent.server, 5);
  for (int round = 0; round < 50; ++round) {
    EXPECT_LT(TimeOf([this] { ExpectTraffic(to_bob, to_alice); }), 5ms);
    RunFor(100ms);
  }
  fabric().StopThread(2, false);
  waiting.ExpectIntact(*this);
}

}  // namespace
}  // namespace towline::test
