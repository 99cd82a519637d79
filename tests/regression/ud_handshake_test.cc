// Two workers connect at once over UD, and their handshake packets are lost, doubled or late. None
// is taken for another, and each pair ends up with one connection that works (G3, G5).
#include <algorithm>
#include <array>

#include "support/testbed.h"
#include "support/ud_packets.h"

namespace towline::test {
namespace {

class UdHandshake : public TransportTest {
 protected:
  void ConnectBothWays() {
    there = Must(alice.Connect(Must(bob.Advertise())));
    back = Must(bob.Connect(Must(alice.Advertise())));
    greetings = {there.Send(7, BytesOf("from alice")), back.Send(7, BytesOf("from bob"))};
  }

  void ExpectEachGreetingOnce() {
    for (const auto& [end, text] : {std::pair(&back, "from alice"), {&there, "from bob"}}) {
      Buffer buffer(std::string_view(text).size());
      ASSERT_OK(Await(end->Receive(7, buffer)));
      EXPECT_TRUE(SameBytes(buffer, BytesOf(text)));
    }
    ExpectTraffic(there, back);
    ExpectTraffic(back, there);
    EXPECT_FALSE(there.Probe(7).ok() || back.Probe(7).ok());
    EXPECT_EQ(alice.counters().endpoints + bob.counters().endpoints, 2);
  }

  void CloseBoth() {
    ASSERT_OK(Await(there.Close()));
    ASSERT_OK(Await(back.Close()));
  }

  Worker& alice = AddWorker();
  Worker& bob = AddWorker();
  Endpoint there;
  Endpoint back;
  std::array<Request, 2> greetings;
};
TOWLINE_RUN_ON(Named("ud_model"), UdHandshake);

TEST_P(UdHandshake, OneSidesRequestAndReplyAreLostUntilTheLinkHeals) {
  for (const std::size_t unlucky : {0U, 1U}) {
    std::vector<ib::ConnectionId> callers;
    int lost = 0;
    fabric().faults().datagram = [&](Bytes datagram) -> model::Fate {
      const std::optional<ConnectPacket> packet = ConnectPacket::Parse(datagram);
      if (!packet) return {};
      if (!packet->is_reply && std::ranges::count(callers, packet->sender) == 0) {
        callers.push_back(packet->sender);
      }
      const bool lose =
          packet->is_reply || (callers.size() > unlucky && packet->sender == callers[unlucky]);
      lost += lose ? 1 : 0;
      return {.copies = lose ? 0 : 1};
    };
    ConnectBothWays();
    RunFor(2s);
    EXPECT_GT(lost, 10) << "both are sent again until they are answered";
    EXPECT_FALSE(there.Probe(7).ok() || back.Probe(7).ok());

    fabric().faults().datagram = nullptr;
    ExpectEachGreetingOnce();
    CloseBoth();
  }
}

TEST_P(UdHandshake, OldPacketsAreDroppedAfterDataAndAfterCloseAndReconnect) {
  const auto replay = [this] {
    const std::uint64_t dropped = bob.counters().packets_dropped;
    fabric().ReplayDatagrams();
    RunUntilQuiet();
    EXPECT_GT(bob.counters().packets_dropped, dropped);
  };
  for (int round = 0; round < 3; ++round) {
    ConnectBothWays();
    if (round != 0) replay();
    ExpectEachGreetingOnce();
    replay();
    ExpectTraffic(there, back, 20 * kKiB);
    EXPECT_FALSE(there.Probe(7).ok() || back.Probe(7).ok());
    CloseBoth();
    replay();
    EXPECT_EQ(alice.counters().endpoints + bob.counters().endpoints, 0);
  }
  EXPECT_EQ(log(), "");
}

TEST_P(UdHandshake, EveryWayOfDroppingDoublingAndDelayingTheFirstSixPackets) {
  static constexpr std::array<model::Fate, 4> kFates{
      {{}, {.copies = 0}, {.copies = 2}, {.delay = 15ms}}};
  for (std::size_t pattern = 0; pattern < 4096 && !HasFailure(); ++pattern) {
    SCOPED_TRACE(pattern);
    RunUntilQuiet();
    fabric().faults().datagram = [rest = pattern](Bytes) mutable {
      return kFates.at(std::exchange(rest, rest / 4) % 4);
    };
    ConnectBothWays();
    ExpectEachGreetingOnce();
    CloseBoth();
  }
}

}  // namespace
}  // namespace towline::test
