// How RC uses the device.
#include "rc/model_test.h"

namespace towline::test {
namespace {

class DataPath : public ModelTest {
 protected:
  std::vector<Testbed::Link> ConnectMany(Worker& client, std::size_t count) {
    std::vector<Testbed::Link> links(count);
    for (Testbed::Link& link : links) link = bed.Connect(client, bob);
    return links;
  }

  Testbed bed = Bed({{"model0"}, {"model1"}, {"model2"}});
  Worker& alice = bed.AddWorker();
  Worker& bob = bed.AddWorker();
  const model::Tally& tally = bed.fabric().tally();
};
TOWLINE_RUN_ON_MODEL(DataPath);

TEST_P(DataPath, SmallSendsAreSignalledRarelyAndABurstSharesPackets) {
  Testbed::Link link = bed.Connect(alice, bob);
  const model::Tally start = tally;
  for (int i = 0; i < 160; ++i) bed.ExpectTraffic(link.client, link.server, 8);
  EXPECT_LE(8 * (tally.signalled_sends - start.signalled_sends), tally.sends - start.sends);

  const model::Tally before_burst = tally;
  std::vector<Request> sends(1000);
  for (Request& send : sends) send = link.client.Send(1, BytesOf("8 bytes."));
  for (Request& send : sends) ASSERT_OK(bed.Await(send));
  EXPECT_LT(tally.sends - before_burst.sends, 50);
  EXPECT_LT(tally.doorbells - before_burst.doorbells, tally.sends - before_burst.sends);
}

TEST_P(DataPath, ALargeMessageIsReadInPlaceAndLeavesNothingRegistered) {
  Testbed::Link link = bed.Connect(alice, bob);
  const model::Tally start = tally;
  bed.ExpectTraffic(link.client, link.server, 20 * kMiB);
  EXPECT_EQ(tally.rdma_bytes - start.rdma_bytes, 20 * kMiB);
  EXPECT_LT(tally.sends - start.sends, 100);
  EXPECT_EQ(tally.pinned_bytes, start.pinned_bytes);
}

TEST_P(DataPath, WorkWithinRegionsRegistersNothing) {
  Testbed::Link link = bed.Connect(alice, bob);
  const Region here = Must(alice.Allocate(4 * kMiB));
  const Region there = Must(bob.Allocate(4 * kMiB));
  const std::size_t before = tally.registrations;
  EXPECT_OK(bed.Await(link.client.Put(there.key(), 0, here.bytes())));
  EXPECT_OK(bed.Await(link.client.Get(there.key(), 5, here.bytes().subspan(9))));
  EXPECT_EQ(tally.registrations, before);
}

TEST_P(DataPath, PeersTakeNoMoreReceiveMemoryAndCreditsKeepTheReceiverReady) {
  const std::size_t pinned = tally.pinned_bytes;
  std::vector<Testbed::Link> links = ConnectMany(alice, 90);
  EXPECT_EQ(tally.pinned_bytes, pinned);

  const Buffer data = Pattern(100 * kKiB);
  Buffer buffer(data.size());
  for (int round = 0; round < 3; ++round) {
    bed.Pause(bob);
    std::deque<Request> sends;
    for (Testbed::Link& link : links) sends.push_back(link.client.Send(1, data));
    bed.RunUntilQuiet();
    bed.Resume(bob);
    for (Testbed::Link& link : links) ASSERT_OK(bed.Await(link.server.Receive(1, buffer)));
  }
  EXPECT_EQ(tally.receiver_not_ready, 0);
}

TEST_P(DataPath, BeyondThatTheDeviceWaitsForAReceiverThatComputes) {
  std::vector<Testbed::Link> links = ConnectMany(alice, 300);
  bed.Pause(bob);
  std::deque<Request> sends;
  for (int round = 0; round < 3; ++round) {
    for (Testbed::Link& link : links) sends.push_back(link.client.Send(1));
  }
  bed.RunFor(1min);
  EXPECT_GT(tally.receiver_not_ready, 0);
  bed.Resume(bob);
  for (Request& send : sends) {
    ASSERT_OK(bed.Await(send));
    ASSERT_OK(bed.Await(bob.Receive(1)));
  }
}

TEST_P(DataPath, PeersThatAreCutOffNeitherHoldUpOthersNorOverrunTheCompletionQueue) {
  Worker& carol = bed.AddWorker();
  std::vector<Testbed::Link> doomed = ConnectMany(carol, 200);
  Testbed::Link healthy = bed.Connect(alice, bob);
  const Region region = Must(carol.Allocate(kMiB));
  const std::vector<PutPiece> pieces(100, {0, region.bytes().first(1000)});
  bed.fabric().SetPort("model2", false);
  std::deque<Request> stuck;
  for (Testbed::Link& link : doomed) stuck.push_back(link.server.Put(region.key(), pieces));

  const Duration start = bed.now();
  bed.ExpectTraffic(healthy.server, healthy.client, 20 * kKiB);
  EXPECT_LT(bed.now() - start, 1s);
  for (Request& put : stuck) EXPECT_FAILS(bed.Await(put), Code::kPeerLost);
  bed.ExpectTraffic(healthy.client, healthy.server, kRendezvousSize);
}

TEST_P(DataPath, EndpointsThatEndInMidTrafficAreDrainedSoNoSharedReceiveIsLost) {
  const Buffer data(60 * kKiB);
  for (int steps = 0; steps < 100; ++steps) {
    Testbed::Link link = bed.Connect(alice, bob);
    const Request there = link.client.Send(1, data);
    const Request back = link.server.Send(1, data);
    bed.RunUntil([left = steps % 10]() mutable { return left-- == 0; });
  }
  bed.RunFor(5s);
  EXPECT_EQ(tally.lost_receives, 0);
  EXPECT_EQ(tally.queue_pairs, 2);
}

TEST_P(DataPath, APutThatIsNotAcknowledgedIsPostedAgain) {
  Testbed::Link link = bed.Connect(alice, bob);
  const Region region = Must(bob.Allocate(8));
  bed.fabric().faults().work = [first = true](ibv_wr_opcode opcode) mutable {
    return opcode == IBV_WR_RDMA_WRITE && std::exchange(first, false) ? IBV_WC_RETRY_EXC_ERR
                                                                      : IBV_WC_SUCCESS;
  };
  EXPECT_OK(bed.Await(link.client.Put(region.key(), 0, BytesOf("x"))));
  EXPECT_EQ(TextOf(region.bytes().first(1)), "x");
}

}  // namespace
}  // namespace towline::test
