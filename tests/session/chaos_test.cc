// Lanes are reset, silenced and revived at every step, from the first message to the last of the
// close, and no operation may notice (G1, G2, G3, G4, G6). TOWLINE_TEST_SEEDS is FIRST-LAST.

#include <iostream>

#include "support/seeds.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

class Chaos {
 public:
  explicit Chaos(std::uint64_t seed, std::string_view transport = "memory")
      : seed_(seed), random_(3 * seed), bed_(transport, (3 * seed) + 1) {
    bed_.Quieten();
    bed_.network().SetLinks(links_);
  }

  void Run() {
    const WorkerOptions options{.log = LogLevel::kInfo,
                                .eager_limit = random_.OneIn(2) ? 2 * kKiB : 256 * kKiB};
    std::array workers{&bed_.AddWorker(options), &bed_.AddWorker(options)};
    Testbed::Link link = bed_.Connect(*workers[0], *workers[1]);
    EXPECT_OK(bed_.Await(link.server.Flush()));
    VerifiedTraffic traffic(*workers[0], *workers[1], link,
                            random_.OneIn(20) ? 150 * kKiB : 6 * kKiB, (3 * seed_) + 2);
    for (std::uint64_t steps = random_.Between(1, 60); steps != 0; --steps) {
      if (random_.OneIn(2)) traffic.Start();
      Strike();
      workers[random_.Between(0, 1)]->Progress();
      traffic.Check();
    }
    bed_.RunUntil([&] { return Strike(), traffic.Check() || testing::Test::HasFailure(); });

    std::array closes{link.client.Close(), random_.OneIn(2) ? link.server.Close() : Request()};
    bed_.RunUntil([&] {
      Strike();
      return workers[0]->counters().endpoints + workers[1]->counters().endpoints == 0;
    });
    for (Request& close : closes) {
      if (close) EXPECT_OK(close.Wait());
    }
    EXPECT_OK(bed_.Await(link.server.Close()));
    MendAll();
    traffic.Finish(bed_);
    failovers_ = workers[0]->counters().traffic.failovers;
  }

  const std::string& log() const { return bed_.log(); }
  std::uint64_t failovers() const { return failovers_; }

 private:
  // One link always works, though not always the same.
  void Strike() {
    if (faults_left_ == 0 || !random_.OneIn(rarity_)) return;
    --faults_left_;
    const auto link = static_cast<std::uint8_t>(random_.Between(0, links_ - 1));
    const std::uint64_t kind = random_.Between(0, 3);
    if (kind == 0) {
      bed_.Stall(Duration(random_.Skewed(700'000'000)));
    } else if (kind == 1) {
      bed_.network().ResetSurvivable(random_.Between(0, 100));
    } else if (cut_.erase(link) != 0) {
      bed_.network().Cut(link, false);
    } else if (cut_.size() + 1 < links_) {
      cut_.insert(link);
      bed_.network().Cut(link, true);
    }
  }

  void MendAll() {
    for (const std::uint8_t link : cut_) bed_.network().Cut(link, false);
  }

  const std::uint64_t seed_;
  Random random_;
  Testbed bed_;
  const std::uint8_t links_ = static_cast<std::uint8_t>(random_.Between(1, 3));
  const std::uint64_t rarity_ = random_.Between(1, 8);
  std::uint64_t faults_left_ = random_.Between(1, 60);
  std::set<std::uint8_t> cut_;
  std::uint64_t failovers_ = 0;
};

void RunSeeds(std::string_view transport, std::uint64_t most) {
  const auto [first, asked] = Seeds::FromEnvironment();
  const std::uint64_t last = first + std::min(asked - first, most);
  std::uint64_t failovers = 0;
  for (std::uint64_t seed = first; seed <= last && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("TOWLINE_TEST_SEEDS=" + std::to_string(seed));
    Chaos chaos(seed, transport);
    EXPECT_NO_THROW(chaos.Run());
    if (testing::Test::HasFailure()) std::cout << chaos.log();
    failovers += chaos.failovers();
  }
  std::cout << "TOWLINE_TEST_SEEDS=" << first << '-' << last << ": " << failovers << " failovers\n";
  EXPECT_GE(failovers, (last - first) / 2);
}

TEST(Session, NoOperationNoticesWhatHappensToItsLanes) { RunSeeds("memory", UINT64_MAX); }
TEST(Session, NorDoesOneOnGpuMemory) { RunSeeds("memory_varied_cuda", 300); }

// In these rare runs one side's close is complete, and its only lane is a dial that the other side
// has given up. If it leaves at that lane's end, its last frames are never sent again.
TEST(Session, ADialThatThePeerGivesUpIsNotItsLeaving) {
  for (const std::uint64_t seed : {840'406U, 965'240U}) {
    SCOPED_TRACE("TOWLINE_TEST_SEEDS=" + std::to_string(seed));
    EXPECT_NO_THROW(Chaos(seed).Run());
  }
}

}  // namespace
}  // namespace towline::test
