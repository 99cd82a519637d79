// A listener is reachable only where it was told to listen, though its data travels elsewhere (G9).
#include "core/endpoint/half_open_lane.h"
#include "core/handles/handles.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

// Says one hello at a contact of its own choice.
class DirectCall final : private core::HalfOpenLane::Observer {
 public:
  DirectCall(core::Transport& transport, const core::Contact& contact, core::Hello hello)
      : hello_(std::move(hello)),
        lane_(Must(transport.Dial(contact)), core::Credentials(), *this) {}

  std::optional<core::Hello> reply;

 private:
  void OnLaneUp() override { lane_.Send(hello_); }
  void OnHello(core::Hello hello) override { reply = std::move(hello); }
  void OnHandshakeFailed(const Status& cause) override { EXPECT_TRUE(reply) << cause; }

  const core::Hello hello_;
  core::HalfOpenLane lane_;
};

class Referrals : public TransportTest {
 protected:
  core::Hello ReplyAt(core::Transport& transport, const core::Contact& contact,
                      const core::Hello& hello) {
    DirectCall call(transport, contact, hello);
    RunUntil([&call] { return call.reply.has_value(); });
    return call.reply.value();
  }
};
TOWLINE_RUN_ON(Named("shm", "rc_model", "ud_model", "dc_model"), Referrals);

TEST_P(Referrals, ItsOtherTransportsTakeOnlyCallersThatItHasSentThere) {
  Worker& server = AddWorker();
  int seen = 0;
  const Listener listener = Must(server.Listen(any_port(), [&seen](ConnectionRequest) { ++seen; }));
  const Listener another = Must(server.Listen(any_port(), [](ConnectionRequest) {}));

  auto& client = core::Handles::CoreOf(AddWorker());
  core::Transport& meeting = client.engine().bootstrap();
  core::Transport& carrier = *client.engine().data_transports().front();
  core::Hello hello{.type = core::FrameType::kHello,
                    .worker = client.id(),
                    .host = client.host,
                    .transports = {carrier.id()}};
  const auto directions_of = [&](const Listener& which) {
    return ReplyAt(meeting, Must(meeting.Resolve(which.host_port())).front(), hello);
  };
  const core::Hello directions = directions_of(listener);
  ASSERT_EQ(directions.refusal, core::Refusal::kMove);

  for (const auto& wrong : {std::optional<core::Referral>(), std::optional(core::Referral()),
                            directions_of(another).referral}) {
    hello.referral = wrong;
    EXPECT_EQ(ReplyAt(carrier, directions.contacts.at(0), hello).refusal,
              core::Refusal::kWrongWorker);
  }
  EXPECT_EQ(seen, 0);
  EXPECT_EQ(server.counters().strangers_dropped, 3);

  hello.referral = directions.referral;
  EXPECT_EQ(ReplyAt(carrier, directions.contacts.at(0), hello).refusal, core::Refusal::kRejected);
  EXPECT_EQ(seen, 1);
}

}  // namespace
}  // namespace towline::test
