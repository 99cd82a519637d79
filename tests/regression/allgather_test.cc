// Every rank connects to every other at the same moment, and sends it one block. Races in a
// handshake that four ranks never meet are certain here (G3, G5).
#include <algorithm>
#include <memory>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

constexpr std::size_t kBlockSize = 200;

// One rank's part. A block travels under its sender's rank.
class Gathering {
 public:
  Gathering(Worker& worker, std::size_t rank, const std::vector<Address>& all)
      : own_(Pattern(kBlockSize, rank)) {
    for (std::size_t other = 0; other < all.size(); ++other) {
      if (other == rank) continue;
      Peer& peer = peers_.emplace_back(Peer{other, Must(worker.Connect(all[other]))});
      requests_.push_back(peer.endpoint.Receive(other, peer.block));
      requests_.push_back(peer.endpoint.Send(rank, own_));
    }
  }

  bool done() {
    for (; !requests_.empty() && requests_.back().done(); requests_.pop_back()) {
      EXPECT_OK(requests_.back().Wait());
    }
    return requests_.empty();
  }

  void CheckAndClose() {
    for (Peer& peer : peers_) {
      EXPECT_TRUE(SameBytes(peer.block, Pattern(kBlockSize, peer.rank)));
      requests_.push_back(peer.endpoint.Close());
    }
  }

 private:
  struct Peer {
    std::size_t rank;
    Endpoint endpoint;
    Buffer block = Buffer(kBlockSize);
  };

  const Buffer own_;
  std::deque<Peer> peers_;
  std::vector<Request> requests_;
};

void GatherAmongWorkers(Testbed& bed, std::size_t count) {
  AllowManyDescriptors();
  std::vector<Worker*> workers;
  std::vector<Address> addresses;
  addresses.reserve(count);
  for (std::size_t rank = 0; rank < count; ++rank) {
    addresses.push_back(Must(workers.emplace_back(&bed.AddWorker())->Advertise()));
  }
  std::deque<Gathering> ranks;
  for (std::size_t rank = 0; rank < count; ++rank) {
    ranks.emplace_back(*workers[rank], rank, addresses);
  }

  const auto all_done = [&ranks] { return std::ranges::all_of(ranks, &Gathering::done); };
  bed.RunUntil(all_done);
  for (const Worker* worker : workers) EXPECT_EQ(worker->counters().endpoints, count - 1);
  for (Gathering& rank : ranks) rank.CheckAndClose();
  bed.RunUntil(all_done);
  for (const Worker* worker : workers) EXPECT_EQ(worker->counters().endpoints, 0);
  EXPECT_EQ(bed.log(), "");
}

using Allgather = TransportTest;
TOWLINE_RUN_ON(Transports(), Allgather);
TEST_P(Allgather, AmongEightWorkers) { GatherAmongWorkers(*this, 8); }

using LargeAllgather = TransportTest;
TOWLINE_RUN_ON(Named("ud_rough_model"), LargeAllgather);
TEST_P(LargeAllgather, Among256Workers) { GatherAmongWorkers(*this, 256); }

using ProcessAllgather = testing::TestWithParam<std::string_view>;
TOWLINE_RUN_ON(ProcessTransports(), ProcessAllgather);

TEST_P(ProcessAllgather, AmongSixteenProcesses) {
  constexpr std::size_t kRanks = 16;
  const auto play = [](std::size_t rank, const Line& test) {
    Testbed bed(GetParam());
    const std::vector<std::string>& devices = bed.rdma_devices();
    Worker& worker =
        bed.AddWorker({.devices = devices.empty() ? "lo" : devices[rank % devices.size()],
                       .connect_timeout = 120s});
    test.Say(Must(worker.Advertise()).ToString());
    std::vector<Address> addresses;
    while (addresses.size() < kRanks) addresses.push_back(Must(Address::Parse(test.Hear())));

    Gathering gathering(worker, rank, addresses);
    while (!gathering.done()) worker.Wait(10ms);
    EXPECT_EQ(worker.counters().endpoints, kRanks - 1);
    test.Say("gathered");
    while (!test.has_news()) worker.Wait(10ms);
    gathering.CheckAndClose();
    while (!gathering.done()) worker.Wait(10ms);
  };

  std::deque<Child> ranks;
  std::deque<std::string> addresses;
  for (std::size_t rank = 0; rank < kRanks; ++rank) ranks.emplace_back(std::bind_front(play, rank));
  for (const Child& rank : ranks) addresses.push_back(rank.Hear());
  for (const std::string& address : addresses) {
    for (const Child& rank : ranks) rank.Say(address);
  }
  for (const Child& rank : ranks) EXPECT_EQ(rank.Hear(), "gathered");
  for (const Child& rank : ranks) rank.Say("close");
  for (Child& rank : ranks) EXPECT_EQ(rank.Join(), "exit 0");
}

}  // namespace
}  // namespace towline::test
