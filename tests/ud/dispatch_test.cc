// What the engine does with packets that no peer in its right mind would send now.
#include <gtest/gtest.h>

#include "support/random.h"
#include "ud/host.h"

namespace towline::test {
namespace {

using ud::Header;
using ud::Incarnation;
using ud::PacketType;

constexpr core::Instant kNow{};
constexpr Incarnation kStranger{0xabcdef};
constexpr std::array<std::byte, 1> kOneByte{};

// A call is open, and the server waits for three segments that the test holds back.
class Dispatching : public testing::Test {
 protected:
  Dispatching() {
    client.Dial({.sends = 3}, kNow);
    server.Receive(creq = client.TakeOutput().at(0), kNow);
    client.Receive(server.TakeOutput().at(0), kNow);
    data = client.TakeOutput();
    server.Receive(ToWire({With(PacketType::kAck)}), kNow);
  }

  Header With(PacketType type) const {
    Header header = HeaderOf(data.at(0));
    header.type = type;
    return header;
  }

  // Returns the answers.
  std::vector<Wire> ExpectDropped(Wire wire) {
    const std::uint64_t before = server.counters().dropped;
    server.Receive(std::move(wire), kNow);
    EXPECT_EQ(server.counters().dropped, before + 1);
    EXPECT_EQ(server.held(), 0);
    return server.TakeOutput();
  }
  void ExpectIgnored(Wire wire) { EXPECT_TRUE(ExpectDropped(std::move(wire)).empty()); }

  void TearDown() override {
    for (const Wire& wire : data) server.Receive(wire, kNow);
    EXPECT_EQ(server.ends().front().state(), Host::End::State::kOpen);
    EXPECT_EQ(server.ends().front().received, 3);
  }

  Host server{{.number = 0, .first_psn = 500}};
  Host client{{.number = 1, .first_psn = 900}};
  Wire creq;
  std::vector<Wire> data;
};

TEST_F(Dispatching, DropsWhatIsTooShortOrOfNoKnownType) {
  for (std::size_t size = 0; size <= Header::kBytes; ++size) {
    Wire cut = data[0];
    cut.resize(size);
    ExpectIgnored(cut);
  }
  for (const int type : {0, 7, 255}) ExpectIgnored(ToWire({With(static_cast<PacketType>(type))}));
}

TEST_F(Dispatching, DropsAPayloadWhereNoneBelongs) {
  for (const PacketType type :
       {PacketType::kCrep, PacketType::kAck, PacketType::kFin, PacketType::kReset})
    ExpectIgnored(ToWire({With(type), kOneByte}));
}

TEST_F(Dispatching, TakesNoPacketWithoutADestinationForACall) {
  for (const PacketType type : {PacketType::kCrep, PacketType::kAck, PacketType::kFin}) {
    Header header = With(type);
    header.to = Incarnation::kNone;
    ExpectIgnored(ToWire({header}));
  }
  EXPECT_EQ(server.ends().size(), 1);
}

TEST_F(Dispatching, DropsACallOfAnotherProtocolOrWithTinyPackets) {
  const Header header{.type = PacketType::kCreq, .from = kStranger};
  ud::Call::Encoded call = ud::Call{.packet_bytes = 1024}.Encode();
  call[3] = std::byte{2};
  ExpectIgnored(ToWire({header, call}));
  ExpectIgnored(ToWire({header, ud::Call{.packet_bytes = 255}.Encode()}));
  ExpectIgnored(creq);
  EXPECT_EQ(server.ends().size(), 1);
}

TEST_F(Dispatching, ResetsAStrangerButNeverAReset) {
  for (Incarnation Header::* field : {&Header::to, &Header::from}) {
    Header header = With(PacketType::kData);
    header.*field = kStranger;
    const std::vector<Wire> answers = ExpectDropped(ToWire({header, kOneByte}));
    ASSERT_EQ(answers.size(), 1);
    const Header reset = HeaderOf(answers[0]);
    EXPECT_EQ(reset.type, PacketType::kReset);
    EXPECT_EQ(reset.to, header.from);
    EXPECT_EQ(reset.from, header.to);

    header.type = PacketType::kReset;
    ExpectIgnored(ToWire({header}));
  }
}

TEST_F(Dispatching, DropsAnAcknowledgementOfWhatWasNeverSent) {
  const auto ignored = [this](const auto& change) {
    Header header = With(PacketType::kAck);
    change(header);
    ExpectIgnored(ToWire({header}));
  };
  ignored([](Header& header) { ++header.ack; });
  ignored([](Header& header) { ++header.echo; });
  ignored([](Header& header) { header.sack = 1; });
}

TEST_F(Dispatching, AnswersDataOutsideTheWindowWithWhatItExpects) {
  for (const std::int32_t offset : {-1, ud::kMaxWindow, INT32_MAX, INT32_MIN}) {
    Header header = With(PacketType::kData);
    header.psn += static_cast<ud::Psn>(offset);
    const std::vector<Wire> answers = ExpectDropped(ToWire({header, kOneByte}));
    ASSERT_EQ(answers.size(), 1);
    EXPECT_EQ(HeaderOf(answers[0]).ack, 900);
    EXPECT_EQ(HeaderOf(answers[0]).sack, 0);
  }
}

TEST_F(Dispatching, DropsRandomBytes) {
  Random random;
  for (int i = 0; i < 2000; ++i) {
    Wire noise(random.Between(1, 100));
    for (std::byte& byte : noise) byte = static_cast<std::byte>(random.Between(0, 255));
    noise[0] &= std::byte{7};
    ExpectDropped(noise);
  }
}

TEST_F(Dispatching, KeepsNoMoreThanSoManyCallsHalfOpen) {
  const ud::Call::Encoded call = ud::Call{.packet_bytes = 1024}.Encode();
  const auto call_from = [&call](std::uint64_t id) {
    return ToWire({{.type = PacketType::kCreq, .from = Incarnation{id}}, call});
  };
  for (std::uint64_t id = 1; id <= ud::kMaxHalfOpen; ++id) server.Receive(call_from(id), kNow);
  EXPECT_EQ(server.TakeOutput().size(), ud::kMaxHalfOpen);
  ExpectIgnored(call_from(ud::kMaxHalfOpen + 1));
}

}  // namespace
}  // namespace towline::test
