// What ends an endpoint and what does not, on a virtual clock (G6, G7, G9).

#include "core/endpoint/address_format.h"
#include "core/endpoint/hello.h"
#include "support/framed.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

class Failover : public testing::Test, public Testbed {
 protected:
  Failover() : Testbed("memory") { Quieten(); }

  // Its listener is closed by the time that it returns.
  void Open(std::uint8_t links) {
    network().SetLinks(links);
    link = Connect(alice, bob);
    RunFor(1s);
  }
  Duration TimeUntilLost(Endpoint& endpoint) {
    const Duration start = now();
    RunUntil([&endpoint] { return !endpoint.status().ok(); });
    EXPECT_FAILS(endpoint.status(), Code::kPeerLost);
    return now() - start;
  }
  Duration TimeOfTraffic() {
    const Duration start = now();
    ExpectTraffic(link.client, link.server);
    ExpectTraffic(link.server, link.client);
    return now() - start;
  }

  Worker& alice = AddWorker({.name = "alice"});
  Worker& bob = AddWorker({.name = "bob"});
  Link link;
};

TEST_F(Failover, AResetCostsAMomentAndShowsInTheCountersAndTheLog) {
  Open(1);
  network().ResetSurvivable(0);
  EXPECT_LT(TimeOfTraffic(), 50ms);
  RunFor(1s);
  EXPECT_EQ(link.client.counters().failovers, 1);
  EXPECT_EQ(link.server.lanes().size(), 1);
  EXPECT_CONTAINS(log(), "warning worker=alice endpoint=1 op=failover");
}

TEST_F(Failover, EitherSideAloneCanDial) {
  for (const bool client_can : {true, false}) {
    const std::size_t host = client_can ? 10 : 20;
    link = Connect(AddWorker({}, core::HostId{host}), AddWorker({}, core::HostId{host + 1}));
    RunFor(1s);
    network().ForbidDialling(client_can ? host + 1 : host);
    network().ResetAllOf(host);
    EXPECT_LT(TimeOfTraffic(), 50ms);
  }
}

TEST_F(Failover, APeerThatComputesThroughAResetIsNotLost) {
  Open(1);
  for (Worker* busy : {&alice, &bob}) {
    Pause(*busy);
    network().ResetSurvivable(0);
    RunFor(10min);
    Resume(*busy);
    EXPECT_LT(TimeOfTraffic(), 50ms);
    RunFor(1s);
  }
}

TEST_F(Failover, AResetThatAnOutageFollowsIsSurvived) {
  Open(1);
  network().ResetSurvivable(0);
  Pause(alice);
  Step();
  network().Cut(0, true);
  Resume(alice);
  RunFor(19s);
  network().Cut(0, false);
  ExpectTraffic(link.client, link.server);
}

TEST_F(Failover, APeerThatCannotBeDialledMayComputeThroughAReset) {
  Worker& client = AddWorker({}, core::HostId{10});
  link = Connect(client, AddWorker({}, core::HostId{11}));
  RunFor(1s);
  network().ForbidDialling(11);
  Pause(client);
  network().ResetAllOf(10);
  RunFor(19s);
  Resume(client);
  ExpectTraffic(link.client, link.server);
}

TEST_F(Failover, ALoneLaneThatFallsSilentForAWhileIsNotReplaced) {
  Open(1);
  network().Cut(0, true);
  Request send = link.client.Send(1, Bytes(), {.mode = SendMode::kConfirmed});
  RunFor(5s);
  network().Cut(0, false);
  EXPECT_OK(Await(send));
  EXPECT_EQ(network().connections_made(), 1);
}

TEST_F(Failover, ASecondSilenceSoonAfterTheFirstMustLastLonger) {
  Open(2);
  network().Cut(0, true);
  EXPECT_LT(TimeOfTraffic(), 1s);
  network().Cut(0, false);
  network().Cut(1, true);
  const Duration second = TimeOfTraffic();
  EXPECT_GT(second, 1s);
  EXPECT_LT(second, 2s);
}

