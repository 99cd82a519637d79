// Regions that peers map (G2, G9).
#include <algorithm>
#include <thread>

#include "shm/mappings.h"
#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

using MappedRegion = PairTest;
TOWLINE_RUN_ON(Named("shm"), MappedRegion);

TEST_P(MappedRegion, NeedsNoProgressOfItsOwnerButARegisteredOneDoes) {
  Buffer private_memory(8);
  const Region registered = Must(bob.Register(private_memory));
  const Region allocated = Must(bob.Allocate(4 * kMiB));
  const Buffer data = Pattern(4 * kMiB);
  Buffer back(data.size());
  Pause(bob);
  Request waits = to_bob.Put(registered.key(), 0, BytesOf("x"));
  EXPECT_EQ(Await(to_bob.Atomic32(allocated.key(), 4, AtomicOp::kXor, 5)).fetched, 0);
  EXPECT_EQ(Await(to_bob.Atomic32(allocated.key(), 4, AtomicOp::kAdd, 0)).fetched, 5);
  EXPECT_OK(Await(to_bob.Put(allocated.key(), 0, data)));
  EXPECT_OK(Await(to_bob.Get(allocated.key(), 0, back)));
  EXPECT_TRUE(SameBytes(back, data));
  EXPECT_FALSE(waits.done());
  Resume(bob);
  EXPECT_OK(Await(waits));
}

TEST_P(MappedRegion, KeepsItsBytesAndItsHolesWhenItIsRevoked) {
  Region region = Must(bob.Allocate(1024 * kMiB));
  const RemoteKey key = region.key();
  const Buffer data = Pattern(20 * kMiB);
  EXPECT_OK(Await(to_bob.Put(key, (500 * kMiB) + 1, data)));
  region.Revoke();
  EXPECT_TRUE(SameBytes(region.bytes().subspan((500 * kMiB) + 1, data.size()), data));
  EXPECT_FAILS(Await(to_bob.Put(key, 0, data)), Code::kRemoteAccess, Delivery::kNotDelivered);
  for (const SharedMapping& mapping : MappingsOf("towline-regions")) {
    EXPECT_LT(mapping.resident, data.size() + kMiB);
  }
}

TEST_P(MappedRegion, AnotherThreadMayReadItWhileItIsRevoked) {
  Region region = Must(bob.Allocate(40 * kMiB));
  const Buffer data = Pattern(40 * kMiB);
  EXPECT_OK(Await(to_bob.Put(region.key(), 0, data)));
  const std::jthread reader([&data, bytes = region.bytes()](const std::stop_token& stop) {
    for (std::size_t at = 0; !stop.stop_requested(); at = (at + kMiB + 1) % data.size()) {
      ASSERT_EQ(bytes[at], data[at]);
    }
  });
  region.Revoke();
  EXPECT_TRUE(SameBytes(region.bytes(), data));
}

TEST_P(MappedRegion, ThoseOfManyPeersDoNotUseUpOurMappings) {
  std::deque<Link> links;
  for (int peer = 0; peer < 4; ++peer) {
    Worker& owner = AddWorker();
    Link& other = links.emplace_back(Connect(alice, owner));
    for (int i = 0; i < 3000; ++i) {
      const Region region = Must(owner.Allocate(8));
      ASSERT_OK(Await(other.client.Atomic64(region.key(), 0, AtomicOp::kAdd, 1)));
    }
  }
  EXPECT_LT(MappingsOf("towline-regions").size(), 9000);
}

TEST_P(MappedRegion, APeerThatWasStoppedInMidCopyCannotTouchItOnceItIsRevoked) {
  constexpr std::size_t kSize = 4 * kMiB;
  const Address address = Must(bob.Advertise());
  for (int round = 0; round < 10; ++round) {
    Region region = Must(bob.Allocate(kSize));
    Child writer([&, key = region.key()](const Line&) {
      Endpoint owner = Must(AddWorker().Connect(address));
      const Buffer data(kSize, std::byte{1});
      Completion put;
      while (put.ok()) put = owner.Put(key, 0, data).Wait();
      EXPECT_FAILS(put, Code::kRemoteAccess);
    });
    const std::atomic_ref last(region.bytes().back());
    RunUntil([&last] { return last == std::byte{1}; });
    writer.Stop();
    region.Revoke();
    FillWithPoison(region.bytes());
    writer.Continue();
    EXPECT_EQ(writer.Join(), "exit 0");
    ASSERT_TRUE(SameBytes(region.bytes(), Poison(kSize)));
  }
}

TEST_P(MappedRegion, ThousandsTakeNoDescriptorsAndAFreedOnesKeyReachesNoOther) {
  const Resources before = Resources::OfThisProcess();
  std::deque<Region> regions;
  const RemoteKey stale = Must(bob.Allocate(8)).key();
  for (int i = 0; i < 5000; ++i) {
    const Region& region = regions.emplace_back(Must(bob.Allocate(8)));
    ASSERT_OK(Await(to_bob.Atomic64(region.key(), 0, AtomicOp::kAdd, 1)));
  }
  EXPECT_EQ(Resources::OfThisProcess(), before);
  EXPECT_FAILS(Await(to_bob.Put(stale, 0, BytesOf("x"))), Code::kRemoteAccess);
  EXPECT_EQ(Await(to_bob.Atomic64(regions.front().key(), 0, AtomicOp::kAdd, 1)).fetched, 1);
}

}  // namespace
}  // namespace towline::test
