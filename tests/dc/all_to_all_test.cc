// Every worker sends to every other, on a fixed number of queue pairs. Then some are killed, and
// the rest do it again (G5).
#include <algorithm>
#include <deque>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

// The last sixteenth are killed.
std::size_t SurvivorsOf(std::size_t count) { return count - (count / 16); }

// In step d it sends to rank + d and receives from rank - d, a few steps at a time.
class Member {
 public:
  Member(Worker& worker, std::size_t rank, const std::vector<Address>& all)
      : worker_(worker), rank_(rank), all_(all), endpoints_(all.size()) {}

  void Begin(std::size_t alive) {
    alive_ = alive;
    step_ = 1;
  }

  // Returns whether it has finished.
  bool Advance() {
    for (; !transfers_.empty() && transfers_.front().request.done(); transfers_.pop_front()) {
      Check(transfers_.front());
    }
    for (; step_ < all_.size() && transfers_.size() < 16; ++step_) {
      const std::size_t to = (rank_ + step_) % all_.size();
      const std::size_t from = (rank_ + all_.size() - step_) % all_.size();
      Transfer& out = transfers_.emplace_back(to, false, Block(rank_, to));
      out.request =
          EndpointTo(to).Send(alive_, out.bytes, {.mode = test::SynchronousIf(to >= alive_)});
      Transfer& in = transfers_.emplace_back(from, true, Buffer(Block(from, rank_).size()));
      in.request = EndpointTo(from).Receive(alive_, in.bytes);
    }
    return transfers_.empty();
  }

 private:
  struct Transfer {
    Transfer(std::size_t peer, bool inbound, Buffer bytes)
        : peer(peer), inbound(inbound), bytes(std::move(bytes)) {}

    std::size_t peer;
    bool inbound;
    Buffer bytes;
    Request request;
  };

  // One of each rank's is large enough to be read in place.
  Buffer Block(std::size_t from, std::size_t to) const {
    return Pattern(from + to == all_.size() ? 300 * kKiB : 200, (from * all_.size()) + to + alive_);
  }

  Endpoint& EndpointTo(std::size_t peer) {
    Endpoint& endpoint = endpoints_[peer];
    if (!endpoint) endpoint = Must(worker_.Connect(all_[peer], {.timeout = kForever}));
    return endpoint;
  }

  void Check(Transfer& transfer) const {
    const Completion done = transfer.request.Wait();
    if (transfer.peer >= alive_) {
      EXPECT_FAILS(done, Code::kPeerLost);
      return;
    }
    EXPECT_OK(done);
    if (transfer.inbound) EXPECT_TRUE(SameBytes(transfer.bytes, Block(transfer.peer, rank_)));
  }

  Worker& worker_;
  const std::size_t rank_;
  const std::vector<Address>& all_;
  std::vector<Endpoint> endpoints_;
  std::size_t alive_ = 0;
  std::size_t step_ = 0;
  std::deque<Transfer> transfers_;
};

// The ranks of one process.
struct Team {
  Worker& Add(Testbed& bed, WorkerOptions options) {
    options.log = LogLevel::kOff;
    return *workers.emplace_back(&bed.AddWorker(std::move(options)));
  }
  void Join(std::size_t first_rank) {
    for (Worker* worker : workers) ranks.emplace_back(*worker, first_rank + ranks.size(), all);
  }

  // In many waits, because each has only so much patience.
  void Exchange(Testbed& bed, std::size_t alive) {
    for (Member& rank : ranks) rank.Begin(alive);
    const Duration deadline = bed.now() + 10min;
    for (bool finished = false; !finished && !testing::Test::HasFailure();) {
      ASSERT_LT(bed.now(), deadline);
      bed.RunUntil([&, end = std::chrono::steady_clock::now() + 1min] {
        finished = true;
        for (Member& rank : ranks) finished &= rank.Advance();
        return finished || std::chrono::steady_clock::now() > end || bed.now() > deadline;
      });
    }
  }

  std::vector<Worker*> workers;
  std::vector<Address> all;
  std::deque<Member> ranks;
};

