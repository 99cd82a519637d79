// Regions, keys, puts and gets (G1, G2, G9).
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/endpoint/key_format.h"
#include "support/random.h"
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class OneSided : public PairTest {
 protected:
  static Region Filled(Worker& owner, Bytes contents, const RegionOptions& options = {}) {
    Region region = Must(owner.Allocate(contents.size(), options));
    CopyTo(region.bytes(), contents);
    return region;
  }

  void ExpectEndpointWorks() {
    const Region region = Filled(bob, BytesOf("....."));
    Buffer buffer(5);
    EXPECT_OK(Await(to_bob.Put(region.key(), 0, BytesOf("alive"), {.notify = 99})));
    EXPECT_OK(Await(to_alice.Receive(99)));
    EXPECT_OK(Await(to_bob.Get(region.key(), 0, buffer)));
    EXPECT_EQ(TextOf(buffer), "alive");
  }

  // What a peer that knows the format could make of a key.
  static RemoteKey Forged(const RemoteKey& key,
                          const std::function<void(core::RegionKey&)>& change) {
    core::RegionKey contents = core::RegionKey::Decode(key.bytes());
    change(contents);
    return Must(RemoteKey::FromBytes(contents.Encode()));
  }
};
TOWLINE_RUN_ON(Transports(), OneSided);

TEST_P(OneSided, EverySizeMovesExactlyItsBytesFromPlainAndRegisteredMemory) {
  for (const std::size_t size :
       {std::size_t{0}, std::size_t{1}, std::size_t{129}, std::size_t{4097}, 40 * kKiB, kMiB + 3}) {
    SCOPED_TRACE(size);
    const Buffer data = Pattern(size, size);
    Buffer expected = Poison(size + 10);
    Buffer target = expected;
    CopyTo(MutableBytes(expected).subspan(3), data);
    const Region region = Must(bob.Register(target));
    const Region local = Must(alice.Allocate(size));
    Buffer plain(size);

    ASSERT_OK(Await(to_bob.Put(region.key(), 3, data)));
    EXPECT_TRUE(SameBytes(target, expected));
    for (const MutableBytes buffer : {MutableBytes(plain), local.bytes()}) {
      ASSERT_OK(Await(to_bob.Get(region.key(), 3, buffer)));
      EXPECT_TRUE(SameBytes(buffer, data));
    }
    FillWithPoison(target);
    ASSERT_OK(Await(to_bob.Put(region.key(), 3, local.bytes())));
    EXPECT_TRUE(SameBytes(target, expected));
  }
}

TEST_P(OneSided, ABatchOfScatteredPiecesCompletesAsOne) {
  Random random;
  constexpr std::size_t kPieces = 700;
  constexpr std::size_t kStride = 1000;
  const Buffer data = Pattern(kPieces * kStride);
  const Region region = Filled(bob, Poison(data.size()));
  Buffer expected = Poison(data.size());
  Buffer back = Poison(data.size());
  std::vector<PutPiece> puts;
  std::vector<GetPiece> gets;
  for (std::size_t i = 0; i < kPieces; ++i) {
    const std::size_t offset = (i * 331 % kPieces) * kStride;
    const Bytes piece = Bytes(data).subspan(i * kStride, random.Skewed(kStride));
    CopyTo(MutableBytes(expected).subspan(offset), piece);
    puts.push_back({offset, piece});
    gets.push_back({offset, MutableBytes(back).subspan(offset, piece.size())});
  }
  Request put = to_bob.Put(region.key(), puts);
  puts.clear();  // The list was copied.
  ASSERT_OK(Await(put));
  EXPECT_TRUE(SameBytes(region.bytes(), expected));
  ASSERT_OK(Await(to_bob.Get(region.key(), gets)));
  EXPECT_TRUE(SameBytes(back, expected));
  EXPECT_OK(Await(to_bob.Put(region.key(), puts)));
}

