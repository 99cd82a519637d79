// The state machines that open and close an endpoint, with no lane.
#include <gtest/gtest.h>

#include <algorithm>

#include "core/endpoint/close_handshake.h"
#include "support/fixed_gatekeeper.h"
#include "support/framed.h"

namespace towline::test {
namespace {

using core::CloseHandshake;
using core::FrameType;
using core::Hello;

std::optional<Hello> Deliver(const core::Handshake::Outgoing& frame, core::Handshake& to) {
  return Feed(to, Framed(frame)).hello;
}

TEST(OpeningHandshake, EachSideTakesOneFrameAndOnlyInItsTurn) {
  const Hello hello{.type = FrameType::kHello, .features = 5, .worker = WorkerId{1}};
  const Hello welcome{.type = FrameType::kWelcome, .worker = WorkerId{2}};
  FixedGatekeeper gatekeeper;
  core::Handshake dialer(core::Credentials(), {});
  core::Handshake acceptor(gatekeeper, {});
  EXPECT_FALSE(Feed(dialer, Framed(welcome)).hello);

  const core::Handshake::Outgoing first = dialer.Send(hello);
  EXPECT_EQ(Deliver(first, acceptor).value().features, 5);
  EXPECT_FALSE(Deliver(first, acceptor));

  const core::Handshake::Outgoing second = acceptor.Send(welcome);
  EXPECT_EQ(Deliver(second, dialer).value().worker, WorkerId{2});
  EXPECT_FALSE(Deliver(second, dialer));
  EXPECT_EQ(dialer.state(), core::Handshake::State::kDone);
  EXPECT_EQ(acceptor.state(), core::Handshake::State::kDone);
}

TEST(OpeningHandshake, AnotherVersionsPayloadIsSkippedAndOursIsBounded) {
  const core::EncodedHeader old_hello(Hello{.type = FrameType::kHello, .version = {1, 0}});
  FixedGatekeeper gatekeeper;
  core::Handshake acceptor(gatekeeper, {});
  EXPECT_TRUE(acceptor.OnFrame(old_hello.bytes(), core::kMaxFramePayload).value().empty());
  EXPECT_EQ(acceptor.OnPayloadEnd().hello.value().version.major, 1);

  const core::EncodedHeader hello(Hello{.type = FrameType::kHello});
  EXPECT_FALSE(core::Handshake(gatekeeper, {}).OnFrame(hello.bytes(), Hello::kMaxPayload + 1));
}

// Takes one direction through its three steps.
void CloseDirection(CloseHandshake& sender, CloseHandshake& receiver) {
  EXPECT_FALSE(receiver.EndAck());
  ASSERT_TRUE(receiver.OnEnd(sender.End(/*with_gap=*/false).value().detail != 0));
  EXPECT_FALSE(sender.End(/*with_gap=*/false));
  ASSERT_TRUE(receiver.EndAck());
  ASSERT_TRUE(sender.OnEndAck());
  ASSERT_TRUE(sender.Fin());
  ASSERT_TRUE(receiver.OnFin());
}

TEST(ClosingHandshake, ThePeersFinMakesTheOtherSideCloseToo) {
  CloseHandshake first;
  CloseHandshake second;
  EXPECT_FALSE(first.Fin());
  ASSERT_TRUE(first.Begin());
  CloseDirection(first, second);
  EXPECT_TRUE(second.closing());
  EXPECT_TRUE(first.peer_may_leave() && second.peer_may_leave());
  EXPECT_FALSE(first.complete() || second.complete());
  CloseDirection(second, first);
  EXPECT_TRUE(first.complete() && second.complete());
}

TEST(ClosingHandshake, StepsOutOfOrderAreRefusedButACloseMayFollowACloseSend) {
  CloseHandshake side;
  EXPECT_FALSE(side.OnEndAck());
  EXPECT_FALSE(side.OnFin());
  EXPECT_TRUE(side.OnEnd(/*closing=*/false));
  EXPECT_FALSE(side.OnEnd(/*closing=*/false));
  EXPECT_TRUE(side.OnEnd(/*closing=*/true));
  EXPECT_FALSE(side.OnEnd(/*closing=*/true));
  EXPECT_FALSE(side.OnFin());
}

}  // namespace
}  // namespace towline::test
