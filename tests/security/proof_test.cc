// The proofs of the handshake, with no lane (G9).
#include <gtest/gtest.h>

#include "core/base/random.h"
#include "security/exchange.h"
#include "support/checks.h"

namespace towline::test {
namespace {

core::Key DrawKey() {
  core::Key key{};
  EXPECT_OK(core::DrawSecret(key));
  return key;
}

// By address, by a secret, by both, and a join.
class Proofs : public testing::TestWithParam<int>, public Exchange {
 protected:
  Proofs() {
    EXPECT_OK(core::StartCryptography());
    if (GetParam() != 1) {
      credentials.addressee = {WorkerId{2}, GetParam() == 3 ? 7U : 0U};
      credentials.key = gatekeeper.key = DrawKey();
    }
    if (GetParam() == 1 || GetParam() == 2) {
      credentials.secrets = {DrawKey(), DrawKey()};
      gatekeeper.accepted = {DrawKey(), credentials.secrets[1]};
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Proofs, testing::Range(0, 4));

TEST_P(Proofs, ShowNoKeyAndNoPrivateDataComesBeforeTheAcceptorsProof) {
  ASSERT_TRUE(Opens());
  ASSERT_EQ(frames.size(), 4);
  EXPECT_FALSE(Contains(frames[0], kPrivateData));
  EXPECT_TRUE(std::ranges::equal(accepted.value().data, kPrivateData));
  EXPECT_EQ(session_keys[0].value(), session_keys[1]);
  std::vector keys = credentials.secrets;
  keys.push_back(session_keys[0].value());
  if (GetParam() != 1) keys.push_back(credentials.key);
  for (const Buffer& frame : frames) {
    for (const core::Key& key : keys) EXPECT_FALSE(Contains(frame, Bytes(key).first(8)));
  }
}

TEST_P(Proofs, NoFlippedBitGoesUnnoticed) {
  ASSERT_TRUE(Opens());
  const std::vector<Buffer> sound = frames;
  for (std::size_t victim = 0; victim < sound.size(); ++victim) {
    for (std::size_t bit = 0; bit < 8 * sound[victim].size(); ++bit) {
      const bool opened = Opens([&](std::size_t turn, Buffer frame) {
        if (turn == victim) frame[bit / 8] ^= std::byte{1} << (bit % 8);
        return frame;
      });
      EXPECT_FALSE(opened) << "frame " << victim << ", bit " << bit;
      // A hello of another version is only told ours.
      if (victim < 3) EXPECT_FALSE(accepted && accepted->compatible()) << victim << ' ' << bit;
    }
  }
}

TEST_P(Proofs, ARecordingOpensNothingOnEitherSide) {
  ASSERT_TRUE(Opens());
  const std::vector<Buffer> recorded = frames;
  core::Handshake acceptor(gatekeeper, traits);
  EXPECT_TRUE(Feed(acceptor, recorded[0]).send);
  EXPECT_EQ(Feed(acceptor, recorded[2]).failure.code(), Code::kAuthentication);

  EXPECT_FALSE(Opens([&](std::size_t turn, const Buffer& frame) {
    return turn % 2 == 1 ? recorded[turn] : frame;
  }));
  EXPECT_EQ(frames.size(), 2);
}

TEST_P(Proofs, ASidesOwnFramesDoNotAnswerIt) {
  for (const std::size_t victim : {1U, 2U, 3U}) {
    EXPECT_FALSE(Opens([&](std::size_t turn, const Buffer& frame) {
      return turn == victim ? frames[turn - 1] : frame;
    }));
    EXPECT_FALSE(welcomed);
  }
}

TEST_P(Proofs, NoAnswerButADenialCountsWithoutOne) {
  using core::FrameType;
  for (const core::Hello& answer : std::vector<core::Hello>{
           {.type = FrameType::kWelcome, .worker = WorkerId{2}},
           {.type = FrameType::kRefusal, .refusal = core::Refusal::kClosed},
           {.type = FrameType::kRefusal, .refusal = core::Refusal::kMove},
           {.type = FrameType::kRefusal, .refusal = core::Refusal::kRejected}}) {
    core::Handshake dialer(credentials, traits);
    dialer.Send({.type = FrameType::kHello, .worker = WorkerId{1}});
    EXPECT_EQ(Feed(dialer, Framed(answer)).failure.code(), Code::kAuthentication);
  }
}

TEST_P(Proofs, ALaneIsEncryptedIfEitherSideWantsIt) {
  traits.can_encrypt = true;
  for (int wishes = 0; wishes < 4; ++wishes) {
    credentials.wants_encryption = (wishes & 1) != 0;
    gatekeeper.encrypts = (wishes & 2) != 0;
    EXPECT_TRUE(Opens());
    EXPECT_EQ(encrypted, wishes != 0);
  }
}

TEST_P(Proofs, NotEvenAnAcceptorWithTheKeysCanTalkADialerOutOfEncryption) {
  credentials.wants_encryption = true;
  core::Handshake dialer(credentials, {.can_encrypt = true});
  core::Handshake acceptor(gatekeeper, {.can_encrypt = false});
  const auto knock = dialer.Send({.type = core::FrameType::kHello, .worker = WorkerId{1}});
  const core::Handshake::Step step =
      Feed(dialer, Framed(Feed(acceptor, Framed(knock)).send.value()));
  EXPECT_EQ(step.failure.code(), Code::kAuthentication);
  EXPECT_FALSE(step.send);
}

TEST(OpenListener, TheKeyOfItsSessionIsNotOnTheWire) {
  ASSERT_OK(core::StartCryptography());
  Exchange exchange;
  ASSERT_TRUE(exchange.Opens());
  const core::Key first = exchange.session_keys[0].value();
  EXPECT_EQ(exchange.session_keys[1], first);
  const std::vector<Buffer> recorded = exchange.frames;
  ASSERT_EQ(recorded.size(), 2);
  for (const Buffer& frame : recorded) EXPECT_FALSE(Contains(frame, Bytes(first).first(8)));
  exchange.Opens([&](std::size_t turn, const Buffer&) { return recorded[turn]; });
  EXPECT_NE(exchange.session_keys[0], first);
  EXPECT_NE(exchange.session_keys[1], first);
}

}  // namespace
}  // namespace towline::test
