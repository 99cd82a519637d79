// Connecting through a listener (G9).
#include "support/testbed.h"

namespace towline::test {
namespace {

class Listening : public TransportTest {
 protected:
  ConnectionRequest NextRequest() {
    RunUntil([this] { return !requests.empty(); });
    ConnectionRequest request = std::move(requests.front());
    requests.pop_front();
    return request;
  }

  Worker& server = AddWorker();
  Worker& client = AddWorker();
  std::deque<ConnectionRequest> requests;
  Listener listener = Must(server.Listen(
      any_port(), [this](ConnectionRequest request) { requests.push_back(std::move(request)); }));
};
TOWLINE_RUN_ON(Transports(), Listening);

TEST_P(Listening, ShowsWhoAsksAndTheirPrivateDataBeforeAccepting) {
  const Buffer secret = Pattern(kMaxPrivateDataBytes);
  Endpoint outgoing = Must(client.Connect(listener.host_port(), {.private_data = secret}));
  Request up = outgoing.Flush();

  ConnectionRequest request = NextRequest();
  EXPECT_EQ(request.peer(), client.id());
  EXPECT_NE(request.peer_name(), "");
  EXPECT_TRUE(SameBytes(request.private_data(), secret));
  RunUntilQuiet();
  EXPECT_FALSE(up.done());
  EXPECT_EQ(server.counters().endpoints, 0);

  const Endpoint incoming = request.Accept();
  EXPECT_FALSE(request);
  EXPECT_OK(Await(up));
  EXPECT_EQ(incoming.peer(), client.id());
  EXPECT_EQ(outgoing.peer(), server.id());
  EXPECT_EQ(outgoing.transport(), transport());
  EXPECT_EQ(incoming.transport(), transport());
}

TEST_P(Listening, RefusesTooMuchPrivateData) {
  const Buffer secret(kMaxPrivateDataBytes + 1);
  EXPECT_FAILS(client.Connect(listener.host_port(), {.private_data = secret}), Code::kLimit);
}

TEST_P(Listening, ALongReasonIsCut) {
  Endpoint outgoing = Must(client.Connect(listener.host_port()));
  NextRequest().Reject(std::string(64 * kKiB, '#'));
  EXPECT_FAILS(Await(outgoing.Flush()), Code::kRejected);
  EXPECT_EQ(std::ranges::count(outgoing.status().message(), '#'), 1024);
}

TEST_P(Listening, OperationsQueueUntilTheConnectionIsUp) {
  const Buffer small = Pattern(kEagerSize, 1);
  const Buffer large = Pattern(kRendezvousSize, 2);
  Endpoint outgoing = Must(client.Connect(listener.host_port()));
  Request first = outgoing.Send(1, large);
  Request second = outgoing.Send(1, small);
  Request close = outgoing.Close();

  Endpoint incoming = NextRequest().Accept();
  for (const Buffer* expected : {&large, &small}) {
    Buffer buffer(expected->size());
    EXPECT_OK(Await(incoming.Receive(1, buffer)));
    EXPECT_TRUE(SameBytes(buffer, *expected));
  }
  for (Request* request : {&first, &second, &close}) EXPECT_OK(Await(*request));
}

TEST_P(Listening, RejectionReachesTheCallerAsText) {
  Endpoint outgoing = Must(client.Connect(listener.host_port()));
  Request send = outgoing.Send(1, BytesOf("queued"));
  NextRequest().Reject("full\n\x1b[31m");

  EXPECT_FAILS(Await(send), Code::kRejected, Delivery::kNotDelivered);
  EXPECT_EQ(outgoing.status().message(), R"("full\n\x1b[31m")");
}

TEST_P(Listening, DroppingARequestRejectsIt) {
  Endpoint outgoing = Must(client.Connect(listener.host_port()));
  NextRequest();
  EXPECT_FAILS(Await(outgoing.Flush()), Code::kRejected);
}

TEST_P(Listening, NobodyListeningIsRefused) {
  const std::string address = listener.host_port();
  listener = {};
  Endpoint outgoing = Must(client.Connect(address));
  const Completion sent = Await(outgoing.Send(1, BytesOf("x")));
  EXPECT_FAILS(sent, Code::kRefused, Delivery::kNotDelivered);
  EXPECT_EQ(sent.status.system_error(), ECONNREFUSED);
  EXPECT_EQ(sent.status.peer_name(), address);
}

TEST_P(Listening, SilenceFailsTheConnectAtItsDeadlineAndANewOneWorks) {
  const Duration start = now();
  Endpoint outgoing = Must(client.Connect(listener.host_port(), {.timeout = 100ms}));
  EXPECT_FAILS(Await(outgoing.Send(1, BytesOf("x"))), Code::kDeadline, Delivery::kNotDelivered);
  EXPECT_GE(now() - start, 100ms);
  RunUntilQuiet();
  requests.clear();

  outgoing = Must(client.Connect(listener.host_port()));
  const Endpoint incoming = NextRequest().Accept();
  EXPECT_OK(Await(outgoing.Flush()));
}

TEST_P(Listening, AcceptingACallerWhoHasGoneGivesAFailedEndpoint) {
  Endpoint outgoing = Must(client.Connect(listener.host_port()));
  ConnectionRequest request = NextRequest();
  outgoing.Abort();
  RunUntilQuiet();
  Endpoint incoming = request.Accept();
  EXPECT_FAILS(Await(incoming.Receive(kAnyTag)), Code::kPeerLost);
}

TEST_P(Listening, RequestsOutliveTheListenerWhoseAddressIsFreeAtOnce) {
  const std::string address = listener.host_port();
  const auto ignore = [](ConnectionRequest) {};
  EXPECT_FAILS(server.Listen(address, ignore), Code::kUnavailable);

  Endpoint outgoing = Must(client.Connect(address));
  ConnectionRequest request = NextRequest();
  listener = {};
  const Endpoint incoming = request.Accept();
  EXPECT_OK(Await(outgoing.Flush()));
  EXPECT_OK(server.Listen(address, ignore));
}

TEST_P(Listening, AServerThatRestartsAtItsAddressFailsTheOldEndpointAndServesANewOne) {
  const std::string address = listener.host_port();
  Endpoint old = Must(client.Connect(address));
  Endpoint accepted = NextRequest().Accept();
  ExpectTraffic(old, accepted);
  server = {};

  Worker& restarted = AddWorker();
  listener = Must(restarted.Listen(
      address, [&accepted](ConnectionRequest request) { accepted = request.Accept(); }));
  Request late = old.Send(2, Bytes(), {.mode = SendMode::kSynchronous});
  Endpoint fresh = Must(client.Connect(address));
  EXPECT_OK(Await(fresh.Flush()));
  if (Has("model")) fabric().ReplayDatagrams();
  EXPECT_FALSE(Await(late).ok());
  ExpectTraffic(fresh, accepted);
  EXPECT_FAILS(restarted.Probe(kAnyTag), Code::kNoMessage);
  EXPECT_EQ(restarted.counters().endpoints, 1);
}

TEST_P(Listening, TheCallbackMayDestroyItsListener) {
  Endpoint incoming;
  listener = Must(server.Listen(any_port(), [&](ConnectionRequest request) {
    listener = {};
    EXPECT_FALSE(incoming);
    incoming = request.Accept();
  }));
  Endpoint first = Must(client.Connect(listener.host_port()));
  Endpoint second = Must(client.Connect(listener.host_port()));
  EXPECT_NE(Await(first.Flush()).ok(), Await(second.Flush()).ok());
}

TEST_P(Listening, ManyCallersAtOnceEachGetTheirOwnEndpoint) {
  constexpr Tag kCallers = 100;
  std::vector<Endpoint> endpoints;
  for (Tag tag = 0; tag < kCallers; ++tag) {
    endpoints.push_back(Must(client.Connect(listener.host_port())));
    endpoints.back().Send(tag).OnComplete([](const Completion& sent) { EXPECT_OK(sent); });
  }
  for (Tag tag = 0; tag < kCallers; ++tag) endpoints.push_back(NextRequest().Accept());

  std::set<EndpointId> sources;
  for (Tag tag = 0; tag < kCallers; ++tag) {
    sources.insert(Await(server.Receive(tag)).envelope.source);
  }
  EXPECT_EQ(sources.size(), kCallers);
  EXPECT_EQ(server.counters().endpoints, kCallers);
}

}  // namespace
}  // namespace towline::test
