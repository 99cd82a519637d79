#include "transport/ib_common/packet_credit.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "support/random.h"

namespace towline::ib {
namespace {

// One sender, and its end at a receiver that others share.
struct CreditedLane {
  explicit CreditedLane(ReceiveBudget& budget) : receiver(budget) {
    receiver.Resize(kMinWindow);
    receiver.Grant(kMinWindow);
    Update();
  }

  void Update() {
    if (receiver.owes_update()) sender.Raise(receiver.Advertise());
  }

  // Sends up to `limit` packets, and returns how many it could.
  int Burst(int limit) {
    const int packets = std::min(limit, sender.available());
    sender.next += static_cast<PacketNumber>(packets);
    const bool ran_dry = sender.available() == 0;
    for (int left = packets; left != 0; --left) {
      if (left == 1 && ran_dry) receiver.Grow();
      receiver.Slide();
      Update();
    }
    return packets;
  }

  void Rest() {
    receiver.OnGivenBack(sender.GiveBack());
    Update();
  }

  PacketCredit sender;
  PacketWindow receiver;
};

TEST(PacketCredit, NoSenderEverStallsAndTogetherTheyNeverExceedTheReceives) {
  constexpr int kReceives = 200;
  test::Random random;
  ReceiveBudget budget{.ungranted = kReceives, .unassigned = kReceives};
  {
    std::deque<CreditedLane> lanes;
    while (lanes.size() < 12) lanes.emplace_back(budget);
    for (int round = 0; round < 20'000; ++round) {
      CreditedLane& lane = lanes[random.Between(0, lanes.size() - 1)];
      if (random.OneIn(3)) {
        lane.Rest();
      } else {
        ASSERT_GT(lane.Burst(1 + static_cast<int>(random.Skewed(100))), 0);
      }
      ASSERT_GE(budget.unassigned, 0);
    }
    int credit = 0;
    for (CreditedLane& lane : lanes) {
      credit += lane.sender.available();
    }
    EXPECT_LE(credit, kReceives - budget.unassigned);
  }
  EXPECT_EQ(budget.unassigned, kReceives);
}

TEST(PacketCredit, ALateComerGetsItsShareFromThoseWhoAreBusy) {
  ReceiveBudget budget{.ungranted = 100, .unassigned = 100};
  std::deque<CreditedLane> lanes;
  std::vector<int> sent;
  while (lanes.size() < 5) {
    lanes.emplace_back(budget);
    sent.assign(lanes.size(), 0);
    for (int round = 0; round < 100; ++round) {
      for (std::size_t i = 0; i < lanes.size(); ++i) sent[i] += lanes[i].Burst(100);
    }
  }
  EXPECT_GT(2 * std::ranges::min(sent), std::ranges::max(sent));
}

}  // namespace
}  // namespace towline::ib