TEST_F(Failover, WarningsAreBoundedWhenManyEndpointsFailOverAtOnce) {
  std::deque<Link> links;
  for (int i = 0; i < 50; ++i) links.push_back(Connect(alice, bob));
  RunFor(1s);
  network().ResetAllOf(0);
  RunFor(1s);
  EXPECT_GE(alice.counters().traffic.failovers, 50);
  EXPECT_EQ(std::ranges::count(log(), '\n'), 2 * 10);
}

TEST_F(Failover, ASilentLinkIsLeftWithinASecondAndAnIdleEndpointOutlivesIt) {
  Open(2);
  network().Cut(0, true);
  EXPECT_LT(TimeOfTraffic(), 1s);
  RunFor(1s);
  network().Cut(0, false);
  network().Cut(1, true);
  RunFor(5min);
  EXPECT_LT(TimeOfTraffic(), 50ms);
}

TEST_F(Failover, WithEveryLinkSilentItIsLostSoonAfterThePeerTimeout) {
  Open(2);
  network().Cut(0, true);
  network().Cut(1, true);
  Request send = link.client.Send(1, Bytes(), {.mode = SendMode::kConfirmed});
  const Duration time = TimeUntilLost(link.client);
  EXPECT_GE(time, 20s);
  EXPECT_LT(time, 30s);
  EXPECT_FAILS(Await(send), Code::kPeerLost, Delivery::kUnknown);
}

TEST_F(Failover, ADeadPeerIsNoticedWithinASecondFromEitherSide) {
  for (const bool server_dies : {true, false}) {
    Worker& client = AddWorker();
    Worker& server = AddWorker();
    link = Connect(client, server);
    RunFor(1s);
    network().ResetAllOf(0);
    (server_dies ? server : client) = {};
    EXPECT_LT(TimeUntilLost(server_dies ? link.client : link.server), 1s);
  }
}

TEST_F(Failover, ARestartedPeerIsNotTakenForTheOld) {
  int requests = 0;
  const auto accept = [&](ConnectionRequest request) {
    ++requests;
    link.server = request.Accept();
  };
  Listener listener = Must(bob.Listen("memory:700", accept));
  link.client = Must(alice.Connect("memory:700"));
  ASSERT_OK(Await(link.client.Flush()));
  RunFor(1s);
  network().ResetAllOf(0);
  bob = {};
  listener = Must(AddWorker().Listen("memory:700", accept));
  EXPECT_LT(TimeUntilLost(link.client), 1s);
  EXPECT_EQ(requests, 1);
}

TEST_F(Failover, NobodyJoinsWithoutTheSessionsKey) {
  const Listener listener = Must(bob.Listen("memory:700", [](ConnectionRequest) { FAIL(); }));
  Open(1);
  const core::Addressee session{bob.id(), static_cast<std::uint64_t>(link.server.id())};
  const auto address = Must(core::WorkerAddress::Decode(Encoded(Must(bob.Advertise()))));
  for (const core::Key& key : {core::Key(), address.ticket.key()}) {
    const auto stranger = network().Dial(700);
    stranger->to_server.bytes =
        Framed(core::Handshake({session, key}, {})
                   .Send({.type = core::FrameType::kHello, .worker = alice.id(), .path = 5}));
    RunUntil([&stranger] { return stranger->to_client.finished; });
    EXPECT_EQ(link.server.lanes().size(), 1);
  }
  EXPECT_EQ(bob.counters().strangers_dropped, 2);
  ExpectTraffic(link.client, link.server);
}

TEST_F(Failover, WhatIsKeptForReplayGoesOnceItIsAcknowledged) {
  Open(1);
  ExpectTraffic(link.client, link.server, 100 * kKiB);
  EXPECT_EQ(alice.Snapshot().find("replay_bytes=0"), std::string::npos);
  RunFor(1s);
  EXPECT_CONTAINS(alice.Snapshot(), "replay_bytes=0");
}

}  // namespace
}  // namespace towline::test
