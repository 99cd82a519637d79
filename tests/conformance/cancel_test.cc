// Cancelling and deadlines (G6), and the buffers that they give back (G2).
#include <memory>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class Cancelling : public PairTest {
 protected:
  void ExpectEndpointWorks() {
    Buffer buffer(5);
    Request send = to_bob.Send(99, BytesOf("alive"));
    EXPECT_OK(Await(to_alice.Receive(99, buffer)));
    EXPECT_EQ(TextOf(buffer), "alive");
  }

  // `buffer` must start as zeros, and be the destination of a Pattern.
  void RunUntilDataFlowsInto(Bytes buffer) {
    RunUntil([buffer] { return FirstOf(buffer) != std::byte{0}; });
  }
};
TOWLINE_RUN_ON(Transports(), Cancelling);

TEST_P(Cancelling, APostedReceiveLeavesMatching) {
  Buffer buffer = Poison(8);
  Request cancelled = to_alice.Receive(99, buffer);
  cancelled.Cancel();
  EXPECT_TRUE(cancelled.done());
  EXPECT_FAILS(cancelled.Wait(), Code::kCancelled);
  {
    const Request destroyed = bob.Receive(kAnyTag, buffer);
  }
  ExpectEndpointWorks();
  EXPECT_TRUE(SameBytes(buffer, Poison(8)));
}

TEST_P(Cancelling, ADroppedSendFailsLaterFlushesAndTheClose) {
  const Buffer data(kRendezvousSize);
  Request earlier = to_bob.Flush();
  Request send = to_bob.Send(1, data);
  Request behind = to_bob.Flush();
  send = to_bob.Send(2, BytesOf("last"));
  EXPECT_OK(Await(earlier));
  EXPECT_OK(Await(send));
  EXPECT_FAILS(Await(behind), Code::kCancelled, Delivery::kUnknown);
  EXPECT_FAILS(Await(to_bob.Close()), Code::kCancelled, Delivery::kUnknown);
  EXPECT_FAILS(to_bob.status(), Code::kClosed);

  Buffer buffer(4);
  EXPECT_OK(Await(to_alice.Receive(kAnyTag, buffer)));
  EXPECT_EQ(TextOf(buffer), "last");
  EXPECT_FAILS(Await(to_alice.Receive(kAnyTag)), Code::kPeerAborted);
  EXPECT_FAILS(to_alice.status(), Code::kPeerAborted);
}

