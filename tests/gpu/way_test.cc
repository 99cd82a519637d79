// Which way GPU memory takes, and what that costs.

#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "gpu/gpu_test.h"
#include "support/random.h"

namespace towline::test::placed {
namespace {

class Ways : public GpuTest {
 protected:
  // What `transfer` adds to those counts of the model's.
  static std::int64_t Counted(std::initializer_list<const char*> names,
                              const std::function<void()>& transfer) {
    const auto total = [names] {
      std::int64_t sum = 0;
      for (const char* name : names) sum += cuda::IsReal() ? 0 : cuda::Count(name);
      return sum;
    };
    const std::int64_t before = total();
    transfer();
    return total() - before;
  }

  void Transfer(Bytes data, MutableBytes buffer) {
    Request send = to_bob.Send(1, data);
    EXPECT_OK(Await(to_alice.Receive(1, buffer)));
    EXPECT_OK(Await(send));
  }
  bool is_direct() const { return Has("peermem") || Has("dmabuf"); }
};
TOWLINE_RUN_ON(GpuTransports(), Ways);

TEST_P(Ways, LargeTransfersPassThroughTheHostOnlyWhereTheyMustAndTheLogSaysHow) {
  TOWLINE_NEEDS_CUDA_MODEL();
  constexpr std::size_t kSize = 20 * kMiB;
  const Buffer data = Pattern(kSize);
  Buffer received(kSize);
  Buffer target(kSize);
  Buffer fetched(kSize);
  const Region region = Must(bob.Register(target));
  std::int64_t pageable = 0;
  const std::int64_t through_host = Counted({"bytes to host", "bytes to GPU"}, [&] {
    pageable = Counted({"bytes pageable"}, [&] {
      Transfer(data, received);
      EXPECT_OK(Await(to_bob.Put(region.key(), 0, data)));
      EXPECT_OK(Await(to_bob.Get(region.key(), 0, fetched)));
    });
  });
  EXPECT_TRUE(SameBytes(received, data));
  EXPECT_TRUE(SameBytes(fetched, data));
  EXPECT_EQ(pageable, 0);
  EXPECT_EQ(through_host, is_direct() || Has("shm") ? 0 : 6 * kSize);
  const char* elsewhere = Has("shm") ? "by CUDA IPC" : "through host buffers";
  EXPECT_CONTAINS(log(), "over " + std::string(transport()) + ' ' +
                             (is_direct() ? "by direct RDMA" : elsewhere));
  if (is_direct())
    EXPECT_CONTAINS(log(), Has("dmabuf") ? "by dma-buf" : "by the peer-memory module");
  if (GetParam() == "rc_model_cuda")
    EXPECT_CONTAINS(log(), "neither by the module nvidia-peermem nor by dma-buf");
}

TEST_P(Ways, MemoryThatCannotBeSharedIsCopied) {
  constexpr std::size_t kSize = 3 * kMiB;
  const cuda::Memory pooled = cuda::Allocate(kSize, 0, /*pooled=*/true);
  const MutableBytes memory(pooled.get(), kSize);
  const Buffer data = Pattern(kSize);
  Buffer buffer(kSize);
  const Region region = Must(bob.Register(memory));
  EXPECT_OK(Await(to_bob.Put(region.key(), 0, data)));
  EXPECT_OK(Await(to_bob.Get(region.key(), 0, buffer)));
  EXPECT_TRUE(SameBytes(buffer, data));
  FillWithPoison(buffer);
  Transfer(memory, buffer);
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_P(Ways, AHundredThousandPiecesTakeFewCallsOfTheDriver) {
  constexpr std::size_t kPieces = 100'000;
  constexpr std::size_t kPiece = 48;
  constexpr std::size_t kStride = 64;
  test::Buffer expected = test::Pattern(kPieces * kStride);
  const Buffer data{Bytes(expected)};
  Buffer received = Poison(data.size());
  Buffer target = Poison(data.size());
  Buffer fetched = Poison(data.size());
  std::vector<Bytes> from;
  std::vector<MutableBytes> to;
  std::vector<PutPiece> puts;
  std::vector<GetPiece> gets;
  for (std::size_t i = 0; i < kPieces; ++i) {
    const std::size_t at = i * 7919 % kPieces * kStride;
    from.push_back(Bytes(data).subspan(at, kPiece));
    to.push_back(MutableBytes(received).subspan(at, kPiece));
    puts.push_back({at, from.back()});
    gets.push_back({at, MutableBytes(fetched).subspan(at, kPiece)});
    std::fill_n(&expected[at + kPiece], kStride - kPiece, std::byte{0xee});
  }
  const Region region = Must(bob.Register(target));
  Request receive;
  bob.OnActiveMessage(1, [&](Message message) { receive = message.Receive(to); });
  const std::int64_t calls = Counted({"cuMemcpyAsync", "cuMemcpyBatchAsync", "cuLaunchKernel",
                                      "cuPointerGetAttributes", "cuIpcGetMemHandle"},
                                     [&] {
                                       EXPECT_OK(Await(to_bob.SendActiveMessage(1, {}, from)));
                                       EXPECT_OK(Await(receive));
                                       EXPECT_OK(Await(to_bob.Put(region.key(), puts)));
                                       EXPECT_OK(Await(to_bob.Get(region.key(), gets)));
                                     });
  EXPECT_TRUE(SameBytes(received, expected));
  EXPECT_TRUE(SameBytes(fetched, expected));
  EXPECT_LT(calls, 3 * kPieces / 20);
}

// By IPC, later rounds take the kernel for copies, unless it cannot reach their source.
TEST_P(Ways, PiecesOfEverySizeAndAlignmentLandExactly) {
  constexpr std::size_t kSize = 4 * kMiB;
  const test::Buffer data = test::Pattern(kSize);
  Random random(1);
  for (const int gpu : {0, cuda::CountGpus() - 1}) {
    const cuda::Memory source = cuda::Allocate(kSize, gpu);
    cuda::Copy(source.get(), data.data(), kSize);
    const auto put = [&] {
      Buffer target = Poison(kSize);
      test::Buffer expected = test::Poison(kSize);
      std::vector<PutPiece> pieces;
      for (std::size_t at = 0; at < kSize - (128 * kKiB);) {
        const std::size_t unit = random.OneIn(2) ? 16 : 1;
        const std::size_t size = 1 + random.Skewed(100 * kKiB);
        const std::size_t from = random.Skewed(kSize - size) / unit * unit;
        at = (at + unit) / unit * unit;
        pieces.push_back({at, {source.get() + from, size}});
        std::copy_n(&data[from], size, &expected[at]);
        at += size;
      }
      const Region region = Must(bob.Register(target));
      EXPECT_OK(Await(to_bob.Put(region.key(), pieces)));
      EXPECT_TRUE(SameBytes(target, expected));
    };
    const bool launches = Has("shm") && gpu == 0 && !cuda::IsReal();
    while (launches && Counted({"cuLaunchKernel"}, put) == 0 && !HasFailure()) RunFor(1ms);
    for (int round = 0; round < (cuda::IsReal() ? 20 : 1); ++round, RunFor(20ms)) put();
  }
}

TEST_P(Ways, AKindThatIsStatedIsNotLookedUp) {
  TOWLINE_NEEDS_CUDA_MODEL();
  const Buffer data = Pattern(kEagerSize);
  test::Buffer buffer(kEagerSize);
  const cuda::Context context;
  EXPECT_EQ(Counted({"cuPointerGetAttributes"},
                    [&] {
                      Request send = to_bob.Send(1, data, {.memory = MemoryKind::kCuda});
                      EXPECT_OK(Await(to_alice.Receive(1, buffer, {.memory = MemoryKind::kHost})));
                    }),
            0);
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_P(Ways, ManySmallAllocationsAreNotEachSharedByIpc) {
  TOWLINE_NEEDS_CUDA_MODEL();
  constexpr std::size_t kPiece = 4 * kKiB;
  const test::Buffer expected = test::Pattern(300 * kPiece);
  std::vector<Buffer> allocations;
  for (std::size_t at = 0; at < expected.size(); at += kPiece) {
    allocations.emplace_back(Bytes(expected).subspan(at, kPiece));
  }
  const std::vector<Bytes> pieces(allocations.begin(), allocations.end());
  Buffer received(expected.size());
  const std::int64_t exports = Counted({"cuIpcGetMemHandle"}, [&] {
    Request send = to_bob.Send(1, pieces);
    EXPECT_OK(Await(to_alice.Receive(1, received)));
    EXPECT_OK(Await(send));
  });
  EXPECT_LE(exports, 16);
  EXPECT_TRUE(SameBytes(received, expected));
}

TEST_P(Ways, PinnedMemoryIsBoundedStalledPeersStarveNobodyAndAllIsGivenBack) {
  TOWLINE_NEEDS_CUDA_MODEL();
  const Buffer data = Pattern(kHugeSize);
  test::Buffer sink(kHugeSize);
  test::Buffer buffer(kRendezvousSize);
  const std::int64_t left = Counted({"bytes pinned", "streams", "events"}, [&] {
    const std::int64_t pinned = cuda::Count("bytes pinned");
    Worker& carol = AddWorker({.pinned_memory = 2 * kMiB});
    Link stalled = Connect(carol, alice);
    Link live = Connect(carol, bob);
    Request never = stalled.server.Receive(1, sink);
    Request stuck = stalled.client.Send(1, data);
    RunUntil([&sink] { return sink.front() != std::byte{0}; });
    Pause(alice);
    Request send = live.client.Send(1, Bytes(data).first(buffer.size()));
    EXPECT_OK(Await(live.server.Receive(1, buffer)));
    EXPECT_LE(cuda::Count("bytes pinned") - pinned, 2 * kMiB);
    Resume(alice);
    carol = {};
  });
  EXPECT_TRUE(SameBytes(buffer, Bytes(data).first(buffer.size())));
  EXPECT_EQ(left, 0);
}

TEST_P(Ways, OnlyANicExecutesAtomicsOnIt) {
  Buffer word(8);
  const Region region = Must(bob.Register(word));
  const Completion refused = Await(to_bob.Atomic64(region.key(), 0, AtomicOp::kAdd, 1));
  EXPECT_FAILS(refused, Code::kRemoteAccess, Delivery::kNotDelivered);
  EXPECT_CONTAINS(refused.status.message(), "in GPU memory");

  const Result<Region> by_nic = bob.Register(word, {.atomics_by = AtomicsBy::kNic});
  if (!is_direct()) {
    EXPECT_FAILS(by_nic, Code::kUnavailable);
    return;
  }
  EXPECT_OK(Await(to_bob.Atomic64(by_nic->key(), 0, AtomicOp::kAdd, 5)));
  EXPECT_EQ(FirstOf(word), std::byte{5});
}

TEST_P(Ways, AWorkerReachesItsOwnGpuMemory) {
  Endpoint self = Must(alice.Connect(Must(alice.Advertise())));
  ExpectTraffic(self, self, kRendezvousSize);
  EXPECT_CONTAINS(log(), "over self by CUDA IPC");
}

// The model's second GPU shares a switch with port b.
TEST(NearestPort, AWorkerTakesItAndOthersGetOnlyStagedData) {
  TOWLINE_NEEDS_CUDA_MODEL();
  const auto root =
      std::filesystem::temp_directory_path() / ("towline-sysfs-" + std::to_string(getpid()));
  const absl::Cleanup remove = [&root] { std::filesystem::remove_all(root); };
  const auto place = [&root](const std::string& link, const std::string& device) {
    std::filesystem::create_directories(root / "devices" / device);
    std::filesystem::create_directories((root / link).parent_path());
    std::filesystem::create_directory_symlink(root / "devices" / device, root / link);
  };
  place("class/infiniband/a/device", "pci0000:00/0000:00:01.0");
  place("class/infiniband/b/device",
        "pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:00.0/0000:83:00.0");
  place("bus/pci/devices/0000:9b:00.0",
        "pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:04.0/0000:9b:00.0");
  Testbed bed("rc_model_peermem_cuda", 0,
              {{.name = "a", .sysfs_path = root / "class/infiniband/a"},
               {.name = "b", .sysfs_path = root / "class/infiniband/b"}});
  bed.Quieten();
  const cuda::Context context(1);
  const WorkerOptions options{.devices = "all", .log = LogLevel::kInfo};
  Worker& alice = bed.AddWorker(options);
  Worker& bob = bed.AddWorker(options);
  Testbed::Link link = bed.Connect(alice, bob);
  constexpr std::size_t kSize = 8 * kMiB;
  const cuda::Memory memory = cuda::Allocate(kSize, 1);
  const Region region = Must(bob.Register({memory.get(), kSize}));
  const test::Buffer data = test::Pattern(kSize);
  bed.RunUntil([&] {
    EXPECT_OK(bed.Await(link.client.Put(region.key(), 0, data)));
    bed.Stall(10ms);
    return bed.log().find("further from GPU") != std::string::npos || HasFailure();
  });
  EXPECT_TRUE(SameBytes(region.bytes(), data));
  EXPECT_CONTAINS(bed.log(), "opens GPU 0000:9b:00.0 to b:1");
  EXPECT_EQ(bed.log().find("to a:1 by"), std::string::npos);
}

}  // namespace
}  // namespace towline::test::placed
