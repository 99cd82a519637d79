// Real processes talk while others among them are killed, stopped and restarted, for
// TOWLINE_TEST_SOAK_SECONDS. Now and then all rest, and those that are never killed must hold no
// more than at the first rest.
#include <malloc.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <thread>

#include "absl/strings/str_format.h"
#include "core/handles/handles.h"
#include "soak/talker.h"
#include "support/process.h"
#include "transport/stream/frame_writer.h"

namespace towline::test {
namespace {

using RealClock = std::chrono::steady_clock;

constexpr std::size_t kSoakRanks = 4;
constexpr std::size_t kImmortals = 2;
constexpr Duration kSoakTimeout = 5s;

struct Usage {
  static Usage Of(const Worker& worker) {
    const struct mallinfo2 heap = mallinfo2();
    std::ifstream maps("/proc/self/maps");
    const auto mappings = std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
    return {heap.uordblks + heap.hblkhd - core::Handles::CoreOf(worker).pool.idle_bytes(), mappings,
            Resources::OfThisProcess(), model::RealQueuePairs()};
  }

  // Tables keep the size of their peak, and on soft-RoCE each of DC's initiators may keep a spare.
  // All but shared memory also keep a writer for each lane that had output at one time.
  bool Within(const Usage& first, std::string_view transport, std::size_t most_lanes) const {
    const std::size_t writers = transport == "shm" ? 0 : most_lanes * sizeof(stream::FrameWriter);
    return heap <= first.heap + (512 * kKiB) + writers && mappings <= first.mappings + 16 &&
           process.descriptors <= first.process.descriptors &&
           process.threads <= first.process.threads &&
           queue_pairs <= first.queue_pairs + (transport == "dc" ? 8 : 0);
  }

  std::size_t heap;  // Without the worker's pool of idle blocks, which has its own bound.
  std::ptrdiff_t mappings;
  Resources process;
  int queue_pairs;
};

// Obeys "talk", "prove", "rest", "report" and "RANK CARD".
void Serve(const Line& test, std::string_view transport, std::size_t rank, std::uint64_t stream) {
  Testbed bed(transport);
  const std::vector<std::string>& devices = bed.rdma_devices();
  Worker& worker =
      bed.AddWorker({.devices = devices.empty() ? "lo" : devices[rank % devices.size()],
                     .log = LogLevel::kOff,
                     .peer_timeout = kSoakTimeout,
                     .connect_timeout = 2 * kSoakTimeout,
                     .close_timeout = 2 * kSoakTimeout});
  Talker talker(worker, stream);
  test.Say(talker.Card());
  std::optional<Usage> first;
  for (bool resting = true; !testing::Test::HasFailure(); talker.Step(resting)) {
    if (!test.has_news()) continue;
    const std::string order = test.Hear();
    if (order == "talk" || order == "rest") {
      resting = order == "rest";
    } else if (order == "prove") {
      const std::uint64_t enough = talker.verified() + 20;
      const RealClock::time_point end = RealClock::now() + 60s;
      while (talker.verified() < enough && RealClock::now() < end) talker.Step(false);
      EXPECT_GE(talker.verified(), enough) << "the traffic has stopped for good";
      test.Say("proved");
    } else if (order == "report") {
      const auto flat = [&] {
        return !first || Usage::Of(worker).Within(*first, transport, talker.most_talks_at_once());
      };
      const RealClock::time_point start = RealClock::now();
      while (RealClock::now() < start + (talker.idle() && flat() ? 100ms : 60s)) talker.Step(true);
      const Usage usage = Usage::Of(worker);
      std::cout << absl::StreamFormat(
                       "rank %d: %d verified, %d endpoints ended, %d at once; holds %d KiB, "
                       "%d mappings, %d descriptors, %d queue pairs\n",
                       rank, talker.verified(), talker.talks_ended(), talker.most_talks_at_once(),
                       usage.heap / kKiB, usage.mappings, usage.process.descriptors,
                       usage.queue_pairs)
                << std::flush;
      EXPECT_TRUE(talker.idle());
      EXPECT_TRUE(flat());
      first = first.value_or(usage);
      test.Say("reported");
    } else {
      talker.Learn(std::stoul(order), order.substr(order.find(' ') + 1));
    }
  }
}

class Tormentor {
 public:
  explicit Tormentor(std::string_view transport) : transport_(transport) {
    for (std::size_t rank = 0; rank < kSoakRanks; ++rank) Restart(rank);
  }

