// The orderly end (G4).
#include <algorithm>
#include <array>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

using Closing = PairTest;
TOWLINE_RUN_ON(Transports(), Closing);

TEST_P(Closing, WhatArrivedCanBeReceivedAfterwardsAndThenTheEndShows) {
  std::vector<Request> sends;
  for (const std::string_view text : {"a", "b", "c"}) {
    sends.push_back(to_bob.Send(1, BytesOf(text)));
  }
  ASSERT_OK(Await(to_bob.Close()));
  alice = {};
  RunUntil([this] { return bob.counters().endpoints == 0; });

  Buffer buffer(1);
  for (const std::string_view text : {"a", "b", "c"}) {
    EXPECT_OK(Await(to_alice.Receive(1, buffer)));
    EXPECT_EQ(TextOf(buffer), text);
  }
  EXPECT_FAILS(Await(to_alice.Receive(1, buffer)), Code::kPeerClosed);
  EXPECT_FAILS(to_alice.Probe(1), Code::kPeerClosed);
  EXPECT_OK(Await(to_alice.Close()));
}

TEST_P(Closing, MessagesOutliveTheLastHandleOfACleanlyEndedEndpoint) {
  Request send = to_bob.Send(1);
  ASSERT_OK(Await(to_bob.Close()));
  to_alice = {};
  EXPECT_OK(Await(bob.Receive(1)));
}

