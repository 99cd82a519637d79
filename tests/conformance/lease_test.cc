// Keys to parts of a region (G2, G9).
#include <algorithm>
#include <array>
#include <deque>

#include "core/endpoint/key_format.h"
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class Leases : public PairTest {
 protected:
  static constexpr Rights kReadWrite{.get = true, .put = true};

  Leases() { FillWithPoison(pool.bytes()); }

  void ExpectRefused(Request request) { EXPECT_FAILS(Await(request), Code::kRemoteAccess); }
  Request PutOne(const RemoteKey& key, std::uint64_t offset = 0) {
    return to_bob.Put(key, offset, BytesOf("x"));
  }

  Region pool = Must(bob.Allocate(kMiB));
  std::array<std::byte, 8> word{};
};
TOWLINE_RUN_ON(Transports(), Leases);

TEST_P(Leases, EachReachesItsOwnPartOfAllocatedAndOfRegisteredMemory) {
  Buffer plain = Poison(kMiB);
  Region registered = Must(bob.Register(plain));
  for (const Region* whole : {&pool, &registered}) {
    Buffer expected = Poison(kMiB);
    for (const auto& [offset, size] : {std::pair(0U, 1U), {5U, 4097U}, {8192U, 700'001U}}) {
      const Region lease = Must(whole->Lease(offset, size, kReadWrite));
      EXPECT_EQ(lease.bytes().data(), &whole->bytes()[offset]);
      EXPECT_EQ(lease.key().size(), size);
      const Buffer data = Pattern(size, offset);
      Buffer back(size);
      CopyTo(MutableBytes(expected).subspan(offset), data);
      ASSERT_OK(Await(to_bob.Put(Must(RemoteKey::Parse(lease.key().ToString())), 0, data)));
      ASSERT_OK(Await(to_bob.Get(lease.key(), 0, back)));
      EXPECT_TRUE(SameBytes(back, data));
    }
    EXPECT_TRUE(SameBytes(whole->bytes(), expected));
  }
}

TEST_P(Leases, TheOwnerChecksBoundsAndRightsWhateverTheKeySays) {
  const Region readable = Must(pool.Lease(4096, 100, {.get = true}));
  const Region writable = Must(pool.Lease(8192, 100, kReadWrite));
  const auto forged = [](const Region& lease) {
    core::RegionKey contents = core::RegionKey::Decode(Encoded(lease.key()));
    contents.size = 200;
    contents.rights = {true, true, true};
    return Must(RemoteKey::FromBytes(contents.Encode()));
  };
  ExpectRefused(PutOne(readable.key()));
  ExpectRefused(PutOne(writable.key(), 100));
  ExpectRefused(PutOne(forged(readable)));
  ExpectRefused(PutOne(forged(writable), 100));
  ExpectRefused(to_bob.Get(forged(readable), 96, word));
  ExpectRefused(to_bob.Atomic64(forged(writable), 0, AtomicOp::kAdd, 1));
  EXPECT_OK(Await(to_bob.Get(readable.key(), 92, word)));
  EXPECT_TRUE(SameBytes(pool.bytes(), Poison(kMiB)));
}

TEST_P(Leases, OneIsRevokedAloneAndAllAreWithTheirRegion) {
  Region first = Must(pool.Lease(0, 100, kReadWrite));
  const Region overlapping = Must(pool.Lease(50, 100, kReadWrite));
  const Region of_first = Must(first.Lease(10, 10, kReadWrite));
  const Region of_overlapping = Must(overlapping.Lease(10, 10, kReadWrite));
  EXPECT_OK(Await(PutOne(of_first.key(), 1)));
  EXPECT_EQ(pool.bytes()[11], std::byte{'x'});
  first.Revoke();
  ExpectRefused(PutOne(first.key()));
  ExpectRefused(PutOne(of_first.key()));
  EXPECT_FAILS(first.Lease(0, 1, {}), Code::kStaleHandle);
  EXPECT_OK(Await(PutOne(of_overlapping.key())));
  EXPECT_OK(Await(PutOne(pool.key())));

  pool = {};
  ExpectRefused(PutOne(overlapping.key()));
  ExpectRefused(PutOne(of_overlapping.key()));
  const Region outliving = Must(bob.Allocate(8));
  const Region of_outliving = Must(outliving.Lease(0, 8, kReadWrite));
  bob = {};
  EXPECT_FAILS(outliving.Lease(0, 1, {}), Code::kStaleHandle);
}

TEST_P(Leases, ARevokedKeyStaysDeadHoweverOftenItsPartIsLeasedAgain) {
  const RemoteKey stale = Must(pool.Lease(0, 8, kReadWrite)).key();
  const auto device_key = [](const RemoteKey& key) {
    const core::DeviceKey device = core::RegionKey::Decode(key.bytes()).device;
    return std::pair(device.address, device.key);
  };
  for (int round = 0; round < 300; ++round) {
    const Region lease = Must(pool.Lease(0, 8, kReadWrite));
    if (round % 100 == 0 || device_key(lease.key()) == device_key(stale)) {
      ExpectRefused(PutOne(stale));
    }
  }
  EXPECT_TRUE(SameBytes(pool.bytes(), Poison(kMiB)));
}

TEST_P(Leases, RevokingInMidTransferFreesThePartAtOnce) {
  const Buffer data = Pattern(kHugeSize);
  const Region large = Must(bob.Allocate(kHugeSize + 8));
  Region lease = Must(large.Lease(8, kHugeSize, kReadWrite));
  Request put = to_bob.Put(lease.key(), 0, data);
  RunUntil([&lease] { return lease.bytes().front() != std::byte{0}; });
  lease.Revoke();
  FillWithPoison(lease.bytes());
  EXPECT_FALSE(Await(put).ok());
  EXPECT_OK(Await(to_bob.Flush()));
  EXPECT_TRUE(SameBytes(lease.bytes(), Poison(kHugeSize)));
}

TEST_P(Leases, AtomicsThroughOneAreAlignedByAddressAndSharedWithTheRegion) {
  const Region odd = Must(pool.Lease(4, 20, {.atomic = true}));
  EXPECT_FAILS(Await(to_bob.Atomic64(odd.key(), 0, AtomicOp::kSwap, 1)), Code::kInvalidArgument);
  EXPECT_OK(Await(to_bob.Atomic64(odd.key(), 4, AtomicOp::kSwap, 41)));
  EXPECT_FAILS(Await(to_bob.Atomic64(odd.key(), 8, AtomicOp::kSwap, 1)), Code::kInvalidArgument);
  EXPECT_EQ(Await(to_bob.Atomic64(pool.key(), 8, AtomicOp::kAdd, 1)).fetched, 41);

  if ((transport() != "rc" && transport() != "dc") || Has("irdma")) return;
  const Region counters = Must(bob.Allocate(32, {.atomics_by = AtomicsBy::kNic}));
  EXPECT_FAILS(counters.Lease(4, 8, {.atomic = true}), Code::kInvalidArgument);
  EXPECT_OK(counters.Lease(4, 3, kReadWrite));
  const Region counter = Must(counters.Lease(8, 8, {.atomic = true}));
  EXPECT_OK(Await(to_bob.Atomic64(counter.key(), 0, AtomicOp::kAdd, 7)));
  EXPECT_EQ(Await(to_bob.Atomic64(counters.key(), 8, AtomicOp::kAdd, 0)).fetched, 7);
}

TEST_P(Leases, TheyNeedTheOwnersProgressNoMoreThanTheirRegionDoes) {
  const Region lease = Must(pool.Lease(100, 8, kReadWrite));
  if (transport() == "rc" || transport() == "dc" || transport() == "shm") Pause(bob);
  EXPECT_OK(Await(to_bob.Put(lease.key(), 0, BytesOf("directly"))));
  EXPECT_OK(Await(to_bob.Get(lease.key(), 0, word)));
  EXPECT_EQ(TextOf(word), "directly");
}

TEST_P(Leases, WhatCannotBeLeasedIsRefusedWithTheCause) {
  const Region readable = Must(pool.Lease(0, 8, {.get = true}));
  EXPECT_CONTAINS(pool.Lease(kMiB, 1, {}).status().message(), "passes the end");
  EXPECT_FAILS(pool.Lease(SIZE_MAX, 2, {}), Code::kInvalidArgument);
  EXPECT_FAILS(readable.Lease(0, 8, kReadWrite), Code::kInvalidArgument);
  EXPECT_FAILS(Region().Lease(0, 0, {}), Code::kStaleHandle);
  EXPECT_EQ(Must(pool.Lease(kMiB, 0, kReadWrite)).key().size(), 0);
}

}  // namespace
}  // namespace towline::test::placed
