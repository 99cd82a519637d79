#include <chrono>

#include "support/testbed.h"

namespace towline::test {
namespace {

// Far more passes than a credit window or an acknowledgement covers.
TEST(Piggyback, InAConversationNothingIsWrittenAheadOfAnAnswer) {
  Testbed bed("tcp");
  Worker& alice = bed.AddWorker();
  Worker& bob = bed.AddWorker();
  Endpoint server;
  const Listener listener = Must(bob.Listen(
      bed.any_port(), [&server](ConnectionRequest request) { server = request.Accept(); }));
  Endpoint client = Must(alice.Connect(listener.host_port()));
  const auto start = std::chrono::steady_clock::now();
  ASSERT_OK(bed.Await(client.Flush()));

  const Buffer message = Pattern(16 * kKiB);
  int own_writes = 0;
  for (int turn = 0; turn < 1000; ++turn) {
    Endpoint& from = turn % 2 == 0 ? client : server;
    Endpoint& to = turn % 2 == 0 ? server : client;
    const std::uint64_t written = to.lanes().at(0).bytes_sent;
    Buffer received(message.size());
    Request receive = to.Receive(1, received);
    ASSERT_OK(bed.Await(from.Send(1, message)));
    ASSERT_OK(bed.Await(receive));
    ASSERT_TRUE(SameBytes(received, message));
    own_writes += to.lanes().at(0).bytes_sent != written ? 1 : 0;
  }
  // Each side may also acknowledge by its timer.
  const auto timer_periods =
      (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(100);
  EXPECT_LE(own_writes, 2 * timer_periods);
}

}  // namespace
}  // namespace towline::test
