#include "transport/ib_rc/packet_credit.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "support/random.h"

namespace towline::rc {
namespace {

// One sender, and its end at a receiver that others share.
struct CreditedLane {
  explicit CreditedLane(std::ptrdiff_t& unpromised) : receiver(unpromised) {}

  // Sends up to `limit` packets, and returns how many it could.
  int Burst(int limit) {
    std::vector<std::uint32_t> packets;
    while (std::ssize(packets) < limit && sender.available())
      packets.push_back(sender.OnSend(true));
    for (const std::uint32_t packet : packets) {
      receiver.OnReceive(packet, true);
      if (receiver.has_news()) sender.OnReceive(receiver.OnSend(false), false);
    }
    return static_cast<int>(packets.size());
  }

  void Rest() {
    sender.ReturnIfIdle();
    if (sender.has_news()) receiver.OnReceive(sender.OnSend(false), false);
    if (receiver.has_news()) sender.OnReceive(receiver.OnSend(false), false);
  }

  std::ptrdiff_t senders_own = 100;
  PacketCredit sender{senders_own};
  PacketCredit receiver;
};

TEST(PacketCredit, NoSenderEverStallsAndTogetherTheyNeverExceedTheReceives) {
  constexpr std::ptrdiff_t kReceives = 200;
  test::Random random;
  std::ptrdiff_t unpromised = kReceives;
  {
    std::deque<CreditedLane> lanes;
    while (lanes.size() < 12) lanes.emplace_back(unpromised);
    for (int round = 0; round < 20'000; ++round) {
      CreditedLane& lane = lanes[random.Between(0, lanes.size() - 1)];
      if (random.OneIn(3)) {
        lane.Rest();
      } else {
        ASSERT_GT(lane.Burst(1 + static_cast<int>(random.Skewed(100))), 0);
      }
      ASSERT_GE(unpromised, 0);
    }
    std::ptrdiff_t credit = 0;
    for (CreditedLane& lane : lanes) {
      for (; lane.sender.available(); ++credit) lane.sender.OnSend(true);
    }
    EXPECT_LE(credit, kReceives - unpromised);
  }
  EXPECT_EQ(unpromised, kReceives);
}

TEST(PacketCredit, ALateComerGetsItsShareFromThoseWhoAreBusy) {
  std::ptrdiff_t unpromised = 100;
  std::deque<CreditedLane> lanes;
  std::vector<int> sent;
  while (lanes.size() < 5) {
    lanes.emplace_back(unpromised);
    sent.assign(lanes.size(), 0);
    for (int round = 0; round < 100; ++round) {
      for (std::size_t i = 0; i < lanes.size(); ++i) sent[i] += lanes[i].Burst(100);
    }
  }
  EXPECT_GT(2 * std::ranges::min(sent), std::ranges::max(sent));
}

}  // namespace
}  // namespace towline::rc
