// Workers with several RDMA ports, on the device model.

#include <algorithm>
#include <functional>

#include "session/two_hosts.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

class SeveralPorts : public testing::TestWithParam<std::string_view>, public TwoHosts {
 protected:
  static constexpr std::size_t kSize = 4 * kMiB;

  explicit SeveralPorts(const std::vector<int>& gigabits = {100, 100, 100})
      : TwoHosts(GetParam(), gigabits) {}

  // Repeats a transfer until the endpoint has that many lanes, and then shows what each carries.
  void ExpectAllCarry(std::size_t lanes, const std::function<void()>& transfer) {
    RunUntil([&] {
      transfer();
      Stall(10ms);
      return link.client.lanes().size() == lanes || HasFailure();
    });
    for (int i = 0; i < 3; ++i) transfer();
    const std::vector<LaneInfo> before = link.client.lanes();
    for (int i = 0; i < 4; ++i) transfer();
    const std::vector<LaneInfo> after = link.client.lanes();
    ASSERT_EQ(after.size(), lanes);
    for (std::size_t i = 0; i < lanes; ++i) {
      EXPECT_GE(after[i].bytes_sent + after[i].bytes_received - before[i].bytes_sent -
                    before[i].bytes_received,
                kSize / 4)
          << "lane " << i;
    }
  }
  void Put(const Region& region) {
    const Buffer data = Pattern(region.bytes().size(), ++puts_);
    EXPECT_OK(Await(link.client.Put(region.key(), 0, data)));
    EXPECT_TRUE(SameBytes(region.bytes(), data));
  }
  bool HasLaneTo(std::string_view address) const {
    return std::ranges::count(link.client.lanes(), address, &LaneInfo::peer_name) != 0;
  }

 private:
  std::uint64_t puts_ = 0;
};
TOWLINE_RUN_ON(Named("rc_model", "rc_bnxt_model", "dc_mlx5_model", "dc_model", "ud_model"),
               SeveralPorts);

TEST_P(SeveralPorts, EachCarriesMessagesAndIsPairedWithinItsSubnet) {
  Open();
  ExpectAllCarry(3, [this] { ExpectTraffic(link.client, link.server, kSize); });
  EXPECT_EQ(link.server.lanes().size(), 3);
  for (const char* subnet : {"10.0.0.", "10.1.0.", "10.2.0."}) {
    EXPECT_TRUE(HasLaneTo(std::string(subnet) + '2')) << subnet;
  }
}

TEST_P(SeveralPorts, OneKeyServesPutsGetsAndBatchesOnEach) {
  Open();
  const Region region = Must(bob->Allocate(kSize));
  ExpectAllCarry(3, [&] { Put(region); });
  ExpectAllCarry(3, [&] {
    Buffer buffer(kSize);
    EXPECT_OK(Await(link.client.Get(region.key(), 0, buffer)));
    EXPECT_TRUE(SameBytes(buffer, region.bytes()));
  });
  ExpectAllCarry(3, [&] {
    Buffer buffer(kSize);
    std::vector<GetPiece> pieces;
    for (std::size_t at = 0; at < kSize; at += 8 * kKiB) {
      pieces.push_back({at, MutableBytes(buffer).subspan(at, 8 * kKiB)});
    }
    EXPECT_OK(Await(link.client.Get(region.key(), pieces)));
    EXPECT_TRUE(SameBytes(buffer, region.bytes()));
  });
}

TEST_P(SeveralPorts, SmallTrafficOpensNoOther) {
  Open({}, /*with_fallback=*/true);
  const Region region = Must(bob->Allocate(8));
  Put(region);
  const std::size_t queue_pairs = fabric().tally().queue_pairs;
  for (int i = 0; i < 300; ++i) {
    ExpectTraffic(link.client, link.server);
    Put(region);
  }
  RunFor(1s);
  EXPECT_EQ(link.client.lanes().size(), 1);
  EXPECT_LE(fabric().tally().queue_pairs, queue_pairs + 2);
}

TEST_P(SeveralPorts, TheSettingCapsTheRails) {
  Open({.rails = 2});
  ExpectAllCarry(2, [this] { ExpectTraffic(link.client, link.server, kSize); });
}

