// What a worker owes its peer has left by the time that its application runs again.
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

class OwedAnswers : public PairTest {
 protected:
  void SetUp() override {
    if (Has("rough")) GTEST_SKIP() << "only Progress sends a lost packet again";
    if (Has("memory")) GTEST_SKIP() << "its pipes act as if full at random";
    if (!rdma_devices().empty() && !Has("model")) {
      GTEST_SKIP() << "on real devices, the credit that a lane holds depends on timing";
    }
    // Over RDMA a lane starts with credit for only a few packets, and only Progress learns of more.
    for (int i = 0; i < 8; ++i) ExpectTraffic(to_alice, to_bob, 48 * kKiB);
  }

  void SendSynchronously(std::size_t count) {
    while (sends.size() < count) {
      sends.push_back(to_bob.Send(1, Bytes(), {.mode = SendMode::kSynchronous}));
    }
  }
  void ExpectSendsToCompleteWithoutBob() {
    Pause(bob);
    for (Request& send : sends) EXPECT_OK(Await(std::move(send).WithTimeout(2min)));
  }

  std::vector<Request> sends;
};
TOWLINE_RUN_ON(Transports(), OwedAnswers);

TEST_P(OwedAnswers, LeaveWithAReceiveThatCompletesAtOnce) {
  // Each answer takes a packet, and the smallest receive queue gives credit for only five.
  SendSynchronously(Has("tight_irdma") ? 4 : 8);
  ASSERT_OK(Await(to_bob.Send(2)));
  ASSERT_OK(Await(to_alice.Receive(2)));
  RunUntilQuiet();
  for (std::size_t i = 0; i < sends.size(); ++i) ASSERT_TRUE(to_alice.Receive(1).done());
  ExpectSendsToCompleteWithoutBob();
}

TEST_P(OwedAnswers, LeaveBeforeACallbackRuns) {
  SendSynchronously(1);
  bool called = false;
  to_alice.Receive(1).OnComplete([&](const Completion&) {
    ExpectSendsToCompleteWithoutBob();
    called = true;
  });
  RunUntil([&called] { return called; });
}

}  // namespace
}  // namespace towline::test::placed
