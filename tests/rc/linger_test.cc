// A closed lane's last frames wait for a peer that computes, but not for one that is gone.
#include "rc/model_test.h"

namespace towline::test {
namespace {

class Lingering : public ModelTest {
 protected:
  // Behind more data than its credit lets leave.
  void AbortBehindBacklog(Endpoint& endpoint) {
    std::vector<Request> sends(20);
    for (Request& send : sends) send = endpoint.Send(1, data);
    endpoint.Abort();
  }

  void ExpectNoLanes() {
    bed.RunFor(30s);
    EXPECT_EQ(bed.fabric().tally().queue_pairs, 2);
  }

  const Buffer data = Pattern(30 * kKiB);
  Testbed bed = Bed();
  Worker& alice = bed.AddWorker();
  Worker& bob = bed.AddWorker();
  Testbed::Link link = bed.Connect(alice, bob);
};
TOWLINE_RUN_ON_MODEL(Lingering);

TEST_P(Lingering, AnAbortReachesAPeerThatComputesForAMinuteAsAnAbort) {
  bed.Pause(bob);
  AbortBehindBacklog(link.client);
  bed.RunFor(1min);
  bed.Resume(bob);
  bed.RunUntil([this] { return !link.server.status().ok(); });
  EXPECT_FAILS(link.server.status(), Code::kPeerAborted);
  ExpectNoLanes();
}

TEST_P(Lingering, AWorkerThatCannotWaitTellsThePeerThatItHasGone) {
  bed.Pause(bob);
  AbortBehindBacklog(link.client);
  const Duration start = bed.now();
  alice = {};
  bed.Resume(bob);
  bed.RunUntil([this] { return !link.server.status().ok(); });
  EXPECT_FAILS(link.server.status(), Code::kPeerLost);
  EXPECT_LT(bed.now() - start, 1s);
}

TEST_P(Lingering, BothSidesAtOnceDoNotWaitForEachOther) {
  AbortBehindBacklog(link.client);
  AbortBehindBacklog(link.server);
  ExpectNoLanes();
}

TEST_P(Lingering, EndsWhenThePeerDoes) {
  bed.Pause(bob);
  AbortBehindBacklog(link.client);
  bed.RunFor(1min);
  bed.fabric().faults().partitioned = true;
  bed.Resume(bob);
  ExpectNoLanes();
}

}  // namespace
}  // namespace towline::test
