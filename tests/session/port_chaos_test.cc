// RDMA ports go down, fall silent and return under bulk traffic, and no operation may notice.
// TOWLINE_TEST_SEEDS is FIRST-LAST, of which this takes every twenty-fifth.

#include <iostream>
#include <map>

#include "session/two_hosts.h"
#include "support/seeds.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

class PortChaos {
 public:
  // `words` are added to the transport's name.
  PortChaos(std::uint64_t seed, std::string_view words)
      : seed_(seed),
        random_(3 * seed),
        hosts_(std::string(kTransports[random_.Between(0, kTransports.size() - 1)]).append(words),
               std::vector<int>(ports_, 100), (3 * seed) + 1) {}

  void Run() {
    hosts_.Open({.log = LogLevel::kInfo, .eager_limit = 16 * kKiB}, random_.OneIn(2));
    VerifiedTraffic traffic(*hosts_.alice, *hosts_.bob, hosts_.link, 400 * kKiB, (3 * seed_) + 2);
    // Once rails are open, any pair of ports is enough to go on.
    traffic.RunUntil(hosts_, [this] { return hosts_.link.client.lanes().size() >= ports_; });
    if (random_.OneIn(3)) traffic.KeepToPutsOfTheClient();
    traffic.RunFor(hosts_, 10ms);
    for (std::uint64_t faults = random_.Between(1, 8); faults != 0; --faults) {
      Strike();
      traffic.RunFor(hosts_, Duration(random_.Skewed(20'000'000)));
      if (random_.OneIn(3)) hosts_.RunFor(Duration(random_.Skewed(2'000'000'000)));
    }
    traffic.Finish(hosts_);
    // The writes that broken ports have held up arrive now, and must meet a fence (G2).
    for (const auto& [host, ports] : broken_) {
      for (const std::string& port : ports) Mend(port);
    }
    traffic.Finish(hosts_);
    std::array closes{hosts_.link.client.Close(), hosts_.link.server.Close()};
    for (Request& close : closes) EXPECT_OK(hosts_.Await(close));
  }

  std::string Story() const {
    return hosts_.log() + hosts_.alice->Snapshot() + hosts_.bob->Snapshot();
  }
  std::uint64_t failovers() const { return hosts_.alice->counters().traffic.failovers; }

 private:
  static constexpr std::array<std::string_view, 6> kTransports{
      "rc_model", "rc_soft_model", "rc_bnxt_model", "dc_mlx5_model", "dc_model", "ud_model"};

  // Each host always has a port that works, though not always the same.
  void Strike() {
    const char host = random_.OneIn(2) ? 'a' : 'b';
    const std::string port = TwoHosts::Port(host, random_.Between(0, ports_ - 1));
    std::set<std::string>& broken = broken_[host];
    if (broken.erase(port) != 0) {
      Mend(port);
    } else if (broken.size() + 1 < ports_) {
      broken.insert(port);
      random_.OneIn(2) ? hosts_.fabric().SetPort(port, false) : hosts_.fabric().Isolate(port, true);
    }
  }

  void Mend(const std::string& port) {
    hosts_.fabric().SetPort(port, true);
    hosts_.fabric().Isolate(port, false);
  }

  const std::uint64_t seed_;
  Random random_;
  const std::size_t ports_ = random_.Between(2, 3);
  TwoHosts hosts_;
  std::map<char, std::set<std::string>> broken_;
};

void RunPortSeeds(std::string_view words, std::uint64_t most) {
  constexpr std::uint64_t kStride = 25;
  const auto [first, asked] = Seeds::FromEnvironment();
  const std::uint64_t last = first + std::min(asked - first, most);
  std::uint64_t failovers = 0;
  for (std::uint64_t seed = first; seed <= last && !testing::Test::HasFailure(); seed += kStride) {
    SCOPED_TRACE("TOWLINE_TEST_SEEDS=" + std::to_string(seed));
    PortChaos chaos(seed, words);
    EXPECT_NO_THROW(chaos.Run());
    if (testing::Test::HasFailure()) std::cout << chaos.Story();
    failovers += chaos.failovers();
  }
  std::cout << "TOWLINE_TEST_SEEDS=" << first << '-' << last << ": " << failovers << " failovers\n";
  EXPECT_GE(failovers, (last - first) / kStride / 2);
}

TEST(PortFaults, NoOperationNoticesThem) { RunPortSeeds("", UINT64_MAX); }
TEST(PortFaults, NorDoesOneOnGpuMemory) {
  for (const char* words : {"_cuda", "_peermem_cuda", "_dmabuf_varied_cuda"})
    RunPortSeeds(words, 300);
}

}  // namespace
}  // namespace towline::test