void ExchangeOnTheModel(std::string_view transport, std::size_t count) {
  AllowManyDescriptors();
  // With a small MTU, buffers take less memory.
  Testbed bed(transport, 0,
              {{.name = "even", .mtu = IBV_MTU_1024},
               {.name = "odd", .mtu = IBV_MTU_1024},
               {.name = "doomed", .mtu = IBV_MTU_1024}});
  Team team;
  for (std::size_t rank = 0; rank < count; ++rank) {
    const std::string& device = bed.rdma_devices()[rank < SurvivorsOf(count) ? rank % 2 : 2];
    team.all.push_back(Must(team.Add(bed, {.devices = device}).Advertise()));
  }
  team.Join(0);
  const std::size_t queue_pairs = count * (bed.Has("mlx5") ? 11 : 26);

  team.Exchange(bed, count);
  for (const Worker* worker : team.workers) EXPECT_EQ(worker->counters().endpoints, count - 1);
  EXPECT_EQ(bed.fabric().tally().queue_pairs, queue_pairs);
  bed.fabric().Unplug("doomed");
  while (team.ranks.size() > SurvivorsOf(count)) team.ranks.pop_back();
  team.Exchange(bed, SurvivorsOf(count));
  EXPECT_EQ(bed.fabric().tally().queue_pairs, queue_pairs);
  EXPECT_EQ(bed.fabric().tally().receiver_not_ready + bed.fabric().tally().lost_receives, 0);
}

using AllToAll = testing::TestWithParam<std::string_view>;
TOWLINE_RUN_ON(Named("dc_model", "dc_mlx5_model"), AllToAll);
TEST_P(AllToAll, Among48Workers) { ExchangeOnTheModel(GetParam(), 48); }

using LargeAllToAll = AllToAll;
TOWLINE_RUN_ON(Named("dc_model", "dc_mlx5_model"), LargeAllToAll);
TEST_P(LargeAllToAll, AmongAThousandWorkers) { ExchangeOnTheModel(GetParam(), 1000); }

using DeviceAllToAll = AllToAll;
TOWLINE_RUN_ON(RdmaDevices().empty() ? Named() : Named("dc"), DeviceAllToAll);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(DeviceAllToAll);

TEST_P(DeviceAllToAll, Among64Workers) {
  constexpr std::size_t kCount = 64;
  AllowManyDescriptors();
  const auto form = [](Testbed& bed, Team& team, const Line& other, bool first) {
    const std::size_t ours = first ? SurvivorsOf(kCount) : kCount - SurvivorsOf(kCount);
    const auto hear = [&] {
      for (std::size_t i = ours; i < kCount; ++i) {
        team.all.push_back(Must(Address::Parse(other.Hear())));
      }
    };
    if (!first) hear();
    while (team.workers.size() < ours) {
      team.all.push_back(Must(team.Add(bed, {.peer_timeout = 60s}).Advertise()));
      other.Say(team.all.back().ToString());
    }
    if (first) hear();
    team.Join(first ? 0 : SurvivorsOf(kCount));
  };
  Child doomed([&form](const Line& test) {
    Testbed bed(GetParam());
    Team team;
    form(bed, team, test, false);
    team.Exchange(bed, kCount);
    test.Say(HasFailure() ? "wrong" : "right");
    bed.RunUntil([] { return false; });
  });
  Testbed bed(GetParam());
  Team team;
  form(bed, team, doomed, true);
  // On soft-RoCE each of the eight initiators may have a spare, and for a moment one target.
  const auto queue_pairs = model::RealQueuePairs() + (9 * std::ssize(team.workers));

  team.Exchange(bed, kCount);
  bed.RunUntil([&doomed] { return doomed.has_news(); });
  EXPECT_EQ(doomed.Hear(), "right");
  EXPECT_LE(model::RealQueuePairs(), queue_pairs);
  doomed.Kill();
  team.Exchange(bed, SurvivorsOf(kCount));
  EXPECT_LE(model::RealQueuePairs(), queue_pairs);
}

}  // namespace
}  // namespace towline::test
