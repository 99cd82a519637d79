// Connecting by worker address (G9).
#include <deque>

#include "support/testbed.h"

namespace towline::test {
namespace {

class ByAddress : public TransportTest {
 protected:
  Worker& alice = AddWorker();
  Worker& bob = AddWorker();
  const Address alices = Must(alice.Advertise());
  const Address bobs = Must(bob.Advertise());
};
TOWLINE_RUN_ON(Transports(), ByAddress);

TEST_P(ByAddress, ThePassiveSideIsTold) {
  Endpoint incoming;
  bob.OnEndpoint([&incoming](Endpoint endpoint) { incoming = std::move(endpoint); });
  Endpoint outgoing = Must(alice.Connect(bobs));
  RunUntil([&incoming] { return static_cast<bool>(incoming); });
  EXPECT_EQ(incoming.peer(), alice.id());
  EXPECT_EQ(outgoing.peer(), bobs.worker());
  ExpectTraffic(outgoing, incoming);
  ExpectTraffic(incoming, outgoing);
}

TEST_P(ByAddress, TextAndCompactFormsReachTheWorker) {
  EXPECT_EQ(Encoded(bobs.Compact()).size(), Address::kCompactBytes);
  for (const Address& address : {Must(Address::Parse(bobs.ToString())), bobs.Compact()}) {
    Endpoint outgoing = Must(alice.Connect(address));
    EXPECT_OK(Await(outgoing.Close()));
    EXPECT_EQ(outgoing.transport(), transport());
  }
}

TEST_P(ByAddress, WithNoHandlerAMessagesSourceLeadsToTheEndpoint) {
  Endpoint outgoing = Must(alice.Connect(bobs));
  Request send = outgoing.Send(5);
  const Envelope message = Await(bob.Receive(5)).envelope;
  EXPECT_EQ(message.sender, alice.id());

  Endpoint incoming = Must(bob.FindEndpoint(message.source));
  ExpectTraffic(incoming, outgoing);
  EXPECT_EQ(Must(bob.Connect(alices)).id(), incoming.id());
  EXPECT_OK(incoming.status());

  incoming.Abort();
  EXPECT_FAILS(bob.FindEndpoint(message.source), Code::kStaleHandle);
}

TEST_P(ByAddress, CrossedConnectsShareOnePairHoweverTheyOverlap) {
  for (int head_start = 0; head_start < 16; ++head_start) {
    SCOPED_TRACE(head_start);
    // Both orders of ids.
    Worker& first = head_start % 2 == 0 ? alice : bob;
    Worker& second = head_start % 2 == 0 ? bob : alice;
    Endpoint there = Must(first.Connect(Must(second.Advertise())));
    RunUntil([steps = head_start / 2]() mutable { return steps-- == 0; });
    Endpoint back = Must(second.Connect(Must(first.Advertise())));

    ExpectTraffic(there, back);
    ExpectTraffic(back, there);
    RunUntilQuiet();
    EXPECT_OK(there.status());
    EXPECT_OK(back.status());
    EXPECT_EQ(first.counters().endpoints, 1);
    EXPECT_EQ(second.counters().endpoints, 1);

    EXPECT_OK(Await(there.Close()));
    EXPECT_OK(Await(back.Close()));
  }
}

TEST_P(ByAddress, AWorkerConnectsToItself) {
  for (int round = 0; round < 2; ++round) {
    Endpoint self = Must(alice.Connect(alices));
    EXPECT_EQ(self.peer(), alice.id());
    ExpectTraffic(self, self, kEagerSize);
    ExpectTraffic(self, self, kRendezvousSize);
    EXPECT_OK(Await(self.Close()));
  }
}

TEST_P(ByAddress, ANewEndpointFollowsAnAbortedOne) {
  Endpoint old_there = Must(alice.Connect(bobs));
  Endpoint old_back = Must(bob.Connect(alices));
  ExpectTraffic(old_there, old_back);
  old_there.Abort();

  Endpoint there = Must(alice.Connect(bobs));
  EXPECT_OK(Await(there.Flush()));
  EXPECT_FAILS(Await(old_back.Receive(kAnyTag)), Code::kPeerAborted);
  Endpoint back = Must(bob.Connect(alices));
  EXPECT_NE(back.id(), old_back.id());
  ExpectTraffic(back, there);
}

TEST_P(ByAddress, OneThatIsClosedBeforeItIsUpDeliversThoughANewerOneOvertakesIt) {
  Worker& one = AddWorker();
  Worker& other = AddWorker();
  for (const auto& [from, to] : {std::pair(&one, &other), std::pair(&other, &one)}) {
    Endpoint older = Must(from->Connect(Must(to->Advertise())));
    const Request send = older.Send(1);
    Request close = older.Close();
    Endpoint newer = Must(from->Connect(Must(to->Advertise())));
    Endpoint back = Must(to->Connect(Must(from->Advertise())));
    EXPECT_OK(Await(close));
    EXPECT_OK(Await(to->Receive(1)));
    Request closes = back.Close();
    EXPECT_OK(Await(newer.Close()));
    EXPECT_OK(Await(closes));
  }
}

TEST_P(ByAddress, CrossedOnesThatAreClosedBeforeTheyAreUpLeaveNoPhantomBesideTheirSuccessors) {
  std::vector<Endpoint> endpoints;
  for (Worker* worker : {&alice, &bob}) {
    worker->OnEndpoint([&endpoints](Endpoint one) { endpoints.push_back(std::move(one)); });
  }
  for (int head_start = 0; head_start < 12; ++head_start) {
    SCOPED_TRACE(head_start);
    Worker& first = head_start % 2 == 0 ? alice : bob;
    Worker& second = head_start % 2 == 0 ? bob : alice;
    std::deque<Request> closes;
    closes.push_back(endpoints.emplace_back(Must(first.Connect(Must(second.Advertise())))).Close());
    Pause(second);
    RunUntil([steps = head_start / 2]() mutable { return steps-- == 0; });
    Resume(second);
    closes.push_back(endpoints.emplace_back(Must(second.Connect(Must(first.Advertise())))).Close());
    closes.push_back(endpoints.emplace_back(Must(second.Connect(Must(first.Advertise())))).Close());
    for (Request& close : closes) EXPECT_OK(Await(close));
    RunUntil([this] { return alice.counters().endpoints + bob.counters().endpoints == 0; });
    for (const Endpoint& endpoint : std::exchange(endpoints, {})) {
      EXPECT_NE(endpoint.status().code(), Code::kPeerLost) << endpoint.status();
    }
  }
  for (Worker* worker : {&alice, &bob}) worker->OnEndpoint({});
}

TEST_P(ByAddress, AWorkerThatIsGoneRefuses) {
  bob = {};
  // Over RDMA only silence shows it.
  Endpoint outgoing = Must(AddWorker({.peer_timeout = 3s}).Connect(bobs));
  EXPECT_FAILS(Await(outgoing.Send(1)), Code::kRefused, Delivery::kNotDelivered);
}

TEST_P(ByAddress, AWorkerThatShutsDownRefusesThoseWhoWaitedThoughItNeverPollsAgain) {
  Worker& busy = AddWorker();
  const Address address = Must(busy.Advertise());
  Pause(busy);
  Endpoint waiting = Must(AddWorker().Connect(address, {.timeout = kForever}));
  RunFor(300ms);
  busy.Shutdown();
  EXPECT_FAILS(Await(waiting.Flush()), Code::kRefused);
}

TEST_P(ByAddress, AnEmptyAddressOrPrivateDataIsRefused) {
  EXPECT_FAILS(alice.Connect(Address()), Code::kInvalidArgument);
  EXPECT_FAILS(alice.Connect(bobs, {.private_data = BytesOf("x")}), Code::kInvalidArgument);
}

TEST_P(ByAddress, AllPairsConnectAtOnce) {
  constexpr std::size_t kRanks = 8;
  std::vector<Worker*> ranks;
  while (ranks.size() < kRanks) ranks.push_back(&AddWorker());
  std::vector<Endpoint> endpoints;
  std::vector<Request> requests;
  for (Worker* from : ranks) {
    for (Worker* to : ranks) {
      Endpoint& endpoint = endpoints.emplace_back(Must(from->Connect(Must(to->Advertise()))));
      requests.push_back(endpoint.Send(static_cast<Tag>(from->id()), Bytes()));
      requests.push_back(endpoint.Receive(static_cast<Tag>(to->id()), MutableBytes()));
    }
  }
  for (Request& request : requests) EXPECT_OK(Await(request));
  for (const Worker* rank : ranks) EXPECT_EQ(rank->counters().endpoints, kRanks);
}

}  // namespace
}  // namespace towline::test