TEST_P(SeveralPorts, WithLittleLockedMemoryOneIsUsed) {
  fabric().faults().memlock_bytes_each = 8 * kMiB;
  Open();
  for (int i = 0; i < 4; ++i) {
    ExpectTraffic(link.client, link.server, kSize);
    RunFor(100ms);
  }
  EXPECT_EQ(link.client.lanes().size(), 1);
}

TEST_P(SeveralPorts, OneThatComesUpLaterIsUsed) {
  fabric().SetPort("a2", false);
  Open();
  const auto send = [this] { ExpectTraffic(link.client, link.server, kSize); };
  ExpectAllCarry(2, send);
  fabric().SetPort("a2", true);
  RunFor(3s);
  ExpectAllCarry(3, send);
}

// No bulk data has flowed, and there is no TCP.
TEST_P(SeveralPorts, AnEndpointOutlivesTheFirstPortOfEitherSide) {
  Open();
  VerifiedTraffic traffic(*alice, *bob, link, 2 * kKiB);
  for (const char* port : {"a0", "b0"}) {
    traffic.RunFor(*this, 20ms);
    fabric().SetPort(port, false);
    const Duration start = now();
    traffic.RunUntil(*this,
                     [&, goal = traffic.completed() + 30] { return traffic.completed() >= goal; });
    EXPECT_LT(now() - start, 100ms) << port;
    traffic.RunFor(*this, 100ms);
    fabric().SetPort(port, true);
    traffic.RunUntil(*this, [this] { return HasLaneTo("10.0.0.2"); });
  }
  traffic.Finish(*this);
}

TEST_P(SeveralPorts, AnEndpointOutlivesADeviceThatIsUnplugged) {
  Open();
  VerifiedTraffic traffic(*alice, *bob, link, 300 * kKiB);
  for (const char* port : {"b0", "a1"}) {
    traffic.RunFor(*this, 100ms);
    fabric().Unplug(port);
  }
  traffic.RunFor(*this, 100ms);
  traffic.Finish(*this);
}

TEST_P(SeveralPorts, AnEndpointWithNoRailOutlivesItsWholeFirstNetwork) {
  Open({.rails = 1});
  VerifiedTraffic traffic(*alice, *bob, link, 2 * kKiB);
  traffic.RunFor(*this, 20ms);
  for (const char* port : {"a0", "b0"}) fabric().Isolate(port, true);
  traffic.RunUntil(*this, [this] { return !HasLaneTo("10.0.0.2"); });
  traffic.Finish(*this);
}

TEST_P(SeveralPorts, TheFirstLaneStaysInTheSubnetOfTheAcceptorsFirstPort) {
  Open({}, /*with_fallback=*/true, /*bobs_first_port=*/1);
  EXPECT_EQ(link.client.lanes().at(0).peer_name, "10.1.0.2");
  EXPECT_EQ(link.server.lanes().at(0).peer_name, "10.1.0.1");
  VerifiedTraffic traffic(*alice, *bob, link, 300 * kKiB);
  traffic.RunFor(*this, 100ms);
  traffic.Finish(*this);
}

class UnequalPorts : public SeveralPorts {
 protected:
  UnequalPorts() : SeveralPorts({400, 40, 100}) {}
};
TOWLINE_RUN_ON(Named("rc_model"), UnequalPorts);

TEST_P(UnequalPorts, AMuchSlowerOneIsNotDialled) {
  Open();
  ExpectAllCarry(2, [this] { ExpectTraffic(link.client, link.server, kSize); });
  EXPECT_FALSE(HasLaneTo("10.1.0.2"));
}

using DevicePorts = SeveralPorts;
TOWLINE_RUN_ON(Named("rc_model", "rc_bnxt_model", "dc_mlx5_model", "dc_model"), DevicePorts);

TEST_P(DevicePorts, NoRailNeedsTheOwnerToMakeProgressOnceItHasItsKey) {
  Open();
  const Region region = Must(bob->Allocate(kSize));
  ExpectAllCarry(3, [&] { Put(region); });
  Pause(*bob);
  ExpectAllCarry(3, [&] { Put(region); });
  const Region unseen = Must(bob->Allocate(kSize));
  Put(unseen);
}

