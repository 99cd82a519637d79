// CUDA's errors, and buffers that are given back while copies run (G1, G2).

#include "gpu/gpu_test.h"

namespace towline::test::placed {
namespace {

class GpuFaults : public GpuTest {
 protected:
  // Sends, puts and gets, while the driver's call after `skip` others fails. Returns whether it
  // came to that. The model ends the process if a copy outlasts the buffers.
  bool SurviveFault(const char* function, int skip, std::size_t size) {
    Buffer data = Pattern(size, static_cast<std::uint64_t>(skip));
    Buffer received(size);
    Buffer target(size);
    Buffer fetched(size);
    const Region sink = Must(bob.Register(target));
    const Region source = Must(bob.Register(data));
    const Tag tag = ++tags_;

    TOWLINE_CUDA_FUNCTION(cuda_model_fail)(function, skip, 1, CUDA_ERROR_OUT_OF_MEMORY);
    Request receive = to_alice.Receive(tag, received);
    Request send = to_bob.Send(tag, data);
    const Completion put = Await(to_bob.Put(sink.key(), 0, data));
    const Completion get = Await(to_bob.Get(source.key(), 0, fetched));
    const auto failed = [](Request& request) { return request.done() && !request.Wait().ok(); };
    RunUntil([&] { return receive.done() || failed(send); });
    // A receive that fails leaves the message for the next.
    if (failed(receive) && receive.Wait().status.code() == Code::kDevice) {
      ExpectCause(receive.Wait());
      receive = to_alice.Receive(tag, received);
    }
    const Completion sent = Await(send);
    if (sent.ok()) EXPECT_OK(Await(receive));
    const bool happened = TOWLINE_CUDA_FUNCTION(cuda_model_heal)() != 0;

    for (const auto& [done, buffer] :
         {std::pair(sent, &received), {put, &target}, {get, &fetched}}) {
      if (done.ok()) EXPECT_TRUE(SameBytes(*buffer, data));
      if (!done.ok()) ExpectCause(done);
    }
    return happened;
  }

  void ExpectCause(const Completion& failure) {
    EXPECT_FAILS(failure, Code::kDevice);
    EXPECT_CONTAINS(failure.status.message(), "CUDA_ERROR_OUT_OF_MEMORY");
    ++failures_;
  }

  int failures_ = 0;

 private:
  Tag tags_ = 0;
};
TOWLINE_RUN_ON(GpuTransports(), GpuFaults);

TEST_P(GpuFaults, WhicheverCallFailsAnOperationHasEveryByteOrTheCause) {
  TOWLINE_NEEDS_CUDA_MODEL();
  for (const std::size_t size : {kEagerSize, 300 * kKiB}) {
    for (int skip = 0; SurviveFault("*", skip, size) && !HasFailure(); ++skip) {
    }
  }
  EXPECT_GT(failures_, 20);
  EXPECT_OK(Await(to_bob.Close()));
}

// The model ends the process if a copy touches memory that has been freed.
TEST_P(GpuFaults, NoCopyOutlivesItsOperationHoweverManyCallsFailInARow) {
  TOWLINE_NEEDS_CUDA_MODEL();
  int failed = 0;
  for (const auto& [function, times] : {std::pair("*", 3), std::pair("cuCtxPushCurrent", 1000)}) {
    for (int skip = 0; skip < 20; ++skip) {
      Buffer data = Pattern(kEagerSize);
      TOWLINE_CUDA_FUNCTION(cuda_model_fail)(function, skip, times, CUDA_ERROR_OUT_OF_MEMORY);
      failed += Await(to_bob.Send(1, data)).ok() ? 0 : 1;
      TOWLINE_CUDA_FUNCTION(cuda_model_heal)();
      data = {};
      ExpectTraffic(to_bob, to_alice);
      bob.Discard(1);
    }
  }
  EXPECT_GT(failed, 5);
}

TEST_P(GpuFaults, AContextThatHasFailedOrIsResetTakesOnlyItsOwnOperationsWithIt) {
  TOWLINE_NEEDS_CUDA_MODEL();
  test::Buffer buffer(kRendezvousSize);
  for (int round = 0; round < 2; ++round) {
    const cuda::Memory memory = cuda::Allocate(kRendezvousSize, 1);
    const Bytes data(memory.get(), kRendezvousSize);
    Request send = to_bob.Send(1, data);
    EXPECT_OK(Await(to_alice.Receive(1, buffer)));
    EXPECT_OK(Await(send));

    TOWLINE_CUDA_FUNCTION(cuda_model_fail)("copy", 0, 1, CUDA_ERROR_ILLEGAL_ADDRESS);
    for (int later = 0; later < 2; ++later) {
      const Completion failed = Await(to_bob.Send(2, data.first(8)));
      EXPECT_FAILS(failed, Code::kDevice, Delivery::kNotDelivered);
      EXPECT_CONTAINS(failed.status.message(), "CUDA_ERROR_ILLEGAL_ADDRESS");
    }
    EXPECT_EQ(TOWLINE_CUDA_FUNCTION(cuda_model_heal)(), 1);
    ExpectTraffic(to_bob, to_alice, kRendezvousSize);
    cuda::Reset(1);
    ExpectTraffic(to_bob, to_alice, kRendezvousSize);
  }
}

TEST_P(GpuFaults, ABufferThatPassesTheEndOfItsAllocationFailsAlone) {
  TOWLINE_NEEDS_CUDA_MODEL();
  const Buffer data = Pattern(kEagerSize);
  EXPECT_FAILS(Await(to_bob.Send(1, Bytes(data.data(), 2 * kEagerSize))), Code::kDevice,
               Delivery::kNotDelivered);
  ExpectTraffic(to_bob, to_alice);
}

TEST_P(GpuFaults, AHeaderOnAGpuIsRefused) {
  EXPECT_FAILS(Await(to_bob.SendActiveMessage(1, Pattern(8))), Code::kInvalidArgument,
               Delivery::kNotDelivered);
}

TEST_P(GpuFaults, AtWhateverStepItIsCancelledOrRevokedTheMemoryMayBeFreed) {
  constexpr std::size_t kSize = 5 * kMiB;
  const Buffer data = Pattern(kSize);
  for (int steps = 0; steps < 24 && !HasFailure(); ++steps) {
    Buffer own = data;
    Buffer peers(kSize);
    Region region = Must(bob.Register(peers));
    const Tag tag = static_cast<Tag>(steps);
    std::array ours{to_bob.Send(tag, own), to_bob.Put(region.key(), 0, own),
                    to_bob.Get(region.key(), 0, own)};
    Request receive = to_alice.Receive(tag, peers);
    for (int step = 0; step < steps / 2; ++step) Step();
    const auto free_own = [&] {
      for (Request& request : ours) request.Cancel();
      own = {};
    };
    const auto free_peers = [&] {
      receive.Cancel();
      region.Revoke();
      peers = {};
    };
    steps % 2 == 0 ? free_own() : free_peers();
    RunFor(5ms);
    free_own();
    free_peers();
    EXPECT_OK(Await(to_bob.Flush()));
  }
  to_alice.Discard();
  ExpectTraffic(to_bob, to_alice, kSize);
}

}  // namespace
}  // namespace towline::test::placed