TEST_P(OneSided, ANotificationArrivesOnlyOnceTheDataIsVisible) {
  const Buffer data = Pattern(3 * kMiB);
  const Region region = Must(bob.Allocate(data.size()));
  Request put = to_bob.Put(region.key(), 0, data, {.notify = 7, .immediate = 42});
  const Completion notice = Await(bob.Receive(7));
  EXPECT_TRUE(SameBytes(region.bytes(), data));
  EXPECT_EQ(notice.envelope.immediate, 42);
  EXPECT_OK(Await(put));
}

TEST_P(OneSided, OnceAGetHasNotifiedTheOwnerMayReuseTheMemory) {
  Buffer memory = Pattern(3 * kMiB);
  const Region region = Must(bob.Register(memory));
  Buffer fetched(memory.size());
  Request get = to_bob.Get(region.key(), 0, fetched, {.notify = 7, .immediate = 42});
  EXPECT_EQ(Await(bob.Receive(7)).envelope.immediate, 42);
  FillWithPoison(memory);
  EXPECT_OK(Await(get));
  EXPECT_TRUE(SameBytes(fetched, Pattern(fetched.size())));
}

TEST_P(OneSided, ABatchPastTheLimitIsRefusedUnread) {
  constexpr std::size_t kListBytes = (kMaxPieces + 1) * sizeof(GetPiece);
  void* list = mmap(nullptr, kListBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Region region = Must(bob.Allocate(8));
  EXPECT_FAILS(to_bob.Get(region.key(), {static_cast<GetPiece*>(list), kMaxPieces + 1}).Wait(),
               Code::kLimit);
  munmap(list, kListBytes);
}

TEST_P(OneSided, FlushAndCloseWaitForThemAndTheyQueueUntilTheConnectionIsUp) {
  const Buffer data = Pattern(kRendezvousSize);
  const Region region = Must(bob.Allocate(2 * data.size()));
  Endpoint fresh = Must(alice.Connect(Must(bob.Advertise())));
  Request first = fresh.Put(region.key(), 0, data);
  ASSERT_OK(Await(fresh.Flush()));
  EXPECT_TRUE(first.done());

  Request second = fresh.Put(region.key(), data.size(), data, {.notify = 1});
  ASSERT_OK(Await(fresh.Close()));
  EXPECT_TRUE(second.done());
  EXPECT_OK(second.Wait());
  EXPECT_OK(bob.Probe(1));
  EXPECT_TRUE(SameBytes(region.bytes().last(data.size()), data));
  EXPECT_FAILS(Await(fresh.Put(region.key(), 0, data)), Code::kClosed, Delivery::kNotDelivered);
}

TEST_P(OneSided, AFlushBehindAPutThatLeftIsNeverCalledUndelivered) {
  const Region region = Must(bob.Allocate(8));
  Endpoint fresh = Must(alice.Connect(Must(bob.Advertise())));
  ASSERT_OK(Await(fresh.Put(region.key(), 0, BytesOf("early"))));
  Request flush = fresh.Flush();
  fresh.Abort();
  EXPECT_FAILS(flush.Wait(), Code::kAborted, Delivery::kUnknown);
}

TEST_P(OneSided, BoundsAndRightsAreCheckedBeforeAnythingIsTouched) {
  const Region region = Filled(bob, Poison(100));
  const Region unwritable = Filled(bob, Poison(100), {.rights = {.get = true, .atomic = true}});
  const Region unreadable = Filled(bob, Poison(100), {.rights = {.put = true, .atomic = true}});
  Buffer buffer(10);
  const std::array<PutPiece, 2> batch{{{0, buffer}, {91, buffer}}};
  std::vector<Request> refused;
  refused.push_back(to_bob.Put(region.key(), 91, buffer));
  refused.push_back(to_bob.Get(region.key(), UINT64_MAX - 3, buffer));
  refused.push_back(to_bob.Put(region.key(), batch, {.notify = 1}));
  refused.push_back(to_bob.Put(unwritable.key(), 0, buffer));
  refused.push_back(to_bob.Get(unreadable.key(), 0, buffer));
  refused.push_back(to_alice.Get(region.key(), 0, buffer));  // The key is not Alice's.
  for (Request& request : refused) {
    EXPECT_TRUE(request.done());
    EXPECT_FAILS(request.Wait(), Code::kRemoteAccess, Delivery::kNotDelivered);
  }
  EXPECT_CONTAINS(refused[2].Wait().status.message(), "piece 1: 10 bytes at offset 91");
  EXPECT_FAILS(Await(to_bob.Get(RemoteKey(), 0, buffer)), Code::kInvalidArgument);
  ExpectEndpointWorks();
  EXPECT_FAILS(bob.Probe(1), Code::kNoMessage);
  EXPECT_TRUE(SameBytes(region.bytes(), Poison(100)));
}

TEST_P(OneSided, AForgedKeyFailsThatOperationAndTheTargetIsUntouched) {
  Buffer memory = Poison(200);
  const Region region = Must(bob.Register(MutableBytes(memory).first(100)));
  const Region unwritable =
      Must(bob.Register(MutableBytes(memory).last(100), {.rights = {.get = true}}));
  const RemoteKey longer = Forged(region.key(), [](auto& key) { key.size = 200; });
  const RemoteKey guessed = Forged(region.key(), [](auto& key) {
    key.token[1] ^= 1;
    key.device.address ^= std::uint64_t{1} << 40;
  });
  const RemoteKey mightier =
      Forged(unwritable.key(), [](auto& key) { key.rights = {true, true, true}; });
  const Buffer data(10);
  for (const auto& [key, offset] : {std::pair(longer, 95U), {guessed, 0U}, {mightier, 0U}}) {
    const Status status = Await(to_bob.Put(key, offset, data, {.notify = 1})).status;
    EXPECT_FAILS(status, Code::kRemoteAccess);
    // If a refusal is lost on the way, the put is repeated with no word on its first try.
    if (!lossy()) EXPECT_EQ(status.delivery(), Delivery::kNotDelivered);
  }
  EXPECT_FAILS(Await(to_bob.Atomic32(mightier, 4, AtomicOp::kSwap, 0)), Code::kRemoteAccess);
  ExpectEndpointWorks();
  EXPECT_FAILS(bob.Probe(1), Code::kNoMessage);
  EXPECT_TRUE(SameBytes(memory, Poison(200)));
}

TEST_P(OneSided, ARevokedKeyFailsEvenIfItsMemoryIsRegisteredAgain) {
  Buffer memory = Poison(64 * kKiB);
  Region region = Must(bob.Register(memory));
  const RemoteKey stale = region.key();
  region.Revoke();
  const Region successor = Must(bob.Register(memory));
  const Region other = Filled(bob, Pattern(kRendezvousSize));

  const Buffer data(100);
  Buffer buffer(kRendezvousSize);
  Buffer message(kRendezvousSize);
  Request refused = to_bob.Get(stale, 0, MutableBytes(buffer).first(100));
  Request put_beside = to_bob.Put(successor.key(), 0, Bytes(memory).first(100));
  Request get_beside = to_bob.Get(other.key(), 0, buffer);
  Request send = to_alice.Send(1, other.bytes());
  Request receive = to_bob.Receive(1, message);

  EXPECT_FAILS(Await(refused), Code::kRemoteAccess);
  for (Request* request : {&put_beside, &get_beside, &send, &receive}) EXPECT_OK(Await(*request));
  EXPECT_TRUE(SameBytes(buffer, other.bytes()));
  EXPECT_TRUE(SameBytes(message, other.bytes()));
  EXPECT_FALSE(Await(to_bob.Put(stale, 0, data)).ok());
  ExpectEndpointWorks();
  EXPECT_TRUE(SameBytes(memory, Poison(memory.size())));
}

TEST_P(OneSided, RevokingInMidTransferFreesTheMemoryAtOnce) {
  const Buffer data = Pattern(kHugeSize);
  Buffer memory(kHugeSize);
  Region region = Must(bob.Register(memory));
  Request put = to_bob.Put(region.key(), 0, data);
  RunUntil([&memory] { return FirstOf(memory) != std::byte{0}; });
  region.Revoke();
  FillWithPoison(memory);
  EXPECT_FALSE(Await(put).ok());
  EXPECT_EQ(put.Wait().status.delivery(), Delivery::kUnknown);
  ExpectEndpointWorks();
  EXPECT_TRUE(SameBytes(memory, Poison(kHugeSize)));

  Buffer buffer(kHugeSize);
  region = Must(bob.Register(memory));
  Request get = to_bob.Get(region.key(), 0, buffer);
  RunUntil([&buffer] { return FirstOf(buffer) != std::byte{0}; });
  region = {};
  memory = Buffer();
  EXPECT_FAILS(Await(get), Code::kRemoteAccess);
  ExpectEndpointWorks();
}

TEST_P(OneSided, CancellingInMidTransferFreesTheBufferAtOnce) {
  const Region region = Filled(bob, Pattern(kHugeSize));
  Buffer buffer(kHugeSize);
  Buffer beside(kRendezvousSize);
  Request get = to_bob.Get(region.key(), 0, buffer);
  Request get_beside = to_bob.Get(region.key(), 0, beside);
  RunUntil([&buffer] { return FirstOf(buffer) != std::byte{0}; });
  get.Cancel();
  EXPECT_TRUE(get.done());
  FillWithPoison(buffer);
  EXPECT_FAILS(get.Wait(), Code::kCancelled);
  EXPECT_OK(Await(get_beside));
  EXPECT_TRUE(SameBytes(beside, region.bytes().first(beside.size())));
  EXPECT_TRUE(SameBytes(buffer, Poison(kHugeSize)));

  Request put = to_bob.Put(region.key(), 0, buffer, {.notify = 1});
  RunUntil([&] { return region.bytes().front() == FirstOf(buffer); });
  put.Cancel();
  buffer = Buffer();
  EXPECT_FAILS(put.Wait(), Code::kCancelled, Delivery::kUnknown);
  ExpectEndpointWorks();
  EXPECT_FAILS(bob.Probe(1), Code::kNoMessage);
}

TEST_P(OneSided, NoCancelledPutLandsAfterAFlushOrACloseHasSucceeded) {
  Random random;
  const Region region = Must(bob.Allocate(kMiB));
  const Buffer data = Pattern(kMiB);
  for (int round = 0; round < 24; ++round) {
    Link fresh = Connect(alice, bob);
    ASSERT_OK(Await(fresh.client.Put(region.key(), 0, BytesOf("x"))));
    // Small pieces are copied, so a cancel need not wait for the device to give them back.
    std::vector<PutPiece> pieces;
    const std::size_t size = round % 3 == 0 ? kMiB : random.Between(1, 4096);
    for (std::size_t at = 0; at + size <= kMiB && pieces.size() < 200; at += size) {
      pieces.push_back({at, Bytes(data).subspan(at, size)});
    }
    Request put = fresh.client.Put(region.key(), pieces);
    const bool flush_first = random.OneIn(2);
    if (!flush_first) put.Cancel();
    Request fence = round % 2 == 0 ? fresh.client.Flush() : fresh.client.Close();
    put.Cancel();
    ASSERT_OK(Await(fence));
    FillWithPoison(region.bytes());
    RunUntilQuiet();
    ASSERT_TRUE(SameBytes(region.bytes(), Poison(kMiB))) << "round " << round;
  }
}

TEST_P(OneSided, OnceAnEndpointHasEndedItsPeerReachesNoRegionThroughIt) {
  const Region region = Must(bob.Allocate(8));
  Buffer buffer(8);
  ASSERT_OK(Await(to_bob.Put(region.key(), 0, buffer)));
  to_alice.Abort();
  FillWithPoison(region.bytes());
  Request get = to_bob.Get(region.key(), 0, buffer);
  Request put = to_bob.Put(region.key(), 0, BytesOf("evicted"));
  Request add = to_bob.Atomic64(region.key(), 0, AtomicOp::kAdd, 1);
  for (Request* request : {&get, &put, &add}) EXPECT_FALSE(Await(*request).ok());
  EXPECT_TRUE(SameBytes(region.bytes(), Poison(8)));
  EXPECT_TRUE(SameBytes(buffer, Buffer(8)));
}

TEST_P(OneSided, TheLocalRegionMayBeRevokedWhileAGetFillsIt) {
  const Region remote = Filled(bob, Pattern(8 * kMiB));
  Region local = Must(alice.Allocate(remote.bytes().size()));
  Request get = to_bob.Get(remote.key(), 0, local.bytes());
  RunUntil([&local] { return local.bytes().front() != std::byte{0}; });
  local.Revoke();
  EXPECT_OK(Await(get));
  EXPECT_TRUE(SameBytes(local.bytes(), remote.bytes()));
}

TEST_P(OneSided, TheyFailWithTheirEndpointAndRegionsOutliveTheirWorker) {
  const Buffer data = Pattern(kHugeSize);
  const Region region = Must(bob.Allocate(kHugeSize));
  Request moving = to_bob.Put(region.key(), 0, data, {.notify = 1});
  Request waiting = to_bob.Put(region.key(), 0, data);
  RunUntil([&region] { return region.bytes().front() != std::byte{0}; });
  bob = {};
  FillWithPoison(region.bytes());
  EXPECT_FALSE(Await(moving).ok());
  EXPECT_FALSE(Await(waiting).ok());
  EXPECT_EQ(moving.Wait().status.delivery(), Delivery::kUnknown);
  RunUntil([this] { return !to_bob.status().ok(); });
  // A device may meet the revoked key before the abort has come.
  if (moving.Wait().status.code() != Code::kRemoteAccess) {
    EXPECT_FAILS(moving.Wait(), to_bob.status().code());
    EXPECT_FAILS(waiting.Wait(), to_bob.status().code(), Delivery::kNotDelivered);
  }
  EXPECT_TRUE(SameBytes(region.bytes(), Poison(kHugeSize)));
}

TEST_P(OneSided, AReadOnlyMappingIsASourceAndARemappedOneGivesItsNewBytes) {
  constexpr std::size_t kSize = 128 * kKiB;
  const Region region = Must(bob.Allocate(kSize));
  void* address = nullptr;
  for (std::uint64_t round = 0; round < 2; ++round) {
    address = mmap(address, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const MutableBytes mapping(static_cast<std::byte*>(address), kSize);
    CopyTo(mapping, Pattern(kSize, round));
    mprotect(address, kSize, PROT_READ);
    EXPECT_OK(Await(to_bob.Put(region.key(), 0, mapping)));
    EXPECT_TRUE(SameBytes(region.bytes(), Pattern(kSize, round)));
    {
      const Region readable = Must(alice.Register(mapping, {.rights = {.get = true}}));
      Buffer buffer(kSize);
      EXPECT_OK(Await(to_alice.Get(readable.key(), 0, buffer)));
      EXPECT_TRUE(SameBytes(buffer, mapping));
    }
    munmap(address, kSize);
  }
}

TEST_P(OneSided, AWorkerReachesItsOwnRegionsAndKeysTravelAsText) {
  const Region region = Must(alice.Allocate(kRendezvousSize));
  const RemoteKey key = Must(RemoteKey::Parse(" " + region.key().ToString() + "\n"));
  EXPECT_EQ(key, region.key());
  EXPECT_EQ(key.worker(), alice.id());
  EXPECT_EQ(key.size(), kRendezvousSize);
  Endpoint self = Must(alice.Connect(Must(alice.Advertise())));
  const Buffer data = Pattern(kRendezvousSize);
  EXPECT_OK(Await(self.Put(key, 0, data)));
  EXPECT_TRUE(SameBytes(region.bytes(), data));
}

}  // namespace
}  // namespace towline::test::placed
