// What has been confirmed can be received, until the application discards it (G1).

#include <deque>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class Confirmed : public PairTest {
 protected:
  void AbortAndLetBobSee() {
    to_bob.Abort();
    RunUntil([this] { return bob.counters().endpoints == 0; });
  }
};

TOWLINE_RUN_ON(Transports(), Confirmed);

TEST_P(Confirmed, ASendOutlivesTheLossOfAnEarlierOneWhoseGapShows) {
  const Buffer large(kRendezvousSize);
  Request lost = to_bob.Send(1, large);
  ASSERT_OK(Await(to_bob.Send(1, BytesOf("kept"), {.mode = SendMode::kConfirmed})));
  Request trailing = to_bob.Send(1, large);
  RunUntil([this] { return to_alice.counters().unexpected_messages == 3; });
  AbortAndLetBobSee();
  to_alice = {};

  Buffer buffer(kRendezvousSize);
  const Completion gap = Await(bob.Receive(1, buffer));
  EXPECT_FAILS(gap, Code::kPeerAborted);
  EXPECT_EQ(gap.envelope.length, kRendezvousSize);
  EXPECT_EQ(Await(bob.Receive(1, buffer)).envelope.length, 4);
  EXPECT_FAILS(bob.Probe(1), Code::kNoMessage);
  EXPECT_EQ(bob.counters().held_bytes, 0);
  EXPECT_EQ(bob.counters().traffic.messages_received, 1);
}

TEST_P(Confirmed, TheLastHandleOfAFailedEndpointTakesOnlyTheUnconfirmedWithIt) {
  Request confirmed = to_bob.Send(1);
  ASSERT_OK(Await(to_bob.Flush()));
  Request unconfirmed = to_bob.Send(2);
  RunUntil([this] { return bob.Probe(2).ok(); });
  AbortAndLetBobSee();
  EXPECT_OK(bob.Probe(2));
  to_alice = {};
  EXPECT_OK(bob.Probe(1));
  EXPECT_FAILS(bob.Probe(2), Code::kNoMessage);
}

TEST_P(Confirmed, ActiveMessagesWaitInOrderForHandlersThatAreSetAfterAFailure) {
  std::deque<Request> sends;
  for (std::uint32_t i = 0; i < 6; ++i) {
    sends.push_back(to_bob.SendActiveMessage(i % 3, {}, {}, {.immediate = i}));
  }
  ASSERT_OK(Await(to_bob.Flush()));
  AbortAndLetBobSee();

  std::vector<std::uint32_t> seen;
  for (const HandlerId id : {1U, 0U, 2U}) {
    bob.OnActiveMessage(id, [&](Message message) { seen.push_back(message.envelope().immediate); });
  }
  RunUntil([&seen] { return seen.size() == 6; });
  EXPECT_EQ(seen, (std::vector<std::uint32_t>{0, 1, 2, 3, 4, 5}));
}

TEST_P(Confirmed, ALateConnectFindsWhatEarlierPairsHaveLeft) {
  const Address bobs = Must(bob.Advertise());
  const Address alices = Must(alice.Advertise());
  for (std::uint32_t i = 0; i < 2; ++i) {
    Endpoint out = Must(alice.Connect(bobs));
    Request send = out.Send(1, Bytes(), {.immediate = i});
    ASSERT_OK(Await(out.Close()));
  }
  // This one is still closing, because its message waits for a receive.
  const Buffer large = Pattern(kRendezvousSize);
  Endpoint out = Must(alice.Connect(bobs));
  Request send = out.Send(1, large, {.immediate = 2});
  Request close = out.Close();
  RunUntil([this] { return bob.counters().traffic.unexpected_messages == 3; });
  RunUntilQuiet();

  Endpoint in = Must(bob.Connect(alices));
  Buffer buffer(large.size());
  for (std::uint32_t i = 0; i < 3; ++i) {
    const Completion received = Await(in.Receive(1, buffer));
    EXPECT_OK(received);
    EXPECT_EQ(received.envelope.immediate, i);
  }
  EXPECT_OK(Await(close));
}

TEST_P(Confirmed, DiscardDropsByTagOrSourceAndTellsWhoWaits) {
  Link carols = Connect(AddWorker(), bob);
  const Buffer large(kRendezvousSize);
  Request offer = to_bob.Send(0x12, large);
  std::vector<Request> sends;
  for (const Tag tag : {0x11U, 0x21U, 0x22U}) {
    sends.push_back(to_bob.Send(tag));
    sends.push_back(carols.client.Send(tag));
  }
  sends.push_back(to_bob.SendActiveMessage(1, {}));
  RunUntil([this] { return bob.counters().traffic.unexpected_messages == 7 && !log().empty(); });

  EXPECT_EQ(bob.Discard({0x10, 0xf0}), 3);
  EXPECT_FAILS(Await(offer), Code::kDeclined, Delivery::kNotDelivered);
  EXPECT_EQ(carols.server.Discard(0x21), 1);
  EXPECT_EQ(to_alice.Discard(), 3);
  EXPECT_EQ(Await(bob.Receive(kAnyTag)).envelope.source, carols.server.id());
  EXPECT_EQ(bob.counters().held_bytes, 0);
  ExpectTraffic(to_bob, to_alice);
}

class GonePeers : public TransportTest {
 protected:
  static constexpr std::uint64_t kAllowance = 256 * kKiB;

  // Connects by address, so that the server's application has no handle.
  void Visit(bool confirm) {
    const std::uint64_t before = server.counters().traffic.unexpected_messages;
    Endpoint endpoint = Must(client.Connect(address));
    Request send = endpoint.Send(confirm ? 1 : 2, data);
    if (confirm) ASSERT_OK(Await(endpoint.Flush()));
    RunUntil([&] { return server.counters().traffic.unexpected_messages != before; });
    endpoint.Abort();
    RunUntil([this] { return server.counters().endpoints == 0; });
  }

  Worker& client = AddWorker();
  Worker& server = AddWorker({.unexpected_budget = kAllowance});
  const Address address = Must(server.Advertise());
  const Buffer data = Pattern(16 * kKiB);
};

TOWLINE_RUN_ON(Transports(), GonePeers);

TEST_P(GonePeers, WhatTheyLeftUnconfirmedGivesWayAndTheRestStays) {
  Visit(true);
  for (int i = 0; i < 30; ++i) Visit(false);
  EXPECT_LE(server.counters().held_bytes, kAllowance);
  // Together these are more than the budget.
  for (int i = 0; i < 17; ++i) Visit(true);
  EXPECT_EQ(server.Discard(2), 0);
  EXPECT_EQ(server.Discard(1), 18);
}

}  // namespace
}  // namespace towline::test::placed
