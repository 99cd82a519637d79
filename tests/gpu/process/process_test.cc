// CUDA in some processes and not in others. This one never uses it, since its children then could
// not.

#include "support/process.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <csignal>

#include "gpu/gpu_test.h"

namespace towline::test::placed {
namespace {

constexpr std::size_t kSize = 6 * kMiB;

bool IsCudaLoaded() { return core::FindLoadedLibrary("libcuda.so") != nullptr; }

// One end of a connection between two children.
struct Side {
  Side(const Line& parent, const char* transport, Placement placement)
      : worker(Must(Worker::Create({.transports = transport, .devices = "lo"}))) {
    parent.Say(Must(worker.Advertise()).ToString());
    peer = Must(worker.Connect(Must(Address::Parse(parent.Hear()))));
    EXPECT_OK(peer.Flush().Wait());
    // CUDA is loaded only now, with no progress between that and its first buffer.
    SetPlacement(placement);
  }

  RemoteKey ReceiveKey() {
    std::array<std::byte, RemoteKey::kBytes> bytes{};
    EXPECT_OK(peer.Receive(0, bytes).Wait());
    return Must(RemoteKey::FromBytes(bytes));
  }
  void SendKey(const RemoteKey& key) { EXPECT_OK(peer.Send(0, key.bytes()).Wait()); }

  Worker worker;
  Endpoint peer;
};

void Introduce(const Child& first, const Child& second) {
  second.Say(first.Hear());
  first.Say(second.Hear());
}

TEST(Processes, OneThatDoesNotUseCudaNeitherLoadsNorInitialisesIt) {
  Child child([](const Line&) {
    Testbed bed("shm");
    Testbed::Link link = bed.Connect(bed.AddWorker(), bed.AddWorker());
    bed.ExpectTraffic(link.client, link.server, kRendezvousSize);
    EXPECT_FALSE(IsCudaLoaded());
    const auto current = TOWLINE_CUDA_FUNCTION(cuCtxGetCurrent);
    EXPECT_TRUE(IsCudaLoaded());
    bed.ExpectTraffic(link.client, link.server, kRendezvousSize);
    bed.AddWorker();
    CUcontext context = nullptr;
    EXPECT_EQ(current(&context), CUDA_ERROR_NOT_INITIALIZED);
  });
  EXPECT_EQ(child.Join(), "exit 0");
}

void AwaitUnmapping(Worker& worker) {
  for (int i = 0; i < 6000 && cuda::Count("mappings") != 0; ++i) worker.Wait(10ms);
  EXPECT_EQ(cuda::Count("mappings"), 0);
}

// Each round frees its buffers, so the next has their addresses.
void Exchange(const char* transport, Placement senders, Placement receivers) {
  constexpr std::uint64_t kRounds = 3;
  const bool by_ipc =
      transport == std::string_view("shm") && senders == receivers && !cuda::IsReal();
  Child sender([&](const Line& parent) {
    Side side(parent, transport, senders);
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      const Buffer data = Pattern(kSize, round);
      EXPECT_OK(side.peer.Send(1, data).Wait());
      const RemoteKey key = side.ReceiveKey();
      Buffer fetched(kSize);
      EXPECT_OK(side.peer.Put(key, 0, data).Wait());
      EXPECT_OK(side.peer.Get(key, 0, fetched, {.notify = 2}).Wait());
      EXPECT_TRUE(SameBytes(fetched, data));
    }
    if (by_ipc) EXPECT_EQ(cuda::Count("bytes between GPUs"), kRounds * kSize);
    EXPECT_OK(side.peer.Close().Wait());
    EXPECT_EQ(IsCudaLoaded(), senders == Placement::kGpu);
  });
  Child receiver([&](const Line& parent) {
    Side side(parent, transport, receivers);
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      Buffer buffer(kSize);
      EXPECT_OK(side.peer.Receive(1, buffer).Wait());
      EXPECT_TRUE(SameBytes(buffer, test::Pattern(kSize, round)));
      FillWithPoison(buffer);
      const Region region = Must(side.worker.Register(buffer));
      side.SendKey(region.key());
      EXPECT_OK(side.peer.Receive(2).Wait());
    }
    EXPECT_OK(side.peer.Close().Wait());
    EXPECT_EQ(IsCudaLoaded(), receivers == Placement::kGpu);
    if (!by_ipc) return;
    EXPECT_EQ(cuda::Count("bytes between GPUs"), 2 * kRounds * kSize);
    EXPECT_EQ(cuda::Count("handles opened"), kRounds);  // Once for each allocation.
    AwaitUnmapping(side.worker);
  });
  Introduce(sender, receiver);
  EXPECT_EQ(sender.Join(), "exit 0");
  EXPECT_EQ(receiver.Join(), "exit 0");
}

