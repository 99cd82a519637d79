#include "support/testbed.h"

namespace towline::test {
namespace {

// Both sides dial, each over several routes, and give up the dials that are no longer needed.
TEST(LanesPerLink, DialsThatCrossAreNoFailover) {
  for (int round = 0; round < 5; ++round) {
    Testbed bed("tcp");
    Worker& alice = bed.AddWorker({.lanes_per_link = 4});
    Worker& bob = bed.AddWorker({.lanes_per_link = 4});
    Endpoint server;
    const Listener listener = Must(bob.Listen(
        bed.any_port(), [&server](ConnectionRequest request) { server = request.Accept(); }));
    Endpoint client = Must(alice.Connect(listener.host_port()));
    ASSERT_OK(bed.Await(client.Flush()));
    for (int turn = 0; turn < 4; ++turn) {
      bed.ExpectTraffic(client, server, 4 * kMiB);
      bed.ExpectTraffic(server, client, 4 * kMiB);
    }
    EXPECT_GT(client.lanes().size(), 1);
    EXPECT_EQ(client.counters().failovers + server.counters().failovers, 0);
    EXPECT_EQ(bed.log(), "");
  }
}

}  // namespace
}  // namespace towline::test
