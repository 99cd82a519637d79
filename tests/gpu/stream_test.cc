// Operations follow the work on their streams, and nothing else waits for that.

#include "gpu/gpu_test.h"

namespace towline::test::placed {
namespace {

using cuda::HeldStream;

using Streams = GpuTest;
TOWLINE_RUN_ON(GpuTransports(), Streams);

constexpr std::array kSizes{kEagerSize, 5 * kMiB};

TEST_P(Streams, ASendOrAPutTakesWhatItsStreamHasWritten) {
  for (const std::size_t size : kSizes) {
    for (const auto which : {HeldStream::Which::kNew, HeldStream::Which::kDefault}) {
      Buffer data = Poison(size);
      Buffer received(size);
      Buffer target(size);
      const Buffer expected = Filled(size, 7);
      const Region region = Must(bob.Register(target));
      HeldStream stream(which);
      stream.Fill(data, std::byte{7});
      Request receive = to_alice.Receive(1, received, {.stream = kNoStream});
      Request send = to_bob.Send(1, data, {.stream = stream.get()});
      Request put = to_bob.Put(region.key(), 0, data, {.stream = stream.get()});
      Request flush = to_bob.Flush();
      RunFor(10ms);
      EXPECT_FALSE(send.done() || put.done() || receive.done() || flush.done());
      stream.Release();
      for (Request* request : {&send, &put, &receive, &flush}) EXPECT_OK(Await(*request));
      EXPECT_TRUE(SameBytes(received, expected));
      EXPECT_TRUE(SameBytes(target, expected));
    }
  }
}

TEST_P(Streams, AReceiveOrAGetIsNotOverwrittenByEarlierWork) {
  for (const std::size_t size : kSizes) {
    Buffer data = Pattern(size);
    Buffer received(size);
    Buffer fetched(size);
    const Region region = Must(alice.Register(data));
    HeldStream stream;
    stream.Fill(received, std::byte{7});
    stream.Fill(fetched, std::byte{7});
    Request receive = to_alice.Receive(1, received, {.stream = stream.get()});
    Request get = to_alice.Get(region.key(), 0, fetched, {.stream = stream.get()});
    Request send = to_bob.Send(1, data);
    RunFor(10ms);
    EXPECT_FALSE(receive.done() || get.done());
    stream.Release();
    for (Request* request : {&send, &get, &receive}) EXPECT_OK(Await(*request));
    EXPECT_TRUE(SameBytes(received, data));
    EXPECT_TRUE(SameBytes(fetched, data));
  }
}

TEST_P(Streams, HostMemoryWaitsOnlyForAStreamThatIsNamed) {
  std::array<std::byte, 4> buffer{};
  {
    const HeldStream unnamed(HeldStream::Which::kDefault);
    EXPECT_OK(Await(to_bob.Send(1, BytesOf("free"))));
  }
  HeldStream named;
  Request held =
      to_bob.Send(2, BytesOf("held"), {.memory = MemoryKind::kHost, .stream = named.get()});
  EXPECT_OK(Await(to_alice.Receive(1, buffer)));
  RunFor(10ms);
  EXPECT_FAILS(bob.Probe(2), Code::kNoMessage);
  named.Release();
  EXPECT_OK(Await(to_alice.Receive(2, buffer)));
  EXPECT_EQ(TextOf(buffer), "held");
}

TEST_P(Streams, OneThatStandsStillKeepsTheOrderAndHoldsUpNoOtherTransfer) {
  const Buffer first = Pattern(kRendezvousSize, 1);
  const Buffer second = Pattern(kRendezvousSize, 2);
  Buffer first_received(kRendezvousSize);
  Buffer second_received(kRendezvousSize);
  HeldStream stream;
  Request held = to_bob.Send(1, first, {.stream = stream.get()});
  Request free = to_bob.Send(1, second);
  Request receive = to_alice.Receive(1, first_received);
  EXPECT_OK(Await(to_alice.Receive(1, second_received)));
  EXPECT_TRUE(SameBytes(second_received, second));
  stream.Release();
  EXPECT_OK(Await(receive));
  EXPECT_TRUE(SameBytes(first_received, first));
}

TEST_P(Streams, ADeadlineNamesTheStreamAndLosesNoMessage) {
  for (const std::size_t size : kSizes) {
    Buffer data = Pattern(size);
    Buffer buffer = Poison(size);
    const Region region = Must(alice.Register(data));
    const HeldStream stream;
    Request send = to_bob.Send(1, data);
    RunUntil([this] { return bob.Probe(1).ok(); });
    std::array late{
        to_alice.Receive(1, buffer, {.stream = stream.get()}).WithTimeout(5ms),
        to_alice.Get(region.key(), 0, buffer, {.stream = stream.get()}).WithTimeout(5ms),
        to_alice.Send(2, buffer, {.stream = stream.get()}).WithTimeout(5ms)};
    for (Request& request : late) {
      EXPECT_FAILS(Await(request), Code::kDeadline);
      EXPECT_CONTAINS(request.Wait().status.message(), "its CUDA stream");
    }
    EXPECT_TRUE(SameBytes(buffer, Poison(size)));
    EXPECT_OK(Await(to_alice.Receive(1, buffer)));
    EXPECT_TRUE(SameBytes(buffer, data));
    EXPECT_OK(Await(send));
  }
  EXPECT_OK(Await(to_alice.Close()));
}

TEST_P(Streams, AnAbortOrAShutdownEndsWhatWaitsForOne) {
  for (const bool aborts : {true, false}) {
    Buffer buffer = Poison(8);
    Worker& carol = AddWorker();
    Link carols = Connect(carol, bob);
    const Region region = Must(bob.Allocate(8));
    ASSERT_OK(Await(carols.server.Send(1, BytesOf("whole"), {.mode = SendMode::kConfirmed})));
    const HeldStream stream;
    std::vector<Request> waiting;
    waiting.push_back(carols.client.Receive(1, buffer, {.stream = stream.get()}));
    if (aborts) {
      waiting.push_back(carols.client.Get(region.key(), 0, buffer, {.stream = stream.get()}));
      waiting.push_back(carols.client.Send(2, buffer, {.stream = stream.get()}));
      carols.client.Abort();
    } else {
      ASSERT_OK(Await(carols.server.Close()));
      RunUntil([&carol] { return carol.counters().endpoints == 0; });
      carol.Shutdown();
    }
    for (Request& request : waiting) EXPECT_FAILS(request.Wait(), Code::kAborted);
    EXPECT_EQ(carol.counters().held_bytes, 0);
  }
}

TEST_P(Streams, OneThatIsCapturingAGraphIsRefusedAndItsCaptureIsNotSpoilt) {
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(data.size());
  const cuda::Context context;
  CUstream stream = nullptr;
  TOWLINE_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  TOWLINE_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  const Completion refused = Await(to_bob.Send(1, Bytes(data).first(8), {.stream = stream}));
  Request send = to_bob.Send(1, data);
  EXPECT_OK(Await(to_alice.Receive(1, buffer)));
  CUgraph graph = nullptr;
  TOWLINE_CUDA(cuStreamEndCapture, stream, &graph);
  TOWLINE_CUDA(cuStreamDestroy, stream);
  EXPECT_FAILS(refused, Code::kInvalidArgument, Delivery::kNotDelivered);
  EXPECT_CONTAINS(refused.status.message(), "capturing");
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST(BusyGpu, ItHoldsUpNoWorkerThatEndsAndThenGetsItsMemoryBack) {
  Testbed bed("tcp_cuda");
  const std::int64_t pinned = cuda::IsReal() ? 0 : cuda::Count("bytes pinned");
  cuda::CountGpus();  // It makes a stream of the tests' own, as does HeldStream.
  const std::int64_t streams = cuda::IsReal() ? 0 : cuda::Count("streams") + 1;
  Worker& alice = bed.AddWorker();
  Worker& bob = bed.AddWorker();
  {
    Testbed::Link link = bed.Connect(alice, bob);
    bed.ExpectTraffic(link.client, link.server, kRendezvousSize);
  }
  HeldStream stream;
  alice = {};
  bob = {};
  stream.Release();
  if (cuda::IsReal()) return;
  bed.RunUntil(
      [&] { return cuda::Count("bytes pinned") == pinned && cuda::Count("streams") == streams; });
}

}  // namespace
}  // namespace towline::test::placed
