// Sizes and counts that take too long for every run.
#include <malloc.h>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

using Scale = PairTest;
TOWLINE_RUN_ON(Transports(), Scale);

TEST_P(Scale, MessagesPastThirtyTwoBitsArriveInOrderWithExactLengths) {
  for (const std::size_t size : {(std::size_t{1} << 31) + 1, (std::size_t{1} << 32) + 1}) {
    const Buffer data = Pattern(size, size);
    Buffer buffer(size);
    Request first = to_bob.Send(1, data);
    Request empty = to_bob.Send(1);
    Request last = to_bob.Send(1, BytesOf("last"));
    EXPECT_EQ(Await(to_alice.Receive(1, buffer)).envelope.length, size);
    EXPECT_TRUE(SameBytes(buffer, data));
    EXPECT_EQ(Await(to_alice.Receive(1, buffer)).envelope.length, 0);
    EXPECT_EQ(Await(to_alice.Receive(1, buffer)).envelope.length, 4);
    EXPECT_OK(Await(first));
  }
}

TEST_P(Scale, ThousandsOfClientsComeAndGoAndLeaveNothing) {
  const Buffer data(kRendezvousSize);
  Buffer buffer(kRendezvousSize);
  const auto serve = [&](int clients) {
    for (int client = 0; client < clients; ++client) {
      Link visit = Connect(alice, bob);
      const Request unreceived = visit.client.Send(2);
      const Request send = visit.client.Send(1, data);
      Request receive = visit.server.Receive(1, buffer);
      if (client % 2 == 0) {
        ASSERT_OK(Await(receive));
        ASSERT_OK(Await(visit.server.Receive(2, buffer)));
        ASSERT_OK(Await(visit.client.Close()));
      } else {
        visit.client.Abort();
        ASSERT_FALSE(Await(receive).ok());
      }
    }
    RunUntil([this] { return bob.counters().endpoints == 1; });
    Has("model") ? RunFor(1min) : RunUntilQuiet();
  };
  serve(1000);  // The model remembers its first datagrams.
  const Resources resources = Resources::OfThisProcess();
  const std::size_t memory = mallinfo2().uordblks;
  const auto queue_pairs = [this] { return Has("model") ? fabric().tally().queue_pairs : 0; };
  const std::size_t queue_pairs_before = queue_pairs();
  serve(5000);
  EXPECT_EQ(queue_pairs(), queue_pairs_before);
  EXPECT_EQ(Resources::OfThisProcess(), resources);
  EXPECT_LT(mallinfo2().uordblks, memory + (256 * kKiB));
  EXPECT_EQ(bob.counters().held_bytes, 0);
}

using LargeBatch = PairTest;
TOWLINE_RUN_ON(Transports(), LargeBatch);

TEST_P(LargeBatch, AHundredThousandScatteredPagesCompleteAsOneRequest) {
  constexpr std::size_t kPieces = 100'000;
  constexpr std::size_t kPage = 4 * kKiB;
  const Buffer data = Pattern(kPieces * kPage);
  const Region region = Must(bob.Allocate(data.size()));
  const Region local = Must(alice.Allocate(data.size()));
  std::vector<PutPiece> puts;
  std::vector<GetPiece> gets;
  for (std::size_t i = 0; i < kPieces; ++i) {
    const std::size_t offset = i * 7919 % kPieces * kPage;
    puts.push_back({offset, Bytes(data).subspan(i * kPage, kPage)});
    gets.push_back({offset, local.bytes().subspan(i * kPage, kPage)});
  }
  ASSERT_OK(Await(to_bob.Put(region.key(), puts)));
  EXPECT_TRUE(SameBytes(region.bytes().subspan(puts[1].offset, kPage), puts[1].data));
  ASSERT_OK(Await(to_bob.Get(region.key(), gets)));
  EXPECT_TRUE(SameBytes(local.bytes(), data));
}

TEST_P(Scale, HundredsOfThousandsOfReceivesMatchOutOfOrder) {
  constexpr Tag kCount = 200'000;
  std::vector<Request> receives;
  receives.reserve(kCount);
  for (Tag tag = 0; tag < kCount; ++tag) receives.push_back(bob.Receive(tag));
  for (Tag tag = kCount; tag-- != 0;) {
    to_bob.Send(tag).OnComplete([](const Completion& sent) { EXPECT_OK(sent); });
  }
  for (Tag tag = 0; tag < kCount; ++tag) ASSERT_EQ(Await(receives[tag]).envelope.tag, tag);
}

}  // namespace
}  // namespace towline::test
