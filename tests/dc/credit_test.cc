// More peers than receive buffers.
#include "dc/dc_test.h"

namespace towline::test {
namespace {

class DcCredit : public DcTest {
 protected:
  // More than can have a window or a lease at once. They share a worker, to keep it quick.
  static constexpr std::size_t kCrowd = 500;

  DcCredit() {
    while (links.size() < kCrowd) links.push_back(Connect(crowd, bob));
    RunUntilQuiet();
  }

  void SendFromAll() {
    for (Link& link : links) sends.push_back(link.client.Send(2, data));
  }
  void ReceiveFromAll() {
    Buffer buffer(data.size());
    for (Link& link : links) {
      ASSERT_OK(Await(link.server.Receive(2, buffer)));
      ASSERT_TRUE(SameBytes(buffer, data));
    }
  }

  const Buffer data = Pattern(30 * kKiB);
  Worker& crowd = Add("model0", 8);
  std::deque<Link> links;
  std::vector<Request> sends;
};
TOWLINE_RUN_ON(Named("dc_model", "dc_mlx5_model"), DcCredit);

TEST_P(DcCredit, NoPacketIsSentWithoutABufferEvenToAWorkerThatComputesAndOverALossyNetwork) {
  fabric().faults().datagram = RoughNetwork();
  for (const Duration computing : {1ms, 900ms, 5000ms}) {
    SendFromAll();
    RunUntil([steps = 20]() mutable { return steps-- == 0; });
    Pause(bob);
    RunFor(computing);
    Resume(bob);
    ReceiveFromAll();
  }
  EXPECT_EQ(fabric().tally().receiver_not_ready, 0);
}

TEST_P(DcCredit, LeasesOfSendersThatComputeLapseAndAreNotUsedAfterwards) {
  Link late = Connect(alice, bob);
  Pause(bob);
  SendFromAll();
  RunFor(10ms);
  Pause(crowd);
  Resume(bob);
  RunFor(10ms);
  EXPECT_LT(TimeOf([&] { ExpectTraffic(late.client, late.server); }), 5s);

  RunFor(10s);
  Pause(bob);
  Resume(crowd);
  RunFor(10s);
  Resume(bob);
  ReceiveFromAll();
  EXPECT_EQ(fabric().tally().receiver_not_ready, 0);
}

TEST_P(DcCredit, IdleWindowsPassToABusyPeerWhoseSendsThenNeedNoReceiver) {
  Link busy = Connect(alice, bob);
  for (int second = 0; second < 6; ++second) {
    ExpectTraffic(busy.client, busy.server);
    RunFor(1s);
  }
  Pause(bob);
  EXPECT_OK(Await(busy.client.Send(1, BytesOf("x")).WithTimeout(1s)));
}

TEST_P(DcCredit, WorkersThatPollSeldomStillGetThrough) {
  Link late = Connect(alice, bob);
  Pause(crowd);  // So it keeps its windows.
  for (Worker* slow : {&alice, &bob}) {
    Buffer buffer(1);
    const Request send = late.client.Send(1, BytesOf("x"));
    Request receive = late.server.Receive(1, buffer);
    Pause(*slow);
    for (int poll = 0; poll < 40 && !receive.done(); ++poll) {
      slow->Progress();
      RunFor(1500ms);
    }
    EXPECT_TRUE(receive.done());
    Resume(*slow);
  }
}

TEST_P(DcCredit, LastWordsNeedNoCredit) {
  Pause(bob);
  links.back().client.Abort();
  crowd = {};
  Resume(bob);
  EXPECT_FAILS(Await(links.back().server.Receive(1)), Code::kPeerAborted);
}

}  // namespace
}  // namespace towline::test
