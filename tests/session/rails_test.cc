// Bulk data over several links, whose rates are kept on a virtual clock.

#include "support/verified_traffic.h"

namespace towline::test {
namespace {

enum class Bulk : std::uint8_t { kMessages, kPuts, kGets, kBatches };

class Rails : public testing::TestWithParam<Bulk>, public Testbed {
 protected:
  static constexpr std::size_t kRate = 64 * kKiB;  // Each millisecond.

  Rails() : Testbed("memory") { Quieten(); }

  void Open(const std::vector<std::size_t>& rates, const WorkerOptions& options = {}) {
    network().SetLinks(static_cast<std::uint8_t>(rates.size()));
    for (std::uint8_t each = 0; const std::size_t rate : rates) network().Shape(each++, rate);
    Worker& bob = AddWorker(options);
    link = Connect(AddWorker(options), bob);
    region = Must(bob.Register(theirs));
  }

  Request StartTransfer(Request& receive) {
    switch (GetParam()) {
      case Bulk::kMessages:
        receive = link.server.Receive(1, theirs);
        return link.client.Send(1, ours);
      case Bulk::kPuts: return link.client.Put(region.key(), 0, ours);
      case Bulk::kGets: return link.client.Get(region.key(), 0, ours);
      case Bulk::kBatches: break;
    }
    std::vector<PutPiece> pages;
    for (std::size_t at = 0; at < ours.size(); at += 4 * kKiB) {
      pages.push_back({at, Bytes(ours).subspan(at, 4 * kKiB)});
    }
    return link.client.Put(region.key(), pages);
  }

  // In multiples of kRate.
  double Transfer() {
    std::ranges::copy(Pattern(ours.size(), ++transfers), ours.begin());
    const Duration start = now();
    Request receive;
    EXPECT_OK(Await(StartTransfer(receive)));
    EXPECT_TRUE(SameBytes(ours, theirs));
    return static_cast<double>(ours.size()) / kRate / static_cast<double>((now() - start) / 1ms);
  }
  double WarmTransfer() {
    Transfer();
    return Transfer();
  }

  Buffer ours = Buffer(16 * kMiB);
  Buffer theirs = Pattern(ours.size());
  std::uint64_t transfers = 0;
  Link link;
  Region region;
};
INSTANTIATE_TEST_SUITE_P(, Rails,
                         testing::Values(Bulk::kMessages, Bulk::kPuts, Bulk::kGets,
                                         Bulk::kBatches));

TEST_P(Rails, EqualLinksAddUpButOnlyOnceThereIsBulkData) {
  Open({kRate, kRate});
  for (int i = 0; i < 100; ++i) ExpectTraffic(link.client, link.server);
  RunFor(1s);
  EXPECT_EQ(link.client.lanes().size(), 1);
  EXPECT_GT(WarmTransfer(), 1.9);
  EXPECT_EQ(link.client.lanes().size(), 2);
  EXPECT_EQ(link.client.counters().failovers + link.server.counters().failovers, 0);
}

TEST_P(Rails, UnequalLinksAddUpAndFollowAChange) {
  Open({kRate / 4, kRate});
  EXPECT_GT(WarmTransfer(), 0.9 * 1.25);
  network().Shape(0, kRate);
  network().Shape(1, kRate / 4);
  EXPECT_GT(WarmTransfer(), 0.9 * 1.25);
}

TEST_P(Rails, AMuchSlowerLinkStandsBy) {
  Open({kRate, kRate / 50});
  Transfer();
  const LaneInfo before = link.client.lanes().at(1);
  EXPECT_GT(Transfer(), 0.95);
  const LaneInfo after = link.client.lanes().at(1);
  EXPECT_LT(after.bytes_sent - before.bytes_sent + after.bytes_received - before.bytes_received,
            kKiB);
}

TEST_P(Rails, ALinkThatAllButStopsHoldsUpTheOthersOnlyForAMoment) {
  // Each round meets the timers of acknowledgements and of the check in another phase.
  for (int round = 0; round < 6; ++round) {
    Open({kRate, kRate});
    for (int warm = 0; warm <= round / 2; ++warm) Transfer();
    network().Shape(static_cast<std::uint8_t>(round % 2), kRate / 200);
    EXPECT_GT(Transfer(), 0.63) << "that is a pause of over 150 ms, in round " << round;
    EXPECT_EQ(link.client.counters().failovers, 0);
  }
}

TEST_P(Rails, SettingsCapThemAndPutSeveralOnALink) {
  Open({kRate, kRate, kRate}, {.rails = 2, .lanes_per_link = 2});
  EXPECT_GT(WarmTransfer(), 3.5);
  EXPECT_EQ(link.client.lanes().size(), 4);
}

TEST_P(Rails, ALinkThatReturnsIsUsedAgainUnlessItKeepsFlapping) {
  Open({kRate, kRate});
  Transfer();
  network().Cut(1, true);
  Transfer();
  RunFor(1s);
  EXPECT_EQ(link.client.lanes().size(), 1);
  network().Cut(1, false);
  RunFor(5s);
  EXPECT_GT(WarmTransfer(), 1.9);

  const int dialled = network().connections_made();
  for (int flap = 0; flap < 20; ++flap) {
    if (link.client.lanes().size() == 2) network().ResetSurvivable(1);
    Transfer();
  }
  EXPECT_LT(network().connections_made() - dialled, 10);
}

}  // namespace
}  // namespace towline::test
