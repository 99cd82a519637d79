// A posted receive gets its message, however many unreceived ones are ahead of it (G7).

#include <algorithm>
#include <deque>
#include <list>

#include "support/random.h"
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class Backlogs : public TransportTest {
 protected:
  static constexpr std::uint64_t kSmallBudget = 64 * kKiB;
  static constexpr Tag kUnwanted = 1000'000;
  // More than a window of this budget takes.
  static constexpr std::uint32_t kFlood = 200;

  // Sends messages until the later ones wait for credit.
  void Block(Endpoint& to) {
    for (std::uint32_t i = 0; i < kFlood; ++i) {
      sends.push_back(to.Send(kUnwanted, Bytes(), {.immediate = i}));
    }
    RunUntilOutOfCredit(to, receiver);
  }
  void ExpectFloodInOrder(Endpoint& from) {
    for (std::uint32_t i = 0; i < kFlood; ++i) {
      const Completion received = Await(from.Receive(kUnwanted));
      ASSERT_OK(received);
      ASSERT_EQ(received.envelope.immediate, i);
    }
  }
  std::uint64_t ControlFrames() const {
    return sender.counters().traffic.control_frames + receiver.counters().traffic.control_frames;
  }

  Worker& sender = AddWorker({.name = "sender"});
  Worker& receiver = AddWorker({.name = "receiver", .unexpected_budget = kSmallBudget});
  Link link = Connect(sender, receiver);
  std::deque<Request> sends;
};

TOWLINE_RUN_ON(Transports(), Backlogs);

