// Active messages, whose receiver places the segments.
#include <algorithm>
#include <array>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

constexpr HandlerId kHandler = 9;

class ActiveMessages : public PairTest {
 protected:
  ActiveMessages() { Collect(kHandler); }

  void Collect(HandlerId id) {
    bob.OnActiveMessage(id, [this](Message message) { inbox.push_back(std::move(message)); });
  }

  Message NextMessage() {
    RunUntil([this] { return !inbox.empty(); });
    Message message = std::move(inbox.front());
    inbox.pop_front();
    return message;
  }

  // Sends segments of these sizes, and receives each into a buffer of its own.
  void ExpectRoundTrip(const std::vector<std::uint64_t>& sizes, std::size_t header_size) {
    std::vector<Buffer> data;
    data.reserve(sizes.size());
    for (const std::uint64_t size : sizes) data.push_back(Pattern(size, data.size()));
    // Neither the header nor the list outlives the call.
    Request send = to_bob.SendActiveMessage(kHandler, test::Pattern(header_size),
                                            std::vector<Bytes>(data.begin(), data.end()));

    Message message = NextMessage();
    EXPECT_TRUE(SameBytes(message.header(), Pattern(header_size)));
    ASSERT_TRUE(std::ranges::equal(message.segment_sizes(), sizes));
    std::vector<Buffer> buffers;
    buffers.reserve(sizes.size());
    for (const std::uint64_t size : sizes) buffers.emplace_back(size);
    EXPECT_OK(Await(message.Receive(std::vector<MutableBytes>(buffers.begin(), buffers.end()))));
    EXPECT_OK(Await(send));
    for (std::size_t i = 0; i < data.size(); ++i) ASSERT_TRUE(SameBytes(buffers[i], data[i])) << i;
  }

  std::deque<Message> inbox;
};
TOWLINE_RUN_ON(Transports(), ActiveMessages);

TEST_P(ActiveMessages, TheReceiverSeesHeaderAndSizesAndThenPlacesTheSegments) {
  ExpectRoundTrip({}, 0);
  ExpectRoundTrip({}, 13);
  ExpectRoundTrip({0, 0}, 1);
  ExpectRoundTrip({5, 0, 2000, 1}, 13);
  ExpectRoundTrip({kRendezvousSize, 3, 0, 2 * kMiB}, 13);
}

