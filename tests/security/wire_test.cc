// What somebody between two workers sees of their TCP connection, and can do to it.
#include "core/endpoint/address_format.h"
#include "core/handles/handles.h"
#include "security/exchange.h"
#include "security/relay.h"
#include "security/secrets.h"
#include "support/process.h"

namespace towline::test {
namespace {

Bytes FirstFrame(Bytes stream) {
  const auto prefix = core::Load<stream::Prefix>(stream.data());
  return stream.first(stream::PreambleSize(prefix) + stream::PayloadSize(prefix));
}

class OnTheWire : public testing::Test, public Testbed {
 protected:
  OnTheWire() : Testbed("tcp") {
    AllowManyDescriptors();
    Quieten();
    OnTurn([this](const Worker&) {
      if (relay) relay->Pump();
    });
  }

  void Listen(const WorkerOptions& options) {
    server = &AddWorker(options);
    listener = Must(server->Listen(any_port(), [this](ConnectionRequest request) {
      ++callers;
      link.server = request.Accept();
    }));
    relay.emplace(listener.host_port());
  }
  Status Dial(Worker& client, Bytes private_data = {}) {
    link.client = Must(client.Connect(relay.value().host_port(), {.private_data = private_data}));
    return Await(link.client.Flush()).status;
  }
  bool Saw(Bytes bytes) const {
    return Contains(relay.value().recorded[0], bytes) || Contains(relay.value().recorded[1], bytes);
  }