TEST_P(Backlogs, AReceiveGetsItsMessageWhicheverComesFirst) {
  Block(link.client);
  for (const std::size_t size : {std::size_t{0}, kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    Request posted_first = receiver.Receive(1, buffer);
    RunUntilQuiet();
    EXPECT_OK(Await(link.client.Send(1, data)));
    EXPECT_OK(Await(posted_first));
    EXPECT_TRUE(SameBytes(buffer, data));

    FillWithPoison(buffer);
    Request sent_first = link.client.Send(2, data, {.mode = SendMode::kSynchronous});
    RunUntilQuiet();
    EXPECT_OK(Await(link.server.Receive(2, buffer)));
    EXPECT_OK(Await(sent_first));
    EXPECT_TRUE(SameBytes(buffer, data));
  }
  EXPECT_LE(receiver.counters().held_bytes, kSmallBudget);
  ExpectFloodInOrder(link.server);
  EXPECT_OK(Await(link.client.Close()));
}

TEST_P(Backlogs, ProbesAndClaimsSeePastIt) {
  Block(link.client);
  sends.push_back(link.client.Send(1, BytesOf("one")));
  sends.push_back(link.client.Send(2, BytesOf("other")));
  RunUntil([this] { return receiver.Probe(2).ok() && link.server.Probe(1).ok(); });
  EXPECT_EQ(Must(receiver.Probe(2)).length, 5);
  Message message = ClaimNow(receiver, 2);
  Buffer buffer(5);
  EXPECT_OK(Await(message.Receive(buffer)));
  EXPECT_EQ(TextOf(buffer), "other");

  // What a probe has brought ahead still does not pass the others for a wider receive.
  for (std::uint32_t i = 0; i < kFlood; ++i) {
    ASSERT_EQ(Await(link.server.Receive(kAnyTag)).envelope.tag, kUnwanted);
  }
  EXPECT_EQ(Await(link.server.Receive(kAnyTag, buffer)).envelope.tag, 1);
}

TEST_P(Backlogs, OverlappingFiltersMatchAsIfEverythingHadArrived) {
  Random random;
  Block(link.client);
  std::list<std::pair<Tag, std::uint32_t>> unmatched;
  for (std::uint32_t i = 0; i < 150; ++i) {
    const Tag tag = random.Between(0, 7);
    unmatched.emplace_back(tag, i);
    sends.push_back(link.client.Send(tag, Bytes(), {.immediate = i}));
  }
  std::vector<std::pair<Request, std::uint32_t>> receives;
  while (!unmatched.empty()) {
    const TagMatch match(random.Between(0, 7), ~random.Between(0, 7));
    const auto first = std::ranges::find_if(unmatched, [match](const auto& message) {
      return ((message.first ^ match.tag) & match.mask) == 0;
    });
    if (first == unmatched.end()) continue;
    if (random.OneIn(4)) {
      std::ignore = receiver.Probe(match);
    } else {
      receives.emplace_back(random.OneIn(2) ? receiver.Receive(match) : link.server.Receive(match),
                            first->second);
      unmatched.erase(first);
    }
    if (random.OneIn(3)) Step();
    // This makes room, so that some take their turns after they have been offered.
    if (random.OneIn(20)) receiver.Discard(kUnwanted);
  }
  for (auto& [receive, expected] : receives) {
    const Completion received = Await(receive);
    ASSERT_OK(received);
    EXPECT_EQ(received.envelope.immediate, expected);
  }
}

TEST_P(Backlogs, ControlTrafficIsLinearBesidePeersThatHaveFilledTheBudget) {
  std::deque<Link> flooders;
  for (int i = 0; i < 8; ++i) Block(flooders.emplace_back(Connect(sender, receiver)).client);
  Link late = Connect(sender, receiver);
  constexpr std::uint64_t kCount = 300;
  for (Endpoint* from : {&late.client, &flooders.back().client}) {
    const std::uint64_t before = ControlFrames();
    std::vector<Request> receives;
    for (std::uint64_t i = 0; i < kCount; ++i) {
      receives.push_back(receiver.Receive(1));
      sends.push_back(from->Send(1));
    }
    for (Request& receive : receives) ASSERT_OK(Await(receive));
    EXPECT_LT(ControlFrames() - before, 6 * kCount);
  }
}

TEST_P(Backlogs, ActiveMessagesPassItInOrderIfTheyHaveAHandler) {
  Block(link.client);
  std::vector<std::uint32_t> seen;
  const auto record = [&seen](Message message) { seen.push_back(message.envelope().immediate); };
  receiver.OnActiveMessage(1, record);
  receiver.OnActiveMessage(2, record);
  for (std::uint32_t i = 0; i < 9; ++i) {
    sends.push_back(link.client.SendActiveMessage(i % 3, {}, {}, {.immediate = i}));
  }
  RunUntil([&seen] { return seen.size() == 6; });
  receiver.OnActiveMessage(0, record);
  RunUntil([&seen] { return seen.size() == 9; });
  EXPECT_EQ(seen, (std::vector<std::uint32_t>{1, 2, 4, 5, 7, 8, 0, 3, 6}));
}

TEST_P(Backlogs, AHandlerThatKeepsItsMessagesSlowsOnlyTheirSender) {
  std::vector<Message> kept;
  receiver.OnActiveMessage(1, [&kept](Message message) { kept.push_back(std::move(message)); });
  const test::Buffer header(kMaxHeaderBytes);
  for (int i = 0; i < 3; ++i) sends.push_back(link.client.SendActiveMessage(1, header));
  RunUntil([&kept] { return !kept.empty(); });
  RunUntilQuiet();
  EXPECT_EQ(kept.size(), 1);

  Link other = Connect(sender, receiver);
  Request unhandled = other.client.SendActiveMessage(2, header);
  Request handled = other.client.SendActiveMessage(1, header);
  RunUntil([&kept] { return kept.size() == 2; });
  EXPECT_EQ(kept.back().envelope().source, other.server.id());
  for (int i = 0; i < 2; ++i) {
    kept.clear();
    RunUntil([&kept] { return !kept.empty(); });
  }
}

TEST_P(Backlogs, AMessageWhoseHandlerIsRemovedOnItsWayHoldsUpNoOther) {
  Block(link.client);
  std::vector<Tag> seen;
  const auto record = [&seen](Message message) { seen.push_back(message.envelope().tag); };
  receiver.OnActiveMessage(1, record);
  receiver.OnActiveMessage(2, record);
  RunUntilQuiet();
  const test::Buffer header(kMaxHeaderBytes);  // It fills the budget.
  sends.push_back(link.client.SendActiveMessage(1, header));
  receiver.OnActiveMessage(1, {});
  sends.push_back(link.client.SendActiveMessage(2, {}));
  RunUntil([&seen] { return !seen.empty(); });
  receiver.OnActiveMessage(1, record);
  RunUntil([&seen] { return seen.size() == 2; });
  sends.push_back(link.client.SendActiveMessage(2, header));
  RunUntil([&seen] { return seen.size() == 3; });
  EXPECT_EQ(seen, (std::vector<Tag>{2, 1, 2}));
}

TEST_P(Backlogs, ASendThatCouldNeverFitHoldsUpNoOtherOnceItIsCancelled) {
  Request huge = link.client.SendActiveMessage(1, test::Buffer(kMaxHeaderBytes));
  RunUntil([this] { return link.client.counters().credit_waits != 0; });
  RunUntilQuiet();
  huge.Cancel();
  for (int i = 0; i < 50; ++i) sends.push_back(link.client.Send(1));
  EXPECT_OK(Await(link.client.Flush()));
}

TEST_P(Backlogs, ALoopOfCancelledReceivesGetsItsMessagesInOrder) {
  Block(link.client);
  const Buffer data = Pattern(kRendezvousSize);
  for (std::uint32_t i = 0; i < 3; ++i) {
    sends.push_back(link.client.Send(1, data, {.immediate = i}));
  }
  Buffer buffer(data.size());
  std::uint32_t next = 0;
  Request receive;
  RunUntil([&] {
    receive.Cancel();
    if (const Completion got = receive.Wait(); got.ok()) {
      EXPECT_EQ(got.envelope.immediate, next++);
      EXPECT_TRUE(SameBytes(buffer, data));
    }
    receive = link.server.Receive(1, buffer);
    return next == 3;
  });
  sends.clear();  // Before their data goes.
}

TEST_P(Backlogs, OffersForFiltersThatWereGivenUpGoBackToTheSender) {
  constexpr Tag kAsked = 20;
  Block(link.client);
  for (Tag tag = 0; tag < kAsked; ++tag) sends.push_back(link.client.Send(tag));
  const std::uint64_t held = receiver.counters().held_bytes;
  for (Tag tag = 0; tag < kAsked; ++tag) RunUntil([&] { return receiver.Probe(tag).ok(); });
  EXPECT_GT(receiver.counters().held_bytes, held);
  for (Tag tag = kAsked; tag < 5000; ++tag) ASSERT_FALSE(receiver.Probe(tag).ok());
  RunUntil([&] { return receiver.counters().held_bytes <= held; });

  for (Tag tag = kAsked; tag-- != 0;) ASSERT_OK(Await(receiver.Receive(tag)));
  ExpectFloodInOrder(link.server);
}

TEST_P(Backlogs, ThousandsOfReceivesPostedAtOnceAreEachAskedForOnce) {
  constexpr Tag kCount = 4500;  // More than the filters that may be stale.
  Block(link.client);
  for (Tag tag = 0; tag < kCount; ++tag) sends.push_back(link.client.Send(tag));
  const std::uint64_t before = ControlFrames();
  std::deque<Request> receives;
  for (Tag tag = kCount; tag-- != 0;) receives.push_back(receiver.Receive(tag));
  for (Request& receive : receives) ASSERT_OK(Await(receive));
  // A query, an acceptance and a receipt.
  EXPECT_LT(ControlFrames() - before, (3 * kCount) + 100);
}

TEST_P(Backlogs, AClosingReceiverStillGetsWhatItHadPosted) {
  Block(link.client);
  Request wanted = link.client.Send(1, BytesOf("x"));
  Buffer buffer(1);
  Request receive = link.server.Receive(1, buffer);
  EXPECT_OK(Await(link.server.Close()));
  EXPECT_OK(Await(receive));
  EXPECT_OK(Await(wanted));
  EXPECT_FAILS(Await(sends.back()), Code::kPeerClosed, Delivery::kNotDelivered);
}

TEST_P(Backlogs, SmallSendsStayEagerBehindLargeOnesThatFillTheWindow) {
  const Buffer data(2 * kKiB);
  for (int i = 0; i < 20; ++i) sends.push_back(link.client.Send(1, data));
  EXPECT_OK(Await(link.client.Send(2, Bytes(), {.mode = SendMode::kConfirmed})));
  EXPECT_GT(link.client.counters().rendezvous_sends, 0);
  sends.clear();
}

}  // namespace
}  // namespace towline::test::placed
