// A fence orders what follows it after the one-sided operations before it.
#include <algorithm>
#include <cstring>

#include "support/cuda.h"
#include "support/random.h"
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class Fence : public PairTest {
 protected:
  static constexpr std::size_t kSize = 2 * kMiB;

  Buffer memory = Buffer(kSize);
  Region region = Must(bob.Register(memory));
  const Buffer data = Pattern(kSize);
};
TOWLINE_RUN_ON(Transports(), Fence);

TEST_P(Fence, AMessageArrivesOnlyOnceAnEarlierPutIsWhole) {
  bool was_whole = false;
  bool arrived = false;
  bob.OnActiveMessage(1, [&](Message) {
    was_whole = SameBytes(memory, data);
    arrived = true;
  });
  Request put = to_bob.Put(region.key(), 0, data);
  to_bob.Fence();
  Request send = to_bob.SendActiveMessage(1, {});
  RunUntil([&] { return arrived; });
  EXPECT_TRUE(was_whole);
  EXPECT_TRUE(put.done());
  EXPECT_OK(Await(put));
  EXPECT_OK(Await(send));
}

TEST_P(Fence, AChainOfPutsGetsAndAtomicsActsAsIfEachWereWaitedFor) {
  constexpr std::size_t kSteps = 60;
  Random random;
  const Region allocated = Must(bob.Allocate(kSize));
  for (const Region* target : {&std::as_const(region), &allocated}) {
    Buffer expected(kSize);
    std::deque<std::pair<Buffer, Buffer>> gets;
    std::vector<Request> requests;
    for (std::size_t step = 0; step < kSteps; ++step) {
      const std::size_t size = 8 + random.Skewed(kRendezvousSize);
      if (random.OneIn(3)) {
        auto& [got, wanted] = gets.emplace_back(size, Buffer(Bytes(expected).first(size)));
        requests.push_back(to_bob.Get(target->key(), 0, got));
      } else if (random.OneIn(3) && !cuda::IsOnGpu(target->bytes().data())) {
        requests.push_back(to_bob.Atomic64(target->key(), 0, AtomicOp::kSwap, step));
        CopyTo(expected, std::as_bytes(std::span(&step, 1)));
      } else {
        const Bytes piece = Bytes(data).subspan(step, size);
        requests.push_back(to_bob.Put(target->key(), 0, piece));
        CopyTo(expected, piece);
      }
      to_bob.Fence();
    }
    ASSERT_OK(Await(to_bob.Flush()));
    for (Request& request : requests) EXPECT_OK(request.Wait());
    for (const auto& [got, wanted] : gets) EXPECT_TRUE(SameBytes(got, wanted));
    EXPECT_TRUE(SameBytes(target->bytes(), expected));
  }
}

TEST_P(Fence, MessagesKeepTheirOrderAndACloseWaitsForThem) {
  std::vector<Request> requests;
  for (Tag tag = 0; tag < 30; tag += 3) {
    requests.push_back(
        to_bob.Put(region.key(), 0, Bytes(data).first(kRendezvousSize), {.notify = tag}));
    to_bob.Fence();
    requests.push_back(to_bob.Send(tag + 1));
    requests.push_back(to_bob.Send(tag + 2));
  }
  EXPECT_OK(Await(to_bob.Close()));
  for (Request& request : requests) EXPECT_OK(request.Wait());
  for (Tag tag = 0; tag < 30; ++tag) EXPECT_EQ(Await(to_alice.Receive(kAnyTag)).envelope.tag, tag);
}

TEST_P(Fence, WhatItHoldsCanBeCancelledWithNoEffect) {
  std::uint64_t word = 0;
  const Region counter = Must(bob.Register(std::as_writable_bytes(std::span(&word, 1))));
  Request put = to_bob.Put(region.key(), 0, data);
  to_bob.Fence();
  Request send = to_bob.Send(1);
  Request add = to_bob.Atomic64(counter.key(), 0, AtomicOp::kAdd, 1);
  Request last = to_bob.Send(2);
  EXPECT_CONTAINS(alice.Snapshot(), "before its fence");
  EXPECT_TRUE(send.TryCancel());
  add.Cancel();
  EXPECT_FAILS(add.Wait(), Code::kCancelled, Delivery::kNotDelivered);
  EXPECT_EQ(Await(to_alice.Receive(kAnyTag)).envelope.tag, 2);
  EXPECT_OK(Await(to_bob.Flush()));
  EXPECT_EQ(word, 0);
}

TEST_P(Fence, ItIsLiftedIfTheOperationBeforeItIsCancelled) {
  Request put = to_bob.Put(region.key(), 0, data);
  to_bob.Fence();
  Request send = to_bob.Send(1);
  put.Cancel();
  EXPECT_OK(Await(to_alice.Receive(1)));
  EXPECT_OK(Await(send));
}

TEST_P(Fence, ACancelledPutNeverLandsOnWhatFollowsIt) {
  const Region allocated = Must(bob.Allocate(8));
  const Region registered = Must(bob.Register(allocated.bytes()));
  ASSERT_OK(Await(to_bob.Put(allocated.key(), 0, BytesOf("0"))));
  for (const bool cancels_first : {false, true}) {
    Pause(bob);
    Request old = to_bob.Put(registered.key(), 0, BytesOf("1"));
    if (cancels_first) old.Cancel();
    to_bob.Fence();
    Request last = to_bob.Put(allocated.key(), 0, BytesOf("2"));
    old.Cancel();
    RunUntilQuiet();
    Resume(bob);
    EXPECT_OK(Await(last));
    EXPECT_OK(Await(to_bob.Flush()));
    EXPECT_EQ(TextOf(allocated.bytes().first(1)), "2");
  }
}

TEST_P(Fence, WhatItHoldsFailsUndeliveredWithTheEndpoint) {
  Request put = to_bob.Put(region.key(), 0, data);
  std::vector<Request> held;
  for (int i = 0; i < 10'000; ++i) {
    to_bob.Fence();
    held.push_back(i % 2 == 0 ? to_bob.Send(1) : to_bob.Put(region.key(), 0, data));
  }
  to_bob.Abort();
  for (Request& request : held) {
    ASSERT_TRUE(request.done());
    ASSERT_TRUE(Is(request.Wait(), Code::kAborted, Delivery::kNotDelivered));
  }
  EXPECT_EQ(alice.counters().pending_operations, 0);
}

TEST_P(Fence, ItHoldsWhileTheEndpointConnects) {
  Worker& carol = AddWorker();
  Endpoint endpoint = Must(carol.Connect(Must(bob.Advertise())));
  Request put = endpoint.Put(region.key(), 0, data);
  endpoint.Fence();
  Buffer tail(8);
  EXPECT_OK(Await(endpoint.Get(region.key(), kSize - tail.size(), tail)));
  EXPECT_TRUE(SameBytes(tail, Bytes(data).last(tail.size())));
  EXPECT_TRUE(put.done());
}

}  // namespace
}  // namespace towline::test::placed