TEST(Processes, TheyExchangeGpuMemoryWhicheverOfThemHasCuda) {
  for (const char* transport : {"shm", "tcp"}) {
    Exchange(transport, Placement::kGpu, Placement::kGpu);
    Exchange(transport, Placement::kGpu, Placement::kHost);
    Exchange(transport, Placement::kHost, Placement::kGpu);
  }
}

TEST(Processes, MemoryThatCannotBeMappedIsCopied) {
  TOWLINE_NEEDS_CUDA_MODEL();
  const auto run = [](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer data = Pattern(kSize);
    std::array buffers{Buffer(kSize), Buffer(kSize), Buffer(kSize)};
    TOWLINE_CUDA_FUNCTION(cuda_model_fail)("cuIpcOpenMemHandle", 0, INT_MAX,
                                           CUDA_ERROR_INVALID_DEVICE);
    const std::array regions{Must(side.worker.Register(data)),
                             Must(side.worker.Register(buffers[0]))};
    for (const Region& region : regions) side.SendKey(region.key());
    std::array requests{side.peer.Get(side.ReceiveKey(), 0, buffers[1]),
                        side.peer.Put(side.ReceiveKey(), 0, data, {.notify = 2}),
                        side.peer.Send(1, data), side.peer.Receive(1, buffers[2]),
                        side.peer.Receive(2)};
    for (Request& request : requests) EXPECT_OK(request.Wait());
    EXPECT_OK(side.peer.Send(3).Wait());
    EXPECT_OK(side.peer.Receive(3).Wait());
    for (const Buffer& buffer : buffers) EXPECT_TRUE(SameBytes(buffer, data));
    EXPECT_GT(TOWLINE_CUDA_FUNCTION(cuda_model_heal)(), 0);
    EXPECT_OK(side.peer.Close().Wait());
  };
  Child first(run);
  Child second(run);
  Introduce(first, second);
  EXPECT_EQ(first.Join(), "exit 0");
  EXPECT_EQ(second.Join(), "exit 0");
}

TEST(Processes, UnmappingBehindABusyDefaultStreamHoldsUpNoEndpoint) {
  Child sender([](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    const Buffer data = Pattern(kSize);
    EXPECT_OK(side.peer.Send(1, data).Wait());
    EXPECT_OK(side.peer.Receive(2).Wait());
    EXPECT_OK(side.peer.Send(1, Pattern(kSize, 1)).Wait());
    EXPECT_OK(side.peer.Close().Wait());
  });
  Child receiver([](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer buffer(kSize);
    EXPECT_OK(side.peer.Receive(1, buffer).Wait());
    {
      const cuda::HeldStream stream(cuda::HeldStream::Which::kDefault);
      EXPECT_FALSE(side.peer.Receive(3).WaitFor(800ms));  // By then the mapping is idle.
      EXPECT_OK(side.peer.Send(2).Wait());
      EXPECT_OK(side.peer.Receive(1, buffer, {.stream = kNoStream}).Wait());
    }
    EXPECT_TRUE(SameBytes(buffer, test::Pattern(kSize, 1)));
    EXPECT_OK(side.peer.Close().Wait());
    if (!cuda::IsReal()) AwaitUnmapping(side.worker);
  });
  Introduce(sender, receiver);
  EXPECT_EQ(sender.Join(), "exit 0");
  EXPECT_EQ(receiver.Join(), "exit 0");
}