  void Run(Duration time) {
    const RealClock::time_point end = RealClock::now() + time;
    for (int round = 0; round < 2 || (RealClock::now() < end && !testing::Test::HasFailure());
         ++round) {
      for (auto& rank : ranks_) rank->Say("talk");
      const Duration length = std::min<Duration>(time / 3, 1min);
      for (const auto rest = RealClock::now() + length; RealClock::now() < rest;) {
        Strike(length / 4);
      }
      Rest();
    }
    std::cout << kills_ << " kills, " << stops_ << " stops, " << partitions_ << " partitions\n";
  }

 private:
  void Restart(std::size_t rank) {
    EXPECT_FALSE(ranks_[rank] && ranks_[rank]->has_news()) << "a rank has failed";
    ranks_[rank].reset();
    ranks_[rank].emplace(
        [&](const Line& test) { Serve(test, transport_, rank, 1 + rank + (kSoakRanks * kills_)); });
    cards_[rank] = absl::StrFormat("%d %s", rank, ranks_[rank]->Hear());
    for (std::size_t other = 0; other < kSoakRanks; ++other) {
      if (other == rank || !ranks_[other]) continue;
      ranks_[other]->Say(cards_[rank]);
      ranks_[rank]->Say(cards_[other]);
    }
  }

  void Strike(Duration longest) {
    const auto pause = [&](Duration most) {
      std::this_thread::sleep_for(Duration(
          random_.Between(0, static_cast<std::uint64_t>(std::min(most, longest).count()))));
    };
    pause(2s);
    const Duration outage = random_.OneIn(4) ? 2 * kSoakTimeout : 500ms;
    if (random_.OneIn(2)) {
      const std::size_t victim = random_.Between(kImmortals, kSoakRanks - 1);
      ++kills_;
      Restart(victim);
      ranks_[victim]->Say("talk");
    } else if (transport_ == "tcp" && random_.OneIn(2)) {
      ++partitions_;
      Shell(absl::StrFormat("nft 'add rule inet soak cut tcp sport & 6 == %d drop'",
                            2 * random_.Between(0, 3)));
      pause(outage);
      Shell("nft flush chain inet soak cut");
    } else {
      ++stops_;
      const Child& victim = *ranks_[random_.Between(0, kSoakRanks - 1)];
      victim.Stop();
      pause(outage);
      victim.Continue();
    }
  }

  void AskImmortals(std::string_view order) {
    for (std::size_t rank = 0; rank < kImmortals; ++rank) {
      ranks_[rank]->Say(order);
      ranks_[rank]->Hear();
    }
  }

  void Rest() {
    AskImmortals("prove");
    for (auto& rank : ranks_) rank->Say("rest");
    AskImmortals("report");
    for (auto& rank : ranks_) EXPECT_FALSE(rank->has_news()) << "a rank has failed";
  }

  const std::string_view transport_;
  Random random_;
  std::array<std::optional<Child>, kSoakRanks> ranks_;
  std::array<std::string, kSoakRanks> cards_;
  std::uint64_t kills_ = 0;
  int stops_ = 0;
  int partitions_ = 0;
};

using Soak = testing::TestWithParam<std::string_view>;
TOWLINE_RUN_ON(RdmaDevices().empty() ? Named("tcp", "shm") : Named("rc", "ud", "dc"), Soak);

TEST_P(Soak, TrafficStaysRightAndResourcesFlat) {
  const char* seconds = std::getenv("TOWLINE_TEST_SOAK_SECONDS");  // NOLINT(*-mt-unsafe)
  const std::chrono::seconds time(seconds == nullptr ? 6 : std::stoi(seconds));
  Child soak([&](const Line& test) {
    if (GetParam() == "tcp") {
      if (!EnterOwnNetwork()) return test.Say("refused");
      Shell(
          "nft 'add table inet soak; add chain inet soak cut { type filter hook input priority 0; "
          "};"
          "add chain inet soak loss { type filter hook input priority 1; };"
          "add rule inet soak loss numgen random mod 100 < 1 drop'");
    }
    test.Say("begun");
    Tormentor(GetParam()).Run(time);
  });
  if (soak.Hear() == "refused") GTEST_SKIP() << "this system forbids user namespaces";
  EXPECT_EQ(soak.Join(time + 10min), "exit 0");
}

}  // namespace
}  // namespace towline::test
