// Bounded memory for unexpected messages (G7).
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

constexpr std::uint64_t kBudget = 256 * kKiB;

class Budget : public TransportTest {
 protected:
  // Sends numbered messages until they no longer move.
  std::vector<Request> Flood(Endpoint& to, Bytes data, std::uint32_t count) {
    std::vector<Request> sends;
    sends.reserve(count);
    for (std::uint32_t i = 0; i < count; ++i) sends.push_back(to.Send(1, data, {.immediate = i}));
    RunUntilOutOfCredit(to, receiver);
    return sends;
  }

  Worker& receiver = AddWorker({.name = "receiver", .unexpected_budget = kBudget});
  Link link = Connect(AddWorker(), receiver);
};
TOWLINE_RUN_ON(Transports(), Budget);

TEST_P(Budget, AFloodStaysWithinItAndArrivesLaterInOrder) {
  constexpr std::uint32_t kCount = 2000;
  for (const std::size_t size : {std::size_t{0}, kEagerSize, 20 * kKiB}) {
    SCOPED_TRACE(size);
    const Buffer data = Pattern(size);
    std::vector<Request> sends = Flood(link.client, data, kCount);
    EXPECT_FALSE(sends.back().done());

    Buffer buffer(size);
    for (std::uint32_t i = 0; i < kCount; ++i) {
      ASSERT_LE(receiver.counters().held_bytes, kBudget);
      const Completion received = Await(link.server.Receive(1, buffer));
      ASSERT_OK(received);
      ASSERT_EQ(received.envelope.immediate, i);
      ASSERT_TRUE(SameBytes(buffer, data));
    }
    for (Request& send : sends) ASSERT_OK(Await(send));
    EXPECT_EQ(receiver.counters().held_bytes, 0);
  }
}

TEST_P(Budget, OutOfEagerCreditASenderFallsBackToRendezvous) {
  const Buffer data(20 * kKiB);
  const std::vector<Request> sends = Flood(link.client, data, 50);
  // Its receive may come first although the data of those before it could never all be held.
  Request last = link.client.Send(2, data);
  Buffer buffer(data.size());
  EXPECT_OK(Await(link.server.Receive(2, buffer)));
  EXPECT_GT(link.client.counters().rendezvous_sends, 0);
}

TEST_P(Budget, FloodersShareItAndShutNobodyOut) {
  const Buffer data(kKiB);
  std::deque<Link> flooders;
  std::vector<std::vector<Request>> floods;
  for (int i = 0; i < 6; ++i) {
    Link& flooder = flooders.emplace_back(Connect(AddWorker(), receiver));
    floods.push_back(Flood(flooder.client, data, 1000));
  }
  EXPECT_LE(receiver.counters().held_bytes, kBudget);

  const Buffer wanted = Pattern(100 * kKiB);
  Buffer buffer(wanted.size());
  Request send = link.client.Send(2, wanted);
  EXPECT_OK(Await(link.server.Receive(2, buffer)));
  EXPECT_TRUE(SameBytes(buffer, wanted));
}

TEST_P(Budget, AMessageWhoseDescriptionExceedsItStillArrives) {
  const std::vector<Bytes> segments(kMaxSegments, BytesOf("x"));
  std::size_t seen = 0;
  receiver.OnActiveMessage(1, [&seen](Message message) { seen = message.segment_sizes().size(); });
  Request send = link.client.SendActiveMessage(1, {}, segments);
  RunUntil([&seen] { return seen != 0; });
  EXPECT_EQ(seen, kMaxSegments);
}

TEST_P(Budget, CancelAndFlushGetThroughWhenItIsFull) {
  std::vector<Request> sends = Flood(link.client, {}, 2000);
  for (; !sends.back().done(); sends.pop_back()) sends.back().Cancel();
  EXPECT_OK(Await(link.client.Flush()));
  EXPECT_OK(Await(link.client.Close()));
  EXPECT_EQ(link.server.counters().unexpected_messages, sends.size());
}

TEST_P(Budget, AFullReceiverCanCloseAndTheSenderLearnsWhatWasLost) {
  std::vector<Request> sends = Flood(link.client, {}, 2000);
  EXPECT_OK(Await(link.server.Close()));
  std::size_t delivered = 0;
  for (Request& send : sends) {
    const Completion sent = Await(send);
    if (!sent.ok()) EXPECT_FAILS(sent, Code::kPeerClosed, Delivery::kNotDelivered);
    delivered += sent.ok() ? 1U : 0U;
  }
  EXPECT_LT(delivered, sends.size());
  EXPECT_EQ(link.server.counters().unexpected_messages, delivered);
  EXPECT_FAILS(Await(link.client.Close()), Code::kPeerClosed, Delivery::kNotDelivered);
}

TEST_P(Budget, MessagesThatClosedPeersLeftAreLoggedWhenTheyFillHalfOfIt) {
  const Buffer data(30 * kKiB);
  for (int client = 0; client < 5; ++client) {
    EXPECT_EQ(log(), "");
    Link visit = Connect(AddWorker(), receiver);
    Request send = visit.client.Send(1, data);
    ASSERT_OK(Await(visit.client.Close()));
    RunUntil([this] { return receiver.counters().endpoints == 1; });
    if (receiver.counters().held_bytes > kBudget / 2) break;
  }
  EXPECT_CONTAINS(log(), "op=close ended with messages that nobody has received");
}

TEST_P(Budget, AStallIsLogged) {
  const std::vector<Request> sends = Flood(link.client, {}, 2000);
  RunUntil([this] { return !log().empty(); });
  EXPECT_CONTAINS(log(), "warning worker=receiver endpoint=1 op=receive stalled");
  EXPECT_CONTAINS(log(), "TOWLINE_UNEXPECTED_BUDGET");
}

}  // namespace
}  // namespace towline::test::placed
