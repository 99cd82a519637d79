// The state machines that open and close an endpoint, with no lane.
#include <gtest/gtest.h>

#include <algorithm>

#include "core/endpoint/close_handshake.h"
#include "core/endpoint/handshake.h"

namespace towline::test {
namespace {

using core::CloseHandshake;
using core::FrameType;
using core::Hello;

std::optional<Hello> Deliver(const Hello& hello, core::Handshake& to) {
  const std::vector<std::byte> payload = hello.EncodePayload();
  const auto room = to.OnFrame(core::EncodedHeader(hello).bytes(), payload.size());
  if (!room) return std::nullopt;
  std::copy_n(payload.begin(), room->size(), room->begin());
  return to.OnPayloadEnd();
}

TEST(OpeningHandshake, EachSideTakesOneFrameAndOnlyInItsTurn) {
  const Hello hello{.type = FrameType::kHello, .features = 5, .worker = WorkerId{1}};
  const Hello welcome{.type = FrameType::kWelcome, .worker = WorkerId{2}};
  core::Handshake dialer(core::Handshake::Role::kDialer);
  core::Handshake acceptor(core::Handshake::Role::kAcceptor);
  EXPECT_FALSE(Deliver(welcome, dialer));

  dialer.OnSent();
  EXPECT_EQ(Deliver(hello, acceptor).value().features, 5);
  EXPECT_FALSE(Deliver(hello, acceptor));

  acceptor.OnSent();
  EXPECT_EQ(Deliver(welcome, dialer).value().worker, WorkerId{2});
  EXPECT_FALSE(Deliver(welcome, dialer));
  EXPECT_EQ(dialer.state(), core::Handshake::State::kDone);
  EXPECT_EQ(acceptor.state(), core::Handshake::State::kDone);
}

TEST(OpeningHandshake, AnotherVersionsPayloadIsSkippedAndOursIsBounded) {
  const core::EncodedHeader old_hello(Hello{.type = FrameType::kHello, .version = {1, 0}});
  core::Handshake acceptor(core::Handshake::Role::kAcceptor);
  EXPECT_TRUE(acceptor.OnFrame(old_hello.bytes(), core::kMaxFramePayload).value().empty());
  EXPECT_EQ(acceptor.OnPayloadEnd().value().version.major, 1);

  const core::EncodedHeader hello(Hello{.type = FrameType::kHello});
  EXPECT_FALSE(core::Handshake(core::Handshake::Role::kAcceptor)
                   .OnFrame(hello.bytes(), Hello::kMaxPayload + 1));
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
