// Workers with two soft-RoCE ports each, in the guest.

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "support/process.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

class RealRdmaPorts : public TransportTest {
 protected:
  void SetUp() override {
    const char* add_pair = std::getenv("TOWLINE_TEST_ADD_PAIR");  // NOLINT(*-mt-unsafe)
    if (add_pair == nullptr ||
        std::getenv("TOWLINE_TEST_CUTTABLE") == nullptr) {  // NOLINT(*-mt-unsafe)
      GTEST_SKIP() << "only root in the lossless guest may add a link";
    }
    Shell(std::string(add_pair) + " 1 4200");
    added_ = true;
    Quieten();
    alice = &AddWorker({.devices = "lo,rxe0,rxe2"});
    bob = &AddWorker({.devices = "lo,rxe1,rxe3"});
    link = Connect(*alice, *bob);
  }
  void TearDown() override {
    if (!added_) return;
    link = {};
    for (Worker* worker : {alice, bob}) {
      if (worker != nullptr) *worker = {};
    }
    Shell("rdma link delete rxe2 && rdma link delete rxe3 && ip link delete veth2");
    Shell("for side in 2 3; do ip rule delete iif veth$side; ip rule delete table 1$side; done");
  }

  // As the kernel has counted them, in both directions.
  static std::uint64_t BytesOn(const std::string& interface) {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    std::ifstream("/sys/class/net/" + interface + "/statistics/tx_bytes") >> sent;
    std::ifstream("/sys/class/net/" + interface + "/statistics/rx_bytes") >> received;
    return sent + received;
  }
  // Repeats the transfer until each link has carried that much more.
  void RunUntilBothCarry(std::size_t bytes, const std::function<void()>& transfer) {
    RunUntil([&, first = BytesOn("veth0") + bytes, second = BytesOn("veth2") + bytes] {
      transfer();
      return (BytesOn("veth0") >= first && BytesOn("veth2") >= second) || HasFailure();
    });
  }

  Worker* alice = nullptr;
  Worker* bob = nullptr;
  Link link;

 private:
  bool added_ = false;
};
TOWLINE_RUN_ON(RdmaDevices().empty() ? Named() : Named("rc", "dc", "ud"), RealRdmaPorts);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RealRdmaPorts);

TEST_P(RealRdmaPorts, BothCarryDataAndOneMayGoDownAndReturn) {
  constexpr std::size_t kSize = kMiB;
  RunUntilBothCarry(kSize, [this] { ExpectTraffic(link.client, link.server, kSize); });
  const Region region = Must(bob->Allocate(kSize));
  std::uint64_t round = 0;
  RunUntilBothCarry(kSize, [&] {
    const Buffer data = Pattern(kSize, ++round);
    EXPECT_OK(Await(link.client.Put(region.key(), 0, data)));
    EXPECT_TRUE(SameBytes(region.bytes(), data));
  });
  RunUntilBothCarry(kSize, [&] {
    Buffer buffer(kSize);
    EXPECT_OK(Await(link.client.Get(region.key(), 0, buffer)));
    EXPECT_TRUE(SameBytes(buffer, region.bytes()));
  });

  VerifiedTraffic traffic(*alice, *bob, link, 300 * kKiB);
  traffic.RunUntil(*this, [&] { return traffic.completed() >= 20; });
  Shell("ip link set veth2 down");
  traffic.RunUntil(*this, [this] {
    return std::ranges::count(link.client.lanes(), "192.0.3.2", &LaneInfo::peer_name) == 0;
  });
  traffic.RunUntil(*this,
                   [&, goal = traffic.completed() + 30] { return traffic.completed() >= goal; });
  Shell("ip link set veth2 up");
  traffic.RunUntil(*this, [this] {
    return std::ranges::count(link.client.lanes(), "192.0.3.2", &LaneInfo::peer_name) != 0;
  });
  traffic.Finish(*this);
}

}  // namespace
}  // namespace towline::test
