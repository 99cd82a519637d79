// Who gets through the handshake, and what the others are told (G8, G9).
#include <sys/resource.h>

#include "core/handles/handles.h"
#include "support/process.h"
#include "support/raw_peer.h"
#include "transport/ip/socket_address.h"

namespace towline::test {
namespace {

using core::FrameType;
using core::Hello;
using core::WorkerAddress;

const Hello kHello{.type = FrameType::kHello, .worker = WorkerId{7}};

class Handshake : public testing::Test, public Testbed {
 protected:
  Handshake() : Testbed("tcp") {}

  void ExpectARealClientGetsIn() {
    const std::size_t before = accepted.size();
    Endpoint endpoint = Must(client.Connect(listener.host_port()));
    EXPECT_OK(Await(endpoint.Flush()));
    EXPECT_EQ(accepted.size(), before + 1);
  }

  static WorkerAddress ContentsOf(Worker& worker) {
    return Must(WorkerAddress::Decode(Encoded(Must(worker.Advertise()))));
  }

  Worker& server = AddWorker();
  Worker& client = AddWorker();
  std::vector<Endpoint> accepted;
  Listener listener = Must(server.Listen(
      any_port(), [this](ConnectionRequest request) { accepted.push_back(request.Accept()); }));
};

TEST_F(Handshake, TheApplicationSeesNoStranger) {
  const Buffer hello = Framed(kHello);
  const Bytes http = BytesOf("GET / HTTP/1.1\r\n\r\n");
  const RawPeer silent(*this, listener);
  RawPeer halfway(*this, listener);
  halfway.Write(Bytes(hello).first(hello.size() / 2));
  RawPeer(*this, listener).Reset();
  for (const Buffer& words : {
           Buffer(http.begin(), http.end()),
           Buffer(64),
           Framed({.type = FrameType::kWelcome, .worker = WorkerId{7}}),
           Framed(kHello, Buffer(3)),
           Framed(kHello, Buffer(core::kMaxFramePayload)),
       }) {
    RawPeer stranger(*this, listener);
    stranger.Write(words);
    stranger.AwaitHangUp();
  }
  ExpectARealClientGetsIn();
  EXPECT_EQ(accepted.size(), 1);
  EXPECT_EQ(server.counters().strangers_dropped, 6);
}

TEST_F(Handshake, SilentCallersAreDroppedInTimeAndByNumber) {
  std::deque<RawPeer> crowd;
  for (std::size_t i = 0; i <= core::AcceptQueue::kMaxOverdue; ++i) {
    crowd.emplace_back(*this, listener);
  }
  crowd.front().AwaitHangUp();
  ExpectARealClientGetsIn();

  const Listener strict =
      Must(AddWorker({.connect_timeout = 20ms}).Listen(any_port(), [](ConnectionRequest) {}));
  RawPeer(*this, strict).AwaitHangUp();
}

TEST_F(Handshake, AnotherMajorVersionIsRefusedAndBothAreNamed) {
  RawPeer newer(*this, listener);
  newer.Write(Framed({.type = FrameType::kHello, .version = {3, 5}}));
  const Hello answer = newer.ReadHello();
  EXPECT_EQ(answer.refusal, core::Refusal::kVersion);
  EXPECT_EQ(answer.version.major, 2);
  ExpectARealClientGetsIn();

  const RawListener future;
  Endpoint endpoint = Must(client.Connect(future.host_port()));
  RawPeer future_peer(*this, future);
  future_peer.ReadHello();
  future_peer.Write(Framed({.type = FrameType::kRefusal, .version = {3, 5}}));
  EXPECT_FAILS(Await(endpoint.Flush()), Code::kProtocol);
  EXPECT_CONTAINS(endpoint.status().message(), "protocol 3.5, and this library 2.0");
}

TEST_F(Handshake, ALaterMinorVersionWithUnknownOptionalFieldsIsWelcome) {
  Hello hello = kHello;
  hello.version.minor = 9;
  hello.features = ~std::uint64_t{0};
  const auto with_field = [&hello](std::uint16_t number) {
    core::WireWriter payload;
    payload.PutBytes(hello.EncodePayload());
    payload.Put(number);
    payload.Put(std::uint16_t{4});
    payload.Put(std::uint32_t{1});
    return Framed(hello, payload.bytes());
  };
  RawPeer optional(*this, listener);
  optional.Write(with_field(0x0777));
  EXPECT_EQ(optional.ReadHello().type, FrameType::kWelcome);

  RawPeer required(*this, listener);
  required.Write(with_field(0x8777));
  EXPECT_FALSE(required.ReadFrame());
}

TEST_F(Handshake, AServerOfAnotherProtocolIsNamedAsSuch) {
  const RawListener web;
  Endpoint endpoint = Must(client.Connect(web.host_port()));
  RawPeer web_server(*this, web);
  web_server.Write(BytesOf("HTTP/1.1 400 Bad Request\r\n\r\n"));
  EXPECT_FAILS(Await(endpoint.Flush()), Code::kProtocol);
  EXPECT_CONTAINS(endpoint.status().message(), "does not speak Towline");
}

TEST_F(Handshake, AWorkerAddressAdmitsOnlyWithItsToken) {
  WorkerAddress forged = ContentsOf(server);
  forged.ticket.token[1] ^= 1;
  Endpoint endpoint = Must(client.Connect(core::Handles::Wrap(forged)));
  EXPECT_FAILS(Await(endpoint.Flush()), Code::kRefused);

  const std::string port = ip::SocketAddress::FromContact(forged.contacts[0]).value().ToString();
  EXPECT_FAILS(Await(Must(client.Connect(port)).Flush()), Code::kRefused);
  EXPECT_EQ(server.counters().endpoints, 0);
}

TEST_F(Handshake, TheGoodCandidateIsUsedWithoutWaitingOutTheOthers) {
  const RawListener silent;
  Worker& other = AddWorker();
  WorkerAddress address = ContentsOf(server);
  address.contacts = {
      Must(ip::ResolveHostPort(silent.host_port(), ip::Purpose::kConnect))[0].ToContact(),
      ContentsOf(other).contacts[0],
      {.transport = core::TransportId::kTcp, .bytes = Buffer(3)},
      {.transport = core::TransportId{99}, .bytes = Buffer(3)},
      address.contacts[0]};
  Endpoint endpoint = Must(client.Connect(core::Handles::Wrap(address), {.timeout = kForever}));
  EXPECT_OK(Await(endpoint.Flush()));
  EXPECT_EQ(endpoint.peer(), server.id());
  EXPECT_EQ(other.counters().endpoints, 0);
}

TEST_F(Handshake, IfOnlyOneOfTwoCrossedConnectsCanSucceedItServesBoth) {
  for (const bool swapped : {false, true}) {
    Worker& hidden = swapped ? server : client;
    Worker& open = swapped ? client : server;
    const RawListener firewall;
    WorkerAddress unreachable = ContentsOf(hidden);
    unreachable.contacts = {
        Must(ip::ResolveHostPort(firewall.host_port(), ip::Purpose::kConnect))[0].ToContact()};
    Endpoint doomed = Must(open.Connect(core::Handles::Wrap(unreachable), {.timeout = 2s}));
    Endpoint working = Must(hidden.Connect(Must(open.Advertise())));
    Request send = doomed.Send(1);
    EXPECT_OK(Await(working.Receive(1)));
    EXPECT_OK(Await(working.Close()));
    EXPECT_OK(Await(doomed.Close()));
  }
}

TEST_F(Handshake, RunningOutOfDescriptorsIsNamedAndPasses) {
  Child child([](const Line&) {
    Testbed bed("tcp");
    Worker& worker = bed.AddWorker();
    Endpoint incoming;
    const Listener own = Must(worker.Listen(
        bed.any_port(), [&incoming](ConnectionRequest request) { incoming = request.Accept(); }));
    Endpoint waiting = Must(worker.Connect(own.host_port()));

    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlimit none{0, limit.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
    const Status refused = Must(worker.Connect(own.host_port())).status();
    const Status no_worker = Worker::Create().status();
    bed.RunUntil([&bed] { return !bed.log().empty(); });
    setrlimit(RLIMIT_NOFILE, &limit);

    EXPECT_CONTAINS(refused.ToString(), "raise ulimit -n");
    EXPECT_EQ(no_worker.system_error(), EMFILE);
    EXPECT_CONTAINS(bed.log(), "op=accept paused");
    EXPECT_OK(bed.Await(waiting.Flush()));
  });
  EXPECT_EQ(child.Join(), "exit 0");
}

TEST(CallerThatHasGone, ItsEndpointFailsWithoutWaitingForThePeerTimeout) {
  Testbed bed("tcp");
  Worker& server = bed.AddWorker({.peer_timeout = 8h});
  Worker& client = bed.AddWorker();
  ConnectionRequest request;
  const Listener listener =
      Must(server.Listen(bed.any_port(), [&](ConnectionRequest got) { request = std::move(got); }));
  const Endpoint caller = Must(client.Connect(listener.host_port()));
  bed.RunUntil([&] { return static_cast<bool>(request); });
  client = {};
  Endpoint endpoint = request.Accept();
  // These meet the reset that the welcome has drawn.
  std::array sends{endpoint.Send(1), endpoint.Flush()};
  EXPECT_FAILS(bed.Await(sends[1]), Code::kPeerLost);
}

}  // namespace
}  // namespace towline::test
