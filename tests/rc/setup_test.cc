// The set-up channel under loss and repetition, and links and devices that fail (G5, G6).
#include "rc/model_test.h"

namespace towline::test {
namespace {

class SettingUp : public ModelTest {
 protected:
  Testbed bed = Bed();
  Worker& alice = bed.AddWorker();
  Worker& bob = bed.AddWorker();
  model::Fabric& fabric = bed.fabric();
};
TOWLINE_RUN_ON_MODEL(SettingUp);

TEST_P(SettingUp, EveryWayOfDroppingAndDoublingTheFirstSixPacketsMakesOnePair) {
  for (int pattern = 0; pattern < 729; ++pattern) {
    SCOPED_TRACE(pattern);
    fabric.faults().datagram = [rest = pattern + 729](Bytes) mutable {
      return model::Fate{.copies = rest == 1 ? 1 : std::exchange(rest, rest / 3) % 3};
    };
    Endpoint there = Must(alice.Connect(Must(bob.Advertise())));
    Endpoint back = Must(bob.Connect(Must(alice.Advertise())));
    bed.ExpectTraffic(there, back);
    bed.ExpectTraffic(back, there);
    ASSERT_EQ(alice.counters().endpoints + bob.counters().endpoints, 2);
    ASSERT_OK(bed.Await(there.Close()));
    ASSERT_OK(bed.Await(back.Close()));
  }
  bed.RunFor(1min);
  EXPECT_EQ(fabric.tally().queue_pairs, 2);
  EXPECT_EQ(fabric.tally().lost_receives, 0);
}

TEST_P(SettingUp, OldPacketsHarmNeitherTheConnectionThatTheyMadeNorALaterOne) {
  const Region region = Must(bob.Allocate(8));
  const RemoteKey revoked = Must(bob.Allocate(8)).key();
  for (int round = 0; round < 3; ++round) {
    Endpoint there = Must(alice.Connect(Must(bob.Advertise())));
    for (int renewal = 0; renewal < 3; ++renewal) {
      EXPECT_FAILS(bed.Await(there.Put(revoked, 0, BytesOf("x"))), Code::kRemoteAccess);
      EXPECT_OK(bed.Await(there.Put(region.key(), 0, BytesOf("before"))));
      fabric.ReplayDatagrams();
      bed.RunUntilQuiet();
      EXPECT_OK(bed.Await(there.Put(region.key(), 0, BytesOf("after"))));
    }
    EXPECT_OK(bed.Await(there.Close()));
  }
  bed.RunFor(1min);
  EXPECT_EQ(bob.counters().endpoints, 0);
  EXPECT_EQ(fabric.tally().queue_pairs, 3);  // The third binds windows on the region.
}

TEST_P(SettingUp, AWorkerThatComputesIsNeitherLostNorNeededForItsRegions) {
  const Address address = Must(bob.Advertise());
  const Region region = Must(bob.Allocate(8, {.atomics_by = AtomicsBy::kNic}));
  const RemoteKey revoked = Must(bob.Allocate(8)).key();
  bed.Pause(bob);
  Endpoint there = Must(alice.Connect(address, {.timeout = kForever}));
  bed.RunFor(10min);
  bed.Resume(bob);
  ASSERT_OK(bed.Await(there.Flush()));

  bed.Pause(bob);
  bed.RunFor(10min);
  EXPECT_FAILS(bed.Await(there.Put(revoked, 0, BytesOf("x"))), Code::kRemoteAccess);
  EXPECT_OK(bed.Await(there.Atomic32(region.key(), 4, AtomicOp::kXor, 1)));
}

TEST_P(SettingUp, ACallerThatIsSlowToWireItsEndIsNotTakenForDead) {
  fabric.faults().datagram = [first = true](Bytes) mutable {
    return model::Fate{.copies = std::exchange(first, false) ? 1 : 0};
  };
  Endpoint there = Must(alice.Connect(Must(bob.Advertise())));
  bed.RunFor(15s);
  fabric.faults().datagram = nullptr;
  EXPECT_OK(bed.Await(there.Flush()));
  EXPECT_EQ(bob.counters().strangers_dropped, 0);
}

TEST_P(SettingUp, MoreCallersThanTheBacklogWaitTheirTurn) {
  std::vector<Endpoint> accepted;
  const Listener listener = Must(bob.Listen(bed.any_port(), [&accepted](ConnectionRequest request) {
    accepted.push_back(request.Accept());
  }));
  std::vector<Endpoint> callers(400);
  for (Endpoint& caller : callers) caller = Must(alice.Connect(listener.host_port()));
  for (Endpoint& caller : callers) EXPECT_OK(bed.Await(caller.Flush()));
  EXPECT_EQ(accepted.size(), callers.size());
}

TEST_P(SettingUp, IfEveryQueuePairFailsItsFirstSendAttemptsAreBoundedAndTheCauseIsTold) {
  fabric.faults().work = [](ibv_wr_opcode) { return IBV_WC_RETRY_EXC_ERR; };
  const std::size_t before = fabric.tally().allocations;
  Endpoint there = Must(alice.Connect(Must(bob.Advertise())));
  EXPECT_FAILS(bed.Await(there.Flush()), Code::kRefused, Delivery::kNotDelivered);
  EXPECT_CONTAINS(there.status().message(), "transport retry counter exceeded");
  EXPECT_LT(fabric.tally().allocations - before, 100);
}

TEST_P(SettingUp, ASilentLinkFailsAnIdleEndpointInTimeButAShortOutageDoesNot) {
  Testbed::Link link = bed.Connect(alice, bob);
  fabric.faults().partitioned = true;
  Request send = link.client.Send(1, Bytes(), {.mode = SendMode::kSynchronous});
  bed.RunFor(1500ms);
  fabric.faults().partitioned = false;
  EXPECT_OK(bed.Await(link.server.Receive(1)));
  EXPECT_OK(bed.Await(send));

  fabric.SetPort("model0", false);
  const Duration start = bed.now();
  bed.RunUntil([&link] { return !link.client.status().ok() && !link.server.status().ok(); });
  EXPECT_GT(bed.now() - start, 20s);
  EXPECT_LT(bed.now() - start, 30s);
  EXPECT_FAILS(link.server.status(), Code::kPeerLost);
  EXPECT_CONTAINS(link.client.status().message(), "our port model0:1 is down");

  fabric.SetPort("model0", true);
  link = bed.Connect(alice, bob);
  bed.ExpectTraffic(link.client, link.server);
}

TEST_P(SettingUp, APutToAPeerThatIsCutOffFailsWithThatCause) {
  Testbed::Link link = bed.Connect(alice, bob);
  const Region region = Must(bob.Allocate(8));
  ASSERT_OK(bed.Await(link.client.Put(region.key(), 0, BytesOf("x"))));
  fabric.faults().partitioned = true;
  EXPECT_FAILS(bed.Await(link.client.Put(region.key(), 0, BytesOf("x"))), Code::kPeerLost,
               Delivery::kUnknown);
}

TEST_P(SettingUp, ARefusedRenewalDoesNotHideWhyThePeerHasLeft) {
  const Region there = Must(bob.Allocate(8 * kMiB));
  const Region here = Must(alice.Allocate(8 * kMiB));
  const Buffer backlog(150 * kKiB);
  for (int round = 0; round < 20; ++round) {
    Testbed::Link link = bed.Connect(alice, bob);
    fabric.faults().partitioned = true;
    link.client.Get(there.key(), 0, here.bytes()).Cancel();
    const Request ahead_of_the_abort = link.server.Send(1, backlog);
    link.server.Abort();
    fabric.faults().partitioned = false;
    bed.RunUntil([&link] { return !link.client.status().ok(); });
    EXPECT_FAILS(link.client.status(), Code::kPeerAborted);
  }
}

TEST_P(SettingUp, ADeviceThatIsGoneFailsItsEndpointsAndLaterConnects) {
  Testbed::Link link = bed.Connect(alice, bob);
  const Buffer data = Pattern(kHugeSize);
  Buffer buffer(kHugeSize);
  Request send = link.server.Send(1, data);
  Request receive = link.client.Receive(1, buffer);
  bed.RunUntil([&buffer] { return buffer.front() != std::byte{0}; });
  fabric.Unplug("model0");

  EXPECT_FAILS(bed.Await(receive), Code::kDevice);
  EXPECT_FAILS(bed.Await(send), Code::kPeerLost);
  EXPECT_FAILS(bed.Await(Must(alice.Connect(Must(bob.Advertise()))).Flush()), Code::kDevice);
  EXPECT_FAILS(alice.Advertise(), Code::kDevice);
  bed.RunFor(1min);
  EXPECT_EQ(fabric.tally().queue_pairs, 2);
}

}  // namespace
}  // namespace towline::test