TEST_P(Cancelling, ASendThatIsDroppedDuringTheCloseSpoilsThePeersEndToo) {
  const Buffer data(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  Request close = to_bob.Close();
  RunUntil([this] { return !to_alice.status().ok(); });
  EXPECT_FAILS(to_alice.status(), Code::kPeerClosed);
  send = {};
  EXPECT_FAILS(Await(close), Code::kCancelled);
  EXPECT_FAILS(Await(to_alice.Receive(1)), Code::kPeerAborted);
}

TEST_P(Cancelling, DroppedSendsSpoilTheCloseExactlyIfOneIsMissing) {
  constexpr std::uint64_t kCount = 20;
  for (std::uint64_t i = 0; i < kCount; ++i) std::ignore = to_bob.Send(1, BytesOf("small"));
  const Completion closed = Await(to_bob.Close());
  const bool all_came = to_alice.Discard() == kCount;
  EXPECT_FAILS(closed, all_came ? Code::kOk : Code::kCancelled);
  EXPECT_FAILS(Await(to_alice.Receive(1)), all_came ? Code::kPeerClosed : Code::kPeerAborted);
}

TEST_P(Cancelling, ADroppedAccessFailsLaterFlushes) {
  Buffer memory(kRendezvousSize);
  const Region region = Must(bob.Register(memory));
  Buffer buffer(memory.size());
  ASSERT_FALSE(to_bob.Get(region.key(), 0, buffer).done());
  EXPECT_FAILS(Await(to_bob.Flush()), Code::kCancelled, Delivery::kUnknown);
}

TEST_P(Cancelling, ASendThatIsCancelledBeforeItIsDroppedLeavesTheCloseAlone) {
  const Buffer data(kRendezvousSize);
  to_bob.Send(1, data).Cancel();
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(Cancelling, TryCancelSparesWhatHasBegun) {
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(data.size());
  Request unmatched = to_alice.Receive(1, buffer);
  EXPECT_TRUE(unmatched.TryCancel());
  EXPECT_FAILS(unmatched.Wait(), Code::kCancelled);
  EXPECT_FALSE(unmatched.TryCancel());

  Request offered = to_bob.Send(1, data);
  RunUntil([this] { return bob.Probe(1).ok(); });
  Request matched = to_alice.Receive(1, buffer);
  EXPECT_FALSE(offered.TryCancel());
  EXPECT_FALSE(matched.TryCancel());
  EXPECT_OK(Await(matched));
  EXPECT_OK(Await(offered));
  EXPECT_TRUE(SameBytes(buffer, data));

  Endpoint connecting = Must(alice.Connect(Must(bob.Advertise())));
  Request queued = connecting.Send(2, data);
  EXPECT_TRUE(queued.TryCancel());
  EXPECT_FAILS(queued.Wait(), Code::kCancelled, Delivery::kNotDelivered);
}

TEST_P(Cancelling, ACompleteRequestKeepsItsOutcome) {
  Request send = to_bob.Send(1);
  ASSERT_OK(Await(send));
  send.Cancel();
  send = std::move(send).WithTimeout(0s);
  RunUntilQuiet();
  EXPECT_OK(send.Wait());
}

TEST_P(Cancelling, AnUnmatchedSendIsWithdrawnAndLeavesNoGap) {
  const Buffer large(kRendezvousSize);
  Request withdrawn = to_bob.Send(99, large);
  RunUntil([this] { return bob.Probe(99).ok(); });
  withdrawn.Cancel();
  EXPECT_FAILS(withdrawn.Wait(), Code::kCancelled, Delivery::kNotDelivered);
  EXPECT_OK(Await(to_bob.Flush()));
  ExpectEndpointWorks();
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(Cancelling, ASynchronousSendThatHasLeftHasAnUnknownFate) {
  Request send = to_bob.Send(1, BytesOf("maybe"), {.mode = SendMode::kSynchronous});
  RunUntil([this] { return bob.Probe(1).ok(); });
  send.Cancel();
  EXPECT_FAILS(send.Wait(), Code::kCancelled, Delivery::kUnknown);
  ExpectEndpointWorks();
}

TEST_P(Cancelling, ASendInMidFlightFreesItsBufferWithoutThePeer) {
  TOWLINE_NEEDS_MID_FLIGHT();
  auto data = std::make_unique<Buffer>(Pattern(kHugeSize));
  Buffer buffer(kHugeSize);
  Request receive = to_alice.Receive(1, buffer);
  Request send = to_bob.Send(1, *data);
  RunUntilDataFlowsInto(buffer);
  Pause(bob);
  RunUntilQuiet();

  send.Cancel();
  EXPECT_TRUE(send.done());
  EXPECT_FAILS(send.Wait(), Code::kCancelled, delivery_in_mid_flight());
  data.reset();
  Resume(bob);
  EXPECT_FAILS(Await(receive), Code::kWithdrawn);
  ExpectEndpointWorks();
}

TEST_P(Cancelling, LateDataDoesNotTouchTheBufferOfACancelledReceive) {
  TOWLINE_NEEDS_MID_FLIGHT();
  const Buffer data = Pattern(kHugeSize);
  Buffer buffer(kHugeSize);
  Request receive = to_alice.Receive(1, buffer);
  Request send = to_bob.Send(1, data);
  RunUntilDataFlowsInto(buffer);

  receive.Cancel();
  EXPECT_TRUE(receive.done());
  EXPECT_FAILS(receive.Wait(), Code::kCancelled);
  FillWithPoison(buffer);
  ExpectEndpointWorks();
  Buffer second(kHugeSize);
  EXPECT_OK(Await(to_alice.Receive(1, second)));
  EXPECT_OK(Await(send));
  EXPECT_TRUE(SameBytes(second, data));
  EXPECT_TRUE(SameBytes(buffer, Poison(kHugeSize)));
}

TEST_P(Cancelling, ALoopOfCancelledReceivesGetsEveryLargeMessageInOrder) {
  for (const std::uint64_t budget : {64 * kKiB, 64 * kMiB}) {
    Worker& poller = AddWorker({.unexpected_budget = budget});
    Link polled = Connect(alice, poller);
    std::deque<Buffer> data;
    std::vector<Request> sends;
    sends.reserve(3);
    for (std::uint64_t i = 0; i < 3; ++i) {
      sends.push_back(polled.client.Send(1, data.emplace_back(Pattern(3 * kMiB, i))));
    }
    Buffer buffer(3 * kMiB);
    std::size_t next = 0;
    Request receive;
    RunUntil([&] {
      receive.Cancel();
      const Completion got = receive.Wait();
      if (got.ok()) EXPECT_TRUE(SameBytes(buffer, data[next++]));
      EXPECT_EQ(got.envelope.source != EndpointId::kNone, got.ok());
      receive = poller.Receive(1, buffer);
      return next == data.size();
    });
    for (Request& send : sends) EXPECT_OK(Await(send));
    EXPECT_EQ(poller.counters().held_bytes, 0);
  }
}

TEST_P(Cancelling, ALargeMessageGoesBackToItsPlaceAmongTheOthers) {
  const Buffer data = Pattern(kRendezvousSize);
  Request before = to_bob.Send(1);
  Request large = to_bob.Send(2, data);
  Request after = to_bob.Send(2);
  RunUntil([this] { return to_alice.counters().unexpected_messages == 3; });
  Buffer buffer(data.size());
  // The first would have truncated it.
  to_alice.Receive(2, std::span(buffer).first(10)).Cancel();
  to_alice.Receive(2, buffer).Cancel();
  RunUntilQuiet();
  EXPECT_FALSE(large.done());

  EXPECT_EQ(Await(bob.Receive(kAnyTag)).envelope.tag, 1);
  EXPECT_EQ(Await(bob.Receive(kAnyTag, buffer)).envelope.length, data.size());
  EXPECT_TRUE(SameBytes(buffer, data));
  EXPECT_OK(Await(bob.Receive(kAnyTag)));
  EXPECT_OK(Await(large));
}

TEST_P(Cancelling, WhileClosingAMessageGoesToTheNextReceiveThatWasPosted) {
  const Buffer data = Pattern(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  RunUntil([this] { return bob.Probe(1).ok(); });
  Buffer first_buffer(data.size());
  Buffer second_buffer(data.size());
  Request first = to_alice.Receive(1, first_buffer);
  Request second = to_alice.Receive(1, second_buffer);
  Request close = to_alice.Close();
  first.Cancel();
  EXPECT_FAILS(first.Wait(), Code::kCancelled);
  EXPECT_EQ(first.Wait().envelope.source, EndpointId::kNone);
  EXPECT_OK(Await(second));
  EXPECT_TRUE(SameBytes(second_buffer, data));
  EXPECT_OK(Await(send));
  EXPECT_OK(Await(close));
}

TEST_P(Cancelling, AClaimedMessageStaysInItsHandleOrIsDeclinedWithIt) {
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(data.size());
  Request kept = to_bob.Send(1, data);
  Request dropped = to_bob.Send(2, data);
  RunUntil([this] { return bob.Probe(2).ok(); });

  Message message = ClaimNow(bob, 1);
  Request first = message.Receive(buffer);
  EXPECT_FAILS(Await(message.Receive(buffer)), Code::kStaleHandle);
  first.Cancel();
  EXPECT_OK(Await(message.Receive(buffer)));
  EXPECT_TRUE(SameBytes(buffer, data));
  EXPECT_OK(Await(kept));

  Request orphan = ClaimNow(bob, 2).Receive(buffer);
  orphan.Cancel();
  EXPECT_EQ(orphan.Wait().envelope.source, EndpointId::kNone);
  EXPECT_FAILS(Await(dropped), Code::kDeclined, Delivery::kNotDelivered);
}

TEST_P(Cancelling, ATimeoutTooLongForNanosecondsNeverComes) {
  static_assert(Timeout(std::chrono::hours::max()) == kForever);
  static_assert(Timeout(std::chrono::hours::min()) < 0s);
  static_assert(Timeout(1.5s) == 1500ms);
  static_assert(Timeout(std::chrono::hours(24 * 365 * 200)) == std::chrono::hours(24 * 365 * 200));
  Request receive = bob.Receive(1).WithTimeout(std::chrono::seconds::max());
  RunFor(10ms);
  EXPECT_FALSE(receive.done());
  EXPECT_OK(TryWorker({.close_timeout = std::chrono::minutes::max()}));
}

TEST_P(Cancelling, AnEagerMessageSurvivesTheCancellingOfItsReceiveAtAnyMoment) {
  const Buffer data = Pattern(200 * kKiB);
  for (int steps = 0; steps < 30; ++steps) {
    SCOPED_TRACE(steps);
    Buffer first(data.size());
    Request receive = to_alice.Receive(1, first);
    Request send = to_bob.Send(1, data);
    RunUntil([left = steps]() mutable { return left-- == 0; });
    receive.Cancel();

    Buffer second = first;
    if (!receive.Wait().ok()) {
      FillWithPoison(first);
      ASSERT_OK(Await(to_alice.Receive(1, second)));
      EXPECT_TRUE(SameBytes(first, Poison(first.size())));
    }
    EXPECT_TRUE(SameBytes(second, data));
    EXPECT_OK(Await(send));
  }
}

TEST_P(Cancelling, EagerSendsStuckBehindAStalledPeerArriveWholeOrNotAtAll) {
  constexpr std::size_t kSize = 200 * kKiB;
  Pause(bob);
  std::deque<Buffer> data;
  std::deque<Request> sends;
  for (Tag tag = 0; tag < 40; ++tag) {
    sends.push_back(to_bob.Send(tag, data.emplace_back(Pattern(kSize, tag))));
  }
  RunUntilQuiet();
  for (std::size_t i = sends.size(); i-- != 0;) {
    sends[i].Cancel();
    FillWithPoison(data[i]);
  }
  EXPECT_FAILS(sends.back().Wait(), Code::kCancelled, Delivery::kNotDelivered);
  Resume(bob);
  ASSERT_OK(Await(to_bob.Flush()));

  for (Tag tag = 0; tag < sends.size(); ++tag) {
    const Status sent = sends[tag].Wait().status;
    if (sent.delivery() != Delivery::kUnknown) {
      EXPECT_EQ(bob.Probe(tag).ok(), sent.ok()) << tag;
    }
    if (!bob.Probe(tag).ok()) continue;
    Buffer buffer(kSize);
    EXPECT_OK(Await(bob.Receive(tag, buffer)));
    EXPECT_TRUE(SameBytes(buffer, Pattern(kSize, tag)));
  }
}

TEST_P(Cancelling, EveryKindOfOperationTakesADeadline) {
  const Buffer large(kRendezvousSize);
  Pause(bob);
  const Duration start = now();
  Request receive = to_bob.Receive(1).WithTimeout(30ms);
  Request wildcard = alice.Receive(1).WithTimeout(30ms);
  Request send = to_bob.Send(1, large).WithTimeout(30ms);
  Request flush = to_bob.Flush().WithTimeout(30ms);
  for (Request* request : {&receive, &wildcard, &send, &flush}) {
    EXPECT_FAILS(Await(*request), Code::kDeadline);
    EXPECT_GE(now() - start, 30ms);
  }
  Resume(bob);
  ExpectEndpointWorks();
}

TEST_P(Cancelling, ALaterTimeoutReplacesAnEarlierOne) {
  Request receive = to_alice.Receive(1).WithTimeout(1ms);
  receive = std::move(receive).WithTimeout(kForever);
  RunFor(10ms);
  EXPECT_FALSE(receive.done());
  receive = std::move(receive).WithTimeout(-1s);
  EXPECT_FAILS(Await(receive), Code::kDeadline);
}

}  // namespace
}  // namespace towline::test::placed
