// The end of a failed endpoint (G5).
#include <algorithm>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

using Failing = PairTest;
TOWLINE_RUN_ON(Transports(), Failing);

TEST_P(Failing, OperationsCompleteThenTheHandlerRunsOnceThenNothing) {
  const Buffer large(kRendezvousSize);
  std::vector<std::string> events;
  const auto record = [&events](Request request, const char* name) {
    request.OnComplete([&events, name](const Completion& done) {
      EXPECT_FAILS(done, Code::kPeerAborted);
      events.emplace_back(name);
    });
  };
  to_bob.OnEnd([&events](const Status& status) {
    EXPECT_FAILS(status, Code::kPeerAborted);
    events.emplace_back("handler");
  });
  record(to_bob.Receive(1), "receive");
  record(to_bob.Send(1, large), "send");
  record(to_bob.Send(2, Bytes(), {.mode = SendMode::kSynchronous}), "synchronous");
  record(to_bob.Flush(), "flush");
  RunUntil([this] { return bob.Probe(2).ok(); });
  to_alice.Abort();

  RunUntil([&events] { return events.size() == 5; });
  RunUntilQuiet();
  std::sort(events.begin(), events.end() - 1);
  EXPECT_EQ(events,
            (std::vector<std::string>{"flush", "receive", "send", "synchronous", "handler"}));
}

TEST_P(Failing, WithNoHandlerTheStatusStaysReadableAndNamesPeerAndTransport) {
  to_alice = {};
  const Status cause = Await(to_bob.Receive(1)).status;
  EXPECT_FAILS(cause, Code::kPeerAborted);
  EXPECT_EQ(cause.peer_name(), to_bob.peer_name());
  EXPECT_EQ(cause.transport(), transport());
  EXPECT_EQ(to_bob.status().ToString(), cause.ToString());
  EXPECT_FAILS(Await(to_bob.Send(1)), Code::kPeerAborted, Delivery::kNotDelivered);

  Status told;
  to_bob.OnEnd([&told](const Status& status) { told = status; });
  RunUntil([&told] { return !told.ok(); });
  EXPECT_FAILS(told, Code::kPeerAborted);
}

TEST_P(Failing, OtherEndpointsAndWildcardReceivesCarryOn) {
  Link carols = Connect(AddWorker(), bob);
  Request wildcard = bob.Receive(kAnyTag);
  alice = {};
  RunUntil([this] { return !to_alice.status().ok(); });
  EXPECT_FALSE(wildcard.done());
  Request send = carols.client.Send(1);
  EXPECT_EQ(Await(wildcard).envelope.source, carols.server.id());
}

TEST_P(Failing, AbortIsImmediate) {
  const Buffer large(kRendezvousSize);
  Request unreceived = to_alice.Send(1);
  RunUntil([this] { return alice.Probe(1).ok(); });
  Request send = to_bob.Send(1, large);
  Request receive = to_bob.Receive(2);
  to_bob.Abort();

  EXPECT_TRUE(send.done() && receive.done());
  EXPECT_FAILS(send.Wait(), Code::kAborted, Delivery::kNotDelivered);
  EXPECT_FAILS(receive.Wait(), Code::kAborted);
  EXPECT_FAILS(alice.Probe(1), Code::kNoMessage);
  EXPECT_EQ(alice.counters().held_bytes, 0);
}

TEST_P(Failing, HalfAMessageIsNeverASuccess) {
  TOWLINE_NEEDS_MID_FLIGHT();
  const Buffer data = Pattern(kHugeSize);
  Buffer buffer(kHugeSize);
  Request wildcard = bob.Receive(1, buffer);
  Request send = to_bob.Send(1, data);
  RunUntil([&buffer] { return FirstOf(buffer) != std::byte{0}; });
  to_bob.Abort();

  const Completion received = Await(wildcard);
  EXPECT_FALSE(received.ok());
  EXPECT_EQ(received.envelope.source, to_alice.id());
  EXPECT_FAILS(send.Wait(), Code::kAborted, delivery_in_mid_flight());
}

TEST_P(Failing, WholeMessagesStayReceivableUpToTheFirstGap) {
  const Buffer large(kRendezvousSize);
  Request before = to_bob.Send(1, BytesOf("whole"));
  Request gap = to_bob.Send(1, large);
  Request after = to_bob.Send(2, BytesOf("later"));
  RunUntil([this] { return bob.Probe(2).ok(); });
  to_bob.Abort();
  RunUntil([this] { return !to_alice.status().ok(); });

  Buffer buffer(kRendezvousSize);
  EXPECT_EQ(Await(to_alice.Receive(kAnyTag, buffer)).envelope.length, 5);
  EXPECT_FAILS(Await(to_alice.Receive(kAnyTag, buffer)), Code::kPeerAborted);
}

TEST_P(Failing, TheHandlerMaySendCloseAndDropItsEndpoint) {
  int completions = 0;
  const auto count = [&completions](const Completion& done) { completions += done.ok() ? 100 : 1; };
  to_bob.OnEnd([&](const Status&) {
    to_bob.Send(1).OnComplete(count);
    to_bob.Close().OnComplete(count);
    to_bob = {};
  });
  to_alice.Abort();
  RunUntil([&completions] { return completions >= 2; });
  EXPECT_EQ(completions, 2);
}

TEST_P(Failing, ShutdownFailsEverythingAndThenRunsTheCallbacks) {
  std::vector<Code> codes;
  const auto record = [&codes](const Completion& done) { codes.push_back(done.status.code()); };
  alice.Receive(1).OnComplete(record);
  to_bob.Send(1, Bytes(), {.mode = SendMode::kSynchronous}).OnComplete(record);
  alice.Shutdown();
  alice.Receive(1).OnComplete(record);
  EXPECT_TRUE(codes.empty());

  EXPECT_TRUE(alice.Wait());
  EXPECT_EQ(codes, std::vector(3, Code::kAborted));
  while (alice.Wait()) {
  }
  EXPECT_FAILS(alice.Connect(any_port()), Code::kAborted);
  RunUntil([this] { return !to_alice.status().ok(); });
  EXPECT_FAILS(to_alice.status(), Code::kPeerAborted);
}

TEST_P(Failing, AMessageStillQueuedAtShutdownIsFreedWithTheWorker) {
  Endpoint self = Must(alice.Connect(Must(alice.Advertise())));
  alice.Post([&] {
    Request send = self.SendActiveMessage(9, {});
    EXPECT_OK(self.Close().Wait());
    alice.Shutdown();
  });
  RunUntil([&self] { return !self.status().ok(); });
  RunUntilQuiet();
  alice = {};  // LeakSanitizer does the checking.
}

TEST_P(Failing, TheLogNamesWorkerEndpointAndOperation) {
  Link carols = Connect(AddWorker({.name = "carol", .log = LogLevel::kDebug}), bob);
  Request send = carols.client.Send(0x2a, BytesOf("abc"), {.mode = SendMode::kSynchronous});
  carols.server.Abort();
  EXPECT_FALSE(Await(send).ok());
  EXPECT_CONTAINS(log(), "debug worker=carol endpoint=1 op=send tag=0x2a length=3 failed: peer ");
}

}  // namespace
}  // namespace towline::test::placed