// A real GPU copies too fast to be caught in mid-flight, so this tries many moments.
TEST(Processes, WheneverASendIsCancelledItsReceiverGetsAllOfItOrFails) {
  const std::size_t size = cuda::IsReal() ? 1024 * kMiB : kSize;
  const int rounds = cuda::IsReal() ? 200 : 10;
  constexpr std::byte kSent{1};
  Child sender([&](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer data(size);
    for (int round = 0; round < rounds; ++round) {
      Fill(data, kSent);
      EXPECT_OK(side.peer.Receive(2).Wait());
      Request send = side.peer.Send(1, data);
      std::ignore = send.WaitFor(round * (cuda::IsReal() ? 5us : 1000us));
      send.Cancel();
      Fill(data, std::byte{2});
    }
    EXPECT_OK(side.peer.Close().Wait());
  });
  Child receiver([&](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer buffer(size);
    for (int round = 0; round < rounds; ++round) {
      Fill(buffer, std::byte{0});
      Request receive = side.peer.Receive(1, buffer);
      EXPECT_OK(side.peer.Send(2).Wait());
      const Completion received = receive.Wait();
      if (!received.ok()) EXPECT_FAILS(received, Code::kWithdrawn);
      for (std::size_t end = size; end != 0; end -= size / 64) {
        const std::byte last = FirstOf(Bytes(buffer).subspan(end - 1));
        EXPECT_TRUE(last == kSent || (last == std::byte{0} && !received.ok())) << round;
      }
    }
    EXPECT_OK(side.peer.Close().Wait());
  });
  Introduce(sender, receiver);
  EXPECT_EQ(sender.Join(), "exit 0");
  EXPECT_EQ(receiver.Join(), "exit 0");
}

// The model ends the receiver if its copy reads memory that the sender has freed.
TEST(Processes, ACancelWaitsForTheCopyOfAPeerThatComputes) {
  TOWLINE_NEEDS_CUDA_MODEL();
  std::array<int, 2> begun{};
  ASSERT_EQ(pipe2(begun.data(), O_NONBLOCK), 0);
  const std::array ends{core::UniqueFd(begun[0]), core::UniqueFd(begun[1])};
  char signal = 0;
  Child sender([&](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer data = Pattern(kSize);
    Request send = side.peer.Send(1, data);
    while (read(begun[0], &signal, 1) != 1) side.worker.Progress();
    send.Cancel();
    data = {};
    parent.Say("freed");
    EXPECT_OK(side.peer.Close().Wait());
  });
  Child receiver([&](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer buffer(kSize);
    Request receive = side.peer.Receive(1, buffer);
    while (cuda::Count("bytes between GPUs") == 0) side.worker.Progress();
    ASSERT_EQ(write(begun[1], &signal, 1), 1);
    parent.Hear();
    EXPECT_FAILS(receive.Wait(), Code::kWithdrawn);
    EXPECT_OK(side.peer.Close().Wait());
  });
  Introduce(sender, receiver);
  receiver.Say(sender.Hear());
  EXPECT_EQ(sender.Join(), "exit 0");
  EXPECT_EQ(receiver.Join(), "exit 0");
}

TEST(Processes, APeerThatWasStoppedInMidCopyKeepsNothingThatWasWrittenAfterTheCancel) {
  TOWLINE_NEEDS_CUDA_MODEL();
  constexpr std::byte kLater{0x77};
  Child owner([&](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer data = Pattern(kSize);
    Request put = side.peer.Put(side.ReceiveKey(), 0, data);
    while (!parent.has_news()) side.worker.Progress();
    put.Cancel();
    Fill(data, kLater);
    parent.Say("written");
    EXPECT_OK(side.peer.Close().Wait());
  });
  Child reader([&](const Line& parent) {
    Side side(parent, "shm", Placement::kGpu);
    Buffer target(kSize);
    const Region region = Must(side.worker.Register(target));
    side.SendKey(region.key());
    while (cuda::Count("bytes between GPUs") == 0) side.worker.Progress();
    ASSERT_EQ(raise(SIGSTOP), 0);
    EXPECT_FAILS(side.peer.Receive(1).Wait(), Code::kPeerClosed);
    EXPECT_OK(side.peer.Close().Wait());
    test::Buffer end(64);
    cuda::Copy(end.data(), target.data() + kSize - end.size(), end.size());
    EXPECT_FALSE(SameBytes(end, test::Buffer(end.size(), kLater)));
  });
  Introduce(owner, reader);
  ASSERT_EQ(waitpid(reader.pid(), nullptr, WUNTRACED), reader.pid());
  owner.Say("stopped");
  owner.Hear();
  reader.Continue();
  EXPECT_EQ(owner.Join(), "exit 0");
  EXPECT_EQ(reader.Join(), "exit 0");
}

}  // namespace
}  // namespace towline::test::placed
