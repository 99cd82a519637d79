// Hellos that no worker would send now, on a bare lane of each transport.
#include "core/endpoint/half_open_lane.h"
#include "core/handles/handles.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

using core::FrameType;
using core::Hello;

class BareCaller final : public core::HalfOpenLane::Observer, private core::LaneEvents {
 public:
  BareCaller(core::LanePtr lane, core::Credentials credentials, Hello hello)
      : hello_(std::move(hello)),
        lane_(std::in_place, std::move(lane), std::move(credentials), *this) {}

  const std::optional<Hello>& answer() const { return answer_; }

 private:
  void OnLaneUp() override { lane_.value().Send(hello_); }
  void OnHello(Hello hello) override {
    answer_ = std::move(hello);
    open_ = lane_.value().TakeLane().lane;
    open_->Bind(*this);
  }
  void OnHandshakeFailed(const Status& cause) override {
    ADD_FAILURE() << cause;
    lane_.reset();
  }

  // What follows the answer is dropped.
  void OnReadable() override {
    if (const core::Frame frame = open_->PeekFrame()) core::ReadFrame(*open_, frame, {});
  }
  void OnPayloadEnd() override {}
  void OnWritable() override {}
  void OnLaneFailed(const Status&) override { open_.reset(); }

  const Hello hello_;
  std::optional<Hello> answer_;
  std::optional<core::HalfOpenLane> lane_;
  core::LanePtr open_;
};

class Hellos : public TransportTest {
 protected:
  void SetUp() override {
    ASSERT_OK(Await(to_bob.Flush()));
    to_alice = Must(bob.Connect(Must(alice.Advertise())));
  }

  // From alice to bob.
  Hello AnswerTo(std::uint64_t incarnation, core::ProtocolVersion version = core::kProtocolVersion,
                 std::uint64_t features = 0) {
    const auto address = Must(core::WorkerAddress::Decode(Encoded(Must(bob.Advertise()))));
    core::Transport& carrier =
        **std::ranges::find(core::Handles::CoreOf(alice).engine().data_transports(), transport(),
                            &core::Transport::name);
    const core::Contact& contact =
        *std::ranges::find(address.contacts, carrier.id(), &core::Contact::transport);
    const BareCaller& caller = callers.emplace_back(
        Must(carrier.Dial(contact)),
        core::Credentials::Of(core::Handles::CoreOf(alice), {bob.id()}, address.ticket.key()),
        Hello{.type = FrameType::kHello,
              .version = version,
              .features = features,
              .worker = alice.id(),
              .incarnation = incarnation});
    RunUntil([&caller] { return caller.answer().has_value(); });
    return caller.answer().value();
  }

  Worker& alice = AddWorker();
  Worker& bob = AddWorker();
  Endpoint to_bob = Must(alice.Connect(Must(bob.Advertise())));
  Endpoint to_alice;
  std::deque<BareCaller> callers;
};
TOWLINE_RUN_ON(Transports(), Hellos);

TEST_P(Hellos, AnotherMajorVersionIsToldOurs) {
  const Hello answer = AnswerTo(100, {1, 0});
  EXPECT_EQ(answer.refusal, core::Refusal::kVersion);
  EXPECT_EQ(answer.version.major, 2);
  ExpectTraffic(to_bob, to_alice);
}

TEST_P(Hellos, ASecretMakesTcpEncrypted) {
  EXPECT_EQ(to_bob.lanes().at(0).encrypted, alice.has_secret() && transport() == "tcp");
}

TEST_P(Hellos, TheEndpointKeepsThePeersFeatures) {
  constexpr std::uint64_t kFeatures = 0x8000'0000'0000'0005;
  const Hello welcome = AnswerTo(100, core::kProtocolVersion, kFeatures);
  ASSERT_EQ(welcome.type, FrameType::kWelcome);
  core::EndpointCore* endpoint =
      core::Handles::CoreOf(bob).endpoints().Find(EndpointId{welcome.incarnation});
  EXPECT_EQ(endpoint->channel().peer_features(), kFeatures);
}

TEST_P(Hellos, OneThatComesAfterDataReplacesThePairOnlyIfItsIncarnationIsNew) {
  const auto paired = [this] { return Must(bob.Connect(Must(alice.Advertise()))).id(); };
  const auto incarnation = static_cast<std::uint64_t>(to_bob.id());
  ExpectTraffic(to_bob, to_alice);
  EXPECT_EQ(AnswerTo(incarnation).refusal, core::Refusal::kTryAgain);
  ExpectTraffic(to_alice, to_bob);
  EXPECT_EQ(paired(), to_alice.id());

  EXPECT_EQ(AnswerTo(incarnation + 1).type, FrameType::kWelcome);
  EXPECT_NE(paired(), to_alice.id());
}

}  // namespace
}  // namespace towline::test