TEST_P(Closing, BothSidesAreToldOfACleanEnd) {
  std::vector<Code> endings;
  to_bob.OnEnd([&endings](const Status& status) { endings.push_back(status.code()); });
  to_alice.OnEnd([&endings](const Status& status) { endings.push_back(status.code()); });
  EXPECT_OK(Await(to_bob.Close()));
  RunUntil([&endings] { return endings.size() == 2; });
  std::ranges::sort(endings);
  EXPECT_EQ(endings, (std::vector{Code::kClosed, Code::kPeerClosed}));
  EXPECT_FAILS(Await(to_bob.Send(1)), Code::kClosed, Delivery::kNotDelivered);
  EXPECT_FAILS(Await(to_alice.Send(1)), Code::kPeerClosed, Delivery::kNotDelivered);
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(Closing, ItWaitsUntilALargeSendHasBeenReceived) {
  const Buffer data = Pattern(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  Request close = to_bob.Close();
  to_bob = {};
  RunUntil([this] { return bob.Probe(1).ok(); });
  RunUntilQuiet();
  EXPECT_FALSE(close.done());

  Buffer buffer(kRendezvousSize);
  Request receive = to_alice.Receive(1, buffer);
  EXPECT_OK(Await(close));
  EXPECT_TRUE(receive.done());
  EXPECT_TRUE(SameBytes(buffer, data));
  EXPECT_OK(send.Wait());
}

TEST_P(Closing, BothSidesMayCloseAtOnceWithTrafficInFlight) {
  for (int head_start = 0; head_start < 6; ++head_start) {
    Link pair = Connect(alice, bob);
    const Buffer data = Pattern(kRendezvousSize);
    Buffer here(kRendezvousSize);
    Buffer there(kRendezvousSize);
    std::vector<Request> requests;
    requests.push_back(pair.client.Receive(1, here));
    requests.push_back(pair.server.Receive(1, there));
    requests.push_back(pair.client.Send(1, data));
    requests.push_back(pair.server.Send(1, data));
    requests.push_back(pair.client.Close());
    RunUntil([left = head_start]() mutable { return left-- == 0; });
    requests.push_back(pair.server.Close());
    for (Request& request : requests) EXPECT_OK(Await(request));
    EXPECT_TRUE(SameBytes(here, data));
    EXPECT_TRUE(SameBytes(there, data));
  }
}

TEST_P(Closing, LargeSendsThatAClosingPeerWillNeverReceiveAreNotDelivered) {
  const Buffer data(kRendezvousSize);
  Request there = to_bob.Send(1, data);
  Request back = to_alice.Send(1, data);
  Request first = to_bob.Close();
  Request second = to_alice.Close();
  for (Request* request : {&there, &back, &first, &second}) {
    EXPECT_FAILS(Await(*request), Code::kPeerClosed, Delivery::kNotDelivered);
  }
}

TEST_P(Closing, PastItsDeadlineDeliveryIsUnconfirmed) {
  const Buffer data(kRendezvousSize);
  Pause(bob);
  Request small = to_bob.Send(1, BytesOf("perhaps"));
  Request large = to_bob.Send(1, data);
  const Duration start = now();
  EXPECT_FAILS(Await(to_bob.Close().WithTimeout(50ms)), Code::kDeadline, Delivery::kUnknown);
  EXPECT_GE(now() - start, 50ms);
  EXPECT_FAILS(large.Wait(), Code::kDeadline, Delivery::kNotDelivered);

  Resume(bob);
  EXPECT_FALSE(Await(to_alice.Receive(2)).ok());
}

TEST_P(Closing, ThePeersStatusShowsItAsSoonAsItsReceivesDo) {
  const Buffer data(kRendezvousSize);
  Request unwanted = to_bob.Send(1, data);
  Request shutdown = to_bob.CloseSend();
  EXPECT_FAILS(Await(to_alice.Receive(2)), Code::kPeerClosed);
  EXPECT_OK(to_alice.status());
  Request close = to_bob.Close();
  RunUntil([this] { return !to_alice.status().ok(); });
  EXPECT_FAILS(to_alice.status(), Code::kPeerClosed);
  EXPECT_FALSE(close.done());
}

TEST_P(Closing, DroppingThePendingRequestAborts) {
  const Buffer data(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  {
    const Request close = to_bob.Close();
  }
  EXPECT_FAILS(send.Wait(), Code::kCancelled, Delivery::kNotDelivered);
  RunUntil([this] { return bob.counters().endpoints == 0; });  // Until then it may seem to close.
  EXPECT_FAILS(to_alice.status(), Code::kPeerAborted);
}

TEST_P(Closing, APeerThatLeavesAsSoonAsItSeesTheEndDoesNotFailTheClose) {
  to_alice.OnEnd([this](const Status&) { bob = {}; });
  Request send = to_bob.Send(1, BytesOf("bye"));
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(Closing, APeerThatLeavesWhenItsReceiveReportsTheEndDoesNotFailTheClose) {
  to_alice.Receive(2).OnComplete([this](const Completion& received) {
    EXPECT_FAILS(received, Code::kPeerClosed);
    to_alice.Close().OnComplete([this](const Completion& closed) {
      EXPECT_OK(closed);
      bob = {};
    });
  });
  Request send = to_bob.Send(1, BytesOf("bye"));
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(Closing, APeerThatReceivesUntilTheEndAndJustLeavesFailsNeitherCloseNorShutdown) {
  for (const bool closes : {true, false}) {
    for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
      Link pair = Connect(alice, bob);
      const Buffer data(size);
      Buffer buffer(size);
      Request send = pair.client.Send(1, data);
      Request end = closes ? pair.client.Close() : pair.client.CloseSend();
      Request receive = pair.server.Receive(1, buffer);
      ASSERT_OK(Await(receive));
      pair.server.Receive(1, buffer).OnComplete([&pair](const Completion& received) {
        EXPECT_FAILS(received, Code::kPeerClosed);
        pair.server = {};
      });
      EXPECT_OK(Await(end));
      RunUntil([&pair] { return !pair.server; });
      if (closes) EXPECT_FAILS(pair.client.status(), Code::kClosed);
    }
  }
}

TEST_P(Closing, DroppingTheHandleAfterThePeerHasClosedLosesNothing) {
  const Buffer large(kRendezvousSize);
  Request send = to_bob.Send(1);
  Request close = to_bob.Close();
  Request refused = to_alice.Send(2, large);
  RunUntil([this] { return !to_alice.status().ok(); });
  to_alice = {};
  EXPECT_OK(Await(close));
  EXPECT_FAILS(Await(refused), Code::kPeerClosed, Delivery::kNotDelivered);
  EXPECT_OK(bob.Probe(1));
}

TEST_P(Closing, ItDoesNotWaitForAHandlerThatKeepsALargeMessage) {
  const Buffer large(kRendezvousSize);
  const std::array segments = {Bytes(large)};
  Message kept;
  bob.OnActiveMessage(1, [&kept](Message message) { kept = std::move(message); });
  Request close = to_alice.Close().WithTimeout(kForever);
  Request send = to_bob.SendActiveMessage(1, {}, segments);
  EXPECT_OK(Await(close));
  EXPECT_FAILS(Await(send), Code::kPeerClosed, Delivery::kNotDelivered);
}

TEST_P(Closing, SendingShutsDownAlone) {
  Request question = to_bob.Send(1);
  EXPECT_OK(Await(to_bob.CloseSend()));
  EXPECT_FAILS(Await(to_bob.Send(1)), Code::kClosed, Delivery::kNotDelivered);
  EXPECT_OK(Await(to_alice.Receive(1)));
  EXPECT_FAILS(Await(to_alice.Receive(1)), Code::kPeerClosed);
  EXPECT_OK(to_alice.status());

  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(kRendezvousSize);
  Request answer = to_alice.Send(2, data);
  EXPECT_OK(Await(to_bob.Receive(2, buffer)));
  EXPECT_TRUE(SameBytes(buffer, data));
  EXPECT_OK(Await(to_alice.Close()));
}

TEST_P(Closing, DestructorsDoNotWaitForAStalledPeer) {
  TOWLINE_NEEDS_MID_FLIGHT();
  const Buffer data = Pattern(kHugeSize);
  Buffer buffer(kHugeSize);
  Request receive = to_alice.Receive(1, buffer);
  Request send = to_bob.Send(1, data);
  RunUntil([&buffer] { return FirstOf(buffer) != std::byte{0}; });
  Pause(bob);
  RunUntilQuiet();
  Request close = to_bob.Close();
  alice = {};

  EXPECT_FAILS(send.Wait(), Code::kAborted, delivery_in_mid_flight());
  EXPECT_FAILS(close.Wait(), Code::kAborted, Delivery::kUnknown);
  Resume(bob);
  EXPECT_FALSE(Await(receive).ok());
}

TEST_P(Closing, OnceOursHasSucceededThePeersNeedsNoProgressOfOurs) {
  // Often, so that a rough network loses the last packets.
  for (int round = 0; round < 30; ++round) {
    ExpectTraffic(to_bob, to_alice);
    Request close = to_bob.Close();
    ASSERT_OK(Await(close));
    Pause(alice);
    ASSERT_OK(Await(to_alice.Close()));
    Resume(alice);
    link = Connect(alice, bob);
  }
}

}  // namespace
}  // namespace towline::test::placed