  Worker* server = nullptr;
  Listener listener;
  std::optional<Relay> relay;
  Link link;
  int callers = 0;
};

TEST_F(OnTheWire, ARelaySeesDataOnlyIfBothSidesTurnEncryptionOffAndNeverTheSecret) {
  for (const Encryption servers : {Encryption::kOff, Encryption::kAuto}) {
    for (const Encryption clients : {Encryption::kOff, Encryption::kAuto, Encryption::kRequire}) {
      Listen({.secret = kOldSecret, .encryption = servers});
      ASSERT_OK(Dial(AddWorker({.secret = kOldSecret, .encryption = clients}), BytesOf("my name")));
      ExpectTraffic(link.server, link.client, kRendezvousSize);
      const bool in_clear = servers == Encryption::kOff && clients == Encryption::kOff;
      EXPECT_EQ(Saw(BytesOf("my name")), in_clear);
      EXPECT_EQ(Saw(Bytes(Pattern(kRendezvousSize)).first(32)), in_clear);
      EXPECT_FALSE(Saw(BytesOf(kOldSecret).first(8)));
      // A ServerHello's supported_versions, of TLS 1.3; its key_share, of X25519; and its PSK.
      for (const std::string_view extension : {std::string_view("\x00\x2b\x00\x02\x03\x04", 6),
                                               std::string_view("\x00\x33\x00\x24\x00\x1d", 6),
                                               std::string_view("\x00\x29\x00\x02\x00\x00", 6)}) {
        EXPECT_EQ(Contains(relay.value().recorded[1], BytesOf(extension)), !in_clear);
      }
    }
  }
}

TEST_F(OnTheWire, ATokenIsNotSentAndItsHandshakeCannotBeReplayed) {
  server = &AddWorker();
  auto address = Must(core::WorkerAddress::Decode(Encoded(Must(server->Advertise()))));
  const std::string own = ip::SocketAddress::FromContact(address.contacts.at(0)).value().ToString();
  relay.emplace(own);
  address.contacts = {
      Must(ip::ResolveHostPort(relay->host_port(), ip::Purpose::kConnect))[0].ToContact()};
  link.client = Must(AddWorker().Connect(core::Handles::Wrap(address)));
  ASSERT_OK(Await(link.client.Close()));
  EXPECT_FALSE(Saw(Bytes(address.ticket.key()).first(8)));
  RunUntil([this] { return server->counters().endpoints == 0; });

  server->OnEndpoint([](Endpoint) { ADD_FAILURE(); });
  RawPeer replayer(*this, own);
  replayer.Write(relay->recorded[0]);
  replayer.AwaitHangUp();
  EXPECT_EQ(server->counters().strangers_dropped, 1);
}

TEST_F(OnTheWire, AnAlteredKnockOrChallengeIsRefused) {
  Listen({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = kOldSecret});
  ASSERT_OK(Dial(client));
  const std::array<Buffer, 2> sound = relay.value().recorded;
  for (const std::size_t side : {0U, 1U}) {
    // The payload of each. The dialer would try again after a flip that only ends the connection.
    const Bytes frame = FirstFrame(sound[side]);
    for (std::size_t at = frame.size() - 1; at > frame.size() - 50; at -= 3) {
      link = {};
      relay.emplace(listener.host_port());
      relay->flips_at[side] = at;
      const Code code = Dial(client).code();
      EXPECT_TRUE(code == Code::kAuthentication || code == Code::kRefused) << side << ' ' << at;
    }
  }
  EXPECT_EQ(callers, 1);
}

TEST_F(OnTheWire, AFlippedBitOfDataIsNeverDeliveredAndTheEndpointGoesOn) {
  Listen({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = kOldSecret});
  for (const std::size_t at : {0U, 1U, 4U, 5U, 100U, 20'000U, 200'000U}) {
    ASSERT_OK(Dial(client));
    relay.value().flips_at[0] = relay.value().recorded[0].size() + at;
    const Buffer data = Pattern(250 * kKiB);
    Buffer buffer(data.size());
    Request receive = link.server.Receive(1, buffer);
    Request send = link.client.Send(1, data);
    RunUntil([&] {
      const auto wrong = std::ranges::mismatch(buffer, data).in1;
      EXPECT_TRUE(wrong == buffer.end() || *wrong == std::byte{0});
      return receive.done();
    });
    EXPECT_OK(receive.Wait());
    EXPECT_TRUE(SameBytes(buffer, data));
    RunUntil([this] { return link.server.counters().failovers == 1; });
    EXPECT_TRUE(link.server.lanes().at(0).encrypted);
  }
  EXPECT_CONTAINS(log(), "damaged or forged");
}

TEST_F(OnTheWire, ARecordWhoseLengthHasGrownOnTheWayHoldsNothingUpForEver) {
  for (const bool both_ways : {false, true}) {
    Listen({.peer_timeout = 3s, .secret = kOldSecret});
    ASSERT_OK(Dial(AddWorker({.secret = kOldSecret})));
    relay.value().flips_at[0] = relay.value().recorded[0].size() + 3;
    if (both_ways) relay.value().flips_at[1] = relay.value().recorded[1].size() + 3;
    const Request answer = link.server.Send(9, BytesOf("an answer"));
    ExpectTraffic(link.client, link.server, 8);
    RunUntil([this] { return link.server.counters().failovers == 1; });
  }
  // So the lane has failed, which does not depend on who can dial.
  EXPECT_CONTAINS(log(), "damaged or forged");
}

TEST_F(OnTheWire, ASenderThatComputesInTheMiddleOfARecordLosesNothing) {
  Listen({.peer_timeout = 3s, .secret = kOldSecret});
  Worker& client = AddWorker({.secret = kOldSecret});
  ASSERT_OK(Dial(client));
  const Buffer data = Pattern(kMiB);
  Buffer buffer(data.size());
  Request receive = link.server.Receive(1, buffer);
  const Request send = link.client.Send(1, data);
  // The relay takes one piece in each turn, which need not end with a record.
  RunUntil([&] { return buffer[1] == data[1] && buffer[2] == data[2]; });
  OnTurn([](const Worker&) {});
  Pause(client);
  RunFor(4s);
  EXPECT_OK(link.server.status());
  Resume(client);
  OnTurn([this](const Worker&) { relay.value().Pump(); });
  EXPECT_OK(Await(receive));
  EXPECT_TRUE(SameBytes(buffer, data));
  ExpectTraffic(link.server, link.client, 8);
  EXPECT_EQ(link.server.counters().failovers, 0);
}

TEST_F(OnTheWire, ALinkOnWhichEveryLongRecordIsOverdueComesToRest) {
  Listen({.peer_timeout = 3s, .secret = kOldSecret});
  ASSERT_OK(Dial(AddWorker({.peer_timeout = 3s, .secret = kOldSecret})));
  OnTurn([](const Worker&) {});
  Relay& slow = relay.value();
  slow.bytes_per_pump = 12 * kKiB;
  const Buffer data = Pattern(15 * kKiB);
  Buffer buffer(data.size());
  const Request receive = link.server.Receive(1, buffer);
  const Request send = link.client.Send(1, data);
  std::size_t passed = 0;
  for (int idle_pumps = 0; idle_pumps < 2;) {
    slow.Pump();
    RunFor(800ms);
    const std::size_t total = slow.recorded[0].size() + slow.recorded[1].size();
    idle_pumps = std::exchange(passed, total) == total ? idle_pumps + 1 : 0;
    ASSERT_LT(passed, 128 * kKiB);
  }
  EXPECT_GT(passed, 32 * kKiB) << "no padding was asked for";
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_F(OnTheWire, RecordedKnocksGetNoTlsAndARealClientGetsPastThem) {
  Listen({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = kOldSecret});
  ASSERT_OK(Dial(client));
  const Buffer recorded = relay.value().recorded[0];
  const Bytes knock = FirstFrame(recorded);
  std::deque<RawPeer> crowd;
  for (std::size_t i = 0; i < 2 * core::AcceptQueue::kMaxOverdue; ++i) {
    crowd.emplace_back(*this, listener).Write(i % 2 == 0 ? knock : knock.first(20));
  }
  EXPECT_OK(Dial(client));
  EXPECT_EQ(callers, 2);
  EXPECT_EQ(crowd.front().ReadHello().refusal, core::Refusal::kWrongWorker);
  RunUntil(
      [this] { return server->counters().strangers_dropped >= core::AcceptQueue::kMaxOverdue; });
}

TEST_F(OnTheWire, ABurstOfCallersIsSpreadOverManyPollsAndNoneIsDropped) {
  constexpr std::size_t kCallers = core::AcceptQueue::kMaxOverdue + 50;
  server = &AddWorker({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = kOldSecret});
  std::vector<Endpoint> endpoints;
  listener = Must(server->Listen(any_port(), [&](ConnectionRequest request) {
    ++callers;
    endpoints.push_back(request.Accept());
  }));
  Pause(*server);
  for (std::size_t i = 0; i < kCallers; ++i) {
    endpoints.push_back(Must(client.Connect(listener.host_port())));
  }
  RunUntilQuiet();
  // They have knocked, and now compute.
  Pause(client);
  Resume(*server);
  RunFor(core::kHelloGrace + 200ms);
  Resume(client);
  RunUntil([&, before = 0]() mutable {
    EXPECT_LE(callers - std::exchange(before, callers), 40);
    return std::cmp_equal(callers, kCallers);
  });
  EXPECT_EQ(server->counters().strangers_dropped, 0);
}

TEST_F(OnTheWire, BytesInClearBehindAKnockEndTheConnection) {
  Listen({.secret = kOldSecret});
  core::Handshake dialer(core::Credentials::Of(core::Handles::CoreOf(*server)),
                         {.can_encrypt = true});
  Buffer bytes = Framed(dialer.Send({.type = core::FrameType::kHello, .worker = WorkerId{7}}));
  bytes.push_back(std::byte{8});
  RawPeer injector(*this, listener);
  injector.Write(bytes);
  injector.AwaitHangUp();
  EXPECT_EQ(server->counters().strangers_dropped, 1);
}

}  // namespace
}  // namespace towline::test