TEST_P(DevicePorts, AGetOutlivesItsRailWithoutTheOwnersProgress) {
  Open();
  const Region region = Must(bob->Allocate(kSize));
  ExpectAllCarry(3, [&] { Put(region); });
  Pause(*bob);
  Buffer buffer(kSize);
  fabric().Isolate("a1", true);
  Request get = link.client.Get(region.key(), 0, buffer);
  EXPECT_OK(Await(get));
  EXPECT_TRUE(SameBytes(buffer, region.bytes()));
  EXPECT_FALSE(HasLaneTo("10.1.0.2"));
}

TEST_P(DevicePorts, ALateWriteOfAnEndedEndpointDoesNotLandThroughItsSuccessor) {
  Worker& owner = AddWorker({.devices = "b0"});
  const Region region = Must(owner.Allocate(kKiB));
  Link first = Connect(AddWorker({.devices = "a0"}), owner);
  Link second = Connect(AddWorker({.devices = "a1"}), owner);
  const Buffer data = Pattern(kKiB);
  EXPECT_OK(Await(first.client.Put(region.key(), 0, data)));
  fabric().Isolate("a0", true);
  Request late = first.client.Put(region.key(), 0, data);
  RunUntilQuiet();
  late.Cancel();
  first = {};
  RunUntilQuiet();
  EXPECT_OK(Await(second.client.Put(region.key(), 0, data)));
  FillWithPoison(region.bytes());
  fabric().Isolate("a0", false);
  RunUntilQuiet();
  EXPECT_TRUE(SameBytes(region.bytes(), Poison(kKiB)));
}

TEST_P(DevicePorts, AnAtomicOfANicWaitsForALaneToItsPort) {
  Open({}, /*with_fallback=*/true, /*bobs_first_port=*/1);
  const Region region = Must(alice->Allocate(8, {.atomics_by = AtomicsBy::kNic}));
  EXPECT_OK(Await(link.server.Atomic64(region.key(), 0, AtomicOp::kAdd, 1)));
  EXPECT_EQ(region.bytes()[0], std::byte{1});
}

TEST_P(DevicePorts, ARevokeClosesEachAndFreesItsRegistrations) {
  Open();
  Region region = Must(bob->Allocate(2 * kSize));
  Region lease = Must(region.Lease(kSize, kSize, {.put = true}));
  for (Region* open : {&lease, &region}) {
    ExpectAllCarry(3, [&] { Put(*open); });
    const RemoteKey key = open->key();
    const std::size_t pinned = fabric().tally().pinned_bytes;
    open->Revoke();
    if (open == &region) EXPECT_LE(fabric().tally().pinned_bytes, pinned - (kSize * 3 * 2));
    FillWithPoison(region.bytes());
    EXPECT_FAILS(Await(link.client.Put(key, 0, Pattern(kSize))), Code::kRemoteAccess);
    EXPECT_OK(Await(link.client.Flush()));
    EXPECT_TRUE(SameBytes(region.bytes(), Poison(2 * kSize)));
  }
}

TEST_P(DevicePorts, NothingOfACancelledPutLandsAfterAFlush) {
  Open();
  const Region region = Must(bob->Allocate(kSize));
  ExpectAllCarry(3, [&] { Put(region); });
  const Buffer data = Pattern(kSize);
  for (int steps = 0; steps < 6; ++steps) {
    Request put = link.client.Put(region.key(), 0, data);
    for (int i = 0; i < steps; ++i) Step();
    put.Cancel();
    EXPECT_OK(Await(link.client.Flush()));
    FillWithPoison(region.bytes());
    RunFor(50ms);
    EXPECT_TRUE(SameBytes(region.bytes(), Poison(kSize)));
  }
}

TEST_P(DevicePorts, TheAtomicsOfANicTakeOnlyTheFirstPort) {
  Open();
  const Region region = Must(bob->Allocate(kSize, {.atomics_by = AtomicsBy::kNic}));
  ExpectAllCarry(3, [&] { Put(region); });
  const auto swap = [&] {
    return Await(link.client.Atomic64(region.key(), 0, AtomicOp::kSwap, 1));
  };
  EXPECT_OK(swap());
  fabric().SetPort("b0", false);
  RunUntil([this] { return !HasLaneTo("10.0.0.2"); });
  Put(region);
  EXPECT_FAILS(swap(), Code::kUnavailable, Delivery::kNotDelivered);
  fabric().SetPort("b0", true);
  RunUntil([this] { return HasLaneTo("10.0.0.2"); });
  EXPECT_OK(swap());
}

}  // namespace
}  // namespace towline::test