TEST_P(ActiveMessages, TheLimitsAreReachedAndPassingThemIsRefused) {
  ExpectRoundTrip(std::vector<std::uint64_t>(kMaxSegments, 3), kMaxHeaderBytes);
  EXPECT_FAILS(Await(to_bob.SendActiveMessage(kHandler, {}, std::vector<Bytes>(kMaxSegments + 1))),
               Code::kLimit, Delivery::kNotDelivered);
  EXPECT_FAILS(Await(to_bob.SendActiveMessage(kHandler, Buffer(kMaxHeaderBytes + 1))),
               Code::kLimit);
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(ActiveMessages, TheHandlerMayReceiveAtOnceIntoOneBuffer) {
  const std::array segments = {BytesOf("tow"), BytesOf("line")};
  Buffer buffer(7);
  Request receive;
  bob.OnActiveMessage(kHandler, [&](Message message) { receive = message.Receive(buffer); });
  EXPECT_OK(Await(to_bob.SendActiveMessage(kHandler, {}, segments,
                                           {.immediate = 4, .mode = SendMode::kSynchronous})));
  EXPECT_EQ(TextOf(buffer), "towline");
  EXPECT_EQ(receive.Wait().envelope.immediate, 4);
  EXPECT_EQ(receive.Wait().envelope.tag, kHandler);
}

TEST_P(ActiveMessages, UnfitBuffersAreRefusedAndTheMessageIsKept) {
  const std::array segments = {BytesOf("ab"), BytesOf("cde")};
  Request send = to_bob.SendActiveMessage(kHandler, {}, segments);
  Message message = NextMessage();
  Buffer first(BytesOf("...."));
  Buffer second(3);
  Buffer short_second(2);
  EXPECT_FAILS(Await(message.Receive(std::array{MutableBytes(first)})), Code::kInvalidArgument);
  EXPECT_FAILS(Await(message.Receive(std::array<MutableBytes, 2>{first, short_second})),
               Code::kInvalidArgument);
  EXPECT_OK(Await(message.Receive(std::array<MutableBytes, 2>{first, second})));
  EXPECT_EQ(TextOf(first), "ab..");
  EXPECT_EQ(TextOf(second), "cde");
}

TEST_P(ActiveMessages, DecliningTellsASenderWhoWaits) {
  const Buffer large(kRendezvousSize);
  const std::array segments = {Bytes(large)};
  Request offer = to_bob.SendActiveMessage(kHandler, {}, segments);
  Request synchronous =
      to_bob.SendActiveMessage(kHandler, {}, {}, {.mode = SendMode::kSynchronous});
  NextMessage().Decline();
  NextMessage().Decline();
  EXPECT_FAILS(Await(offer), Code::kDeclined, Delivery::kNotDelivered);
  EXPECT_FAILS(Await(synchronous), Code::kDeclined, Delivery::kNotDelivered);
  EXPECT_EQ(bob.counters().held_bytes, 0);
}

TEST_P(ActiveMessages, TheyMayBeReceivedOutOfOrder) {
  const Buffer data = Pattern(kRendezvousSize);
  const std::array segments = {Bytes(data)};
  Request first = to_bob.SendActiveMessage(kHandler, BytesOf("1"), segments);
  Request second = to_bob.SendActiveMessage(kHandler, BytesOf("2"), segments);
  const Message earlier = NextMessage();
  Message later = NextMessage();
  EXPECT_EQ(TextOf(earlier.header()), "1");

  Buffer buffer(kRendezvousSize);
  EXPECT_OK(Await(later.Receive(buffer)));
  EXPECT_OK(Await(second));
  EXPECT_FALSE(first.done());
}

TEST_P(ActiveMessages, TheyWaitInOrderForTheirHandlerAndNeverMatchATag) {
  constexpr HandlerId kLate = 10;
  Request wildcard = bob.Receive(kAnyTag);
  for (const std::string_view header : {"a", "b", "c"}) {
    EXPECT_OK(Await(to_bob.SendActiveMessage(kLate, BytesOf(header))));
  }
  EXPECT_OK(Await(to_bob.Flush()));
  EXPECT_FALSE(wildcard.done());
  EXPECT_CONTAINS(log(), "worker=bob endpoint=1 op=message waits: no handler is set for id 10");

  Collect(kLate);
  for (const std::string_view header : {"a", "b", "c"}) {
    EXPECT_EQ(TextOf(NextMessage().header()), header);
  }
}

TEST_P(ActiveMessages, AHandlerMayRemoveItself) {
  int calls = 0;
  bob.OnActiveMessage(kHandler, [this, &calls](Message) {
    bob.OnActiveMessage(kHandler, {});
    ++calls;
  });
  Request first = to_bob.SendActiveMessage(kHandler, BytesOf("1"));
  Request second = to_bob.SendActiveMessage(kHandler, BytesOf("2"));
  EXPECT_OK(Await(to_bob.Flush()));
  EXPECT_EQ(calls, 1);
  Collect(kHandler);
  EXPECT_EQ(TextOf(NextMessage().header()), "2");
}

TEST_P(ActiveMessages, AHeldMessageLearnsThatItsDataWillNotCome) {
  Buffer buffer(kRendezvousSize);
  const std::array segments = {Bytes(buffer)};
  Request withdrawn = to_bob.SendActiveMessage(kHandler, {}, segments);
  Request aborted = to_bob.SendActiveMessage(kHandler, {}, segments);
  Message first = NextMessage();
  Message second = NextMessage();
  withdrawn.Cancel();
  EXPECT_FAILS(Await(first.Receive(buffer)), Code::kWithdrawn);
  to_bob.Abort();
  EXPECT_FAILS(Await(second.Receive(buffer)), Code::kPeerAborted);
}

}  // namespace
}  // namespace towline::test::placed
