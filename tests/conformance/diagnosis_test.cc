// What a stuck program is told.

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

using Diagnosis = PairTest;
TOWLINE_RUN_ON(Transports(), Diagnosis);

TEST_P(Diagnosis, AReceiveThatTimesOutNamesItsTagItsPeerAndWhatWaitsInstead) {
  Worker& carol = AddWorker({.name = "carol", .log = LogLevel::kDebug});
  Link bobs = Connect(bob, carol);
  ASSERT_OK(Await(bobs.client.Send(0x2b, BytesOf("abc"), {.mode = SendMode::kConfirmed})));
  const Status status = Await(bobs.server.Receive(0x2a).WithTimeout(1ms)).status;
  EXPECT_FAILS(status, Code::kDeadline);
  EXPECT_EQ(status.peer_name(), bobs.server.peer_name());
  EXPECT_CONTAINS(status.message(), "op=receive tag=0x2a was waiting for a message");
  EXPECT_CONTAINS(status.message(), "instead: tag=0x2b length=3 from " + bobs.server.peer_name());
  EXPECT_CONTAINS(log(), "debug worker=carol endpoint=1 op=receive tag=0x2a failed: deadline");

  const Status wildcard = Await(alice.Receive({0x100, 0xf00}).WithTimeout(1ms)).status;
  EXPECT_CONTAINS(wildcard.message(), "tag=0x100 mask=0xf00 was waiting for a message from any");
}

TEST_P(Diagnosis, OtherTimeoutsSayWhatTheyWaitedFor) {
  const Buffer data(kRendezvousSize);
  Request send = to_bob.Send(7, data);
  EXPECT_CONTAINS(Await(to_bob.Flush().WithTimeout(1ms)).status.message(),
                  "op=flush was waiting for earlier sends");
  RunUntil([this] { return bob.Probe(7).ok(); });
  EXPECT_CONTAINS(Await(std::move(send).WithTimeout(1ms)).status.message(),
                  "op=send tag=0x7 length=614400 was waiting for the peer to receive it");
  Pause(bob);
  EXPECT_CONTAINS(Await(to_bob.Close().WithTimeout(1ms)).status.message(),
                  "op=close was waiting for the peer");
}

TEST_P(Diagnosis, ASnapshotShowsEndpointsOperationsAndMessages) {
  Worker& odd = AddWorker({.name = "a \"b\"\n\xc3\xa9\xf0\x9f\x9a\xa2\xff"});
  Link alices = Connect(alice, odd);
  const Buffer data(kRendezvousSize);
  Request active = alices.client.SendActiveMessage(3, {});
  Request large = alices.client.Send(0x11, data);
  Request receive = alices.server.Receive(0x22);
  RunUntil([&] { return odd.Probe(0x11).ok() && !log().empty(); });

  const std::string text = odd.Snapshot();
  EXPECT_EQ(std::ranges::count(text, '\n'), 6) << text;
  EXPECT_CONTAINS(text, " transport=" + std::string(alices.server.transport()));
  EXPECT_CONTAINS(text, "\nlane endpoint=1 peer=");
  EXPECT_CONTAINS(text, " role=primary stalled=false bytes_sent=");
  EXPECT_CONTAINS(text, "\npending op=receive endpoint=1 peer=");
  EXPECT_CONTAINS(text, " tag=0x22 awaits=\"a message\"\nunreceived kind=active endpoint=1");
  EXPECT_CONTAINS(text, " tag=0x11 length=614400 sender_waits=true\n");

  const std::string json = odd.Snapshot(SnapshotFormat::kJson);
  EXPECT_CONTAINS(json, R"({"worker":{"name":"a \"b\"\u000a\u00e9\ud83d\udea2\ufffd","id":")");
  EXPECT_CONTAINS(json, R"("oldest_operations":[{"op":"receive","endpoint":1,)");
  EXPECT_TRUE(json.ends_with(R"("tag":"0x11","length":614400,"sender_waits":true}]})")) << json;
}

}  // namespace
}  // namespace towline::test::placed
