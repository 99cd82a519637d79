// One port feeds several workers.
#include "support/testbed.h"

namespace towline::test {
namespace {

class HandOver : public TransportTest {
 protected:
  // A worker that accepts whoever is handed to it.
  struct Core {
    explicit Core(Worker& worker)
        : worker(worker), listener(Must(worker.Listen([this](ConnectionRequest request) {
            private_data.assign(request.private_data().begin(), request.private_data().end());
            endpoint = request.Accept();
          }))) {}

    Worker& worker;
    Listener listener;
    Buffer private_data;
    Endpoint endpoint;
  };

  static Listener Feeding(Worker& front, std::string_view port, const Listener& target) {
    return Must(front.Listen(port, [&target](ConnectionRequest request) {
      EXPECT_OK(request.HandTo(target));
      EXPECT_FALSE(request);
    }));
  }

  Worker& client = AddWorker();
  Worker& front = AddWorker();
};
TOWLINE_RUN_ON(Transports(), HandOver);

TEST_P(HandOver, EachCallerEndsUpWithTheWorkerThatWasChosenForIt) {
  std::array cores{Core(AddWorker()), Core(AddWorker())};
  const Listener port = Must(front.Listen(any_port(), [&](ConnectionRequest request) {
    EXPECT_OK(request.HandTo(cores.at(request.private_data().size() - 1).listener));
  }));
  for (const std::string_view name : {"a", "bb"}) {
    Core& core = cores.at(name.size() - 1);
    Endpoint endpoint = Must(client.Connect(port.host_port(), {.private_data = BytesOf(name)}));
    ASSERT_OK(Await(endpoint.Flush()));
    EXPECT_EQ(endpoint.peer(), core.worker.id());
    EXPECT_TRUE(SameBytes(core.private_data, BytesOf(name)));
    if (!Has("mixed")) EXPECT_EQ(endpoint.transport(), transport());
    ExpectTraffic(endpoint, core.endpoint, kRendezvousSize);
    ExpectTraffic(core.endpoint, endpoint);
  }
  EXPECT_EQ(front.counters().endpoints, 0);
}

TEST_P(HandOver, TheConnectionOutlivesTheWorkerThatTookIt) {
  Core core(AddWorker());
  const Listener port = Feeding(front, any_port(), core.listener);
  Endpoint endpoint = Must(client.Connect(port.host_port()));
  ASSERT_OK(Await(endpoint.Flush()));
  front = {};
  ExpectTraffic(endpoint, core.endpoint, kRendezvousSize);
  EXPECT_OK(Await(endpoint.Close()));
}

TEST_P(HandOver, TheSecondWorkerMayRejectTheCallerOrHandItOn) {
  const Listener last =
      Must(AddWorker().Listen([](ConnectionRequest request) { request.Reject("full"); }));
  const Listener second = Must(
      AddWorker().Listen([&last](ConnectionRequest request) { EXPECT_OK(request.HandTo(last)); }));
  const Listener port = Feeding(front, any_port(), second);
  Endpoint endpoint = Must(client.Connect(port.host_port()));
  const Completion outcome = Await(endpoint.Flush());
  EXPECT_FAILS(outcome, Code::kRejected);
  EXPECT_CONTAINS(outcome.status.message(), "full");
}

TEST_P(HandOver, AFailureLeavesTheRequestToBeAnswered) {
  Core stopped(AddWorker());
  stopped.worker.Shutdown();
  Endpoint accepted;
  Listener port;
  port = Must(front.Listen(any_port(), [&](ConnectionRequest request) {
    EXPECT_FAILS(request.HandTo(stopped.listener), Code::kAborted);
    EXPECT_FAILS(request.HandTo(port), Code::kInvalidArgument);
    EXPECT_FAILS(request.HandTo(Listener()), Code::kStaleHandle);
    accepted = request.Accept();
  }));
  Endpoint endpoint = Must(client.Connect(port.host_port()));
  ASSERT_OK(Await(endpoint.Flush()));
  ExpectTraffic(endpoint, accepted);
}

TEST_P(HandOver, ACallerThatIsHandedInACircleMeetsTheLimit) {
  Listener circle;
  circle = Must(front.Listen([&circle](ConnectionRequest request) {
    if (const Status status = request.HandTo(circle); !status.ok())
      request.Reject(status.ToString());
  }));
  const Listener port = Feeding(front, any_port(), circle);
  Endpoint endpoint = Must(client.Connect(port.host_port()));
  EXPECT_CONTAINS(Await(endpoint.Flush()).status.message(), "moved 8 times");
}

TEST_P(HandOver, ACallerComesBackIfItsWorkerIsShutDownMeanwhile) {
  Core doomed(AddWorker());
  Pause(doomed.worker);
  Endpoint accepted;
  const Listener port = Must(front.Listen(any_port(), [&](ConnectionRequest request) {
    if (!request.HandTo(doomed.listener).ok()) accepted = request.Accept();
    doomed.worker.Shutdown();
  }));
  Endpoint endpoint = Must(client.Connect(port.host_port()));
  ASSERT_OK(Await(endpoint.Flush()));
  ExpectTraffic(endpoint, accepted);
}

TEST_P(HandOver, ACallerGetsIntoNoWorkerWhoseSecretItLacks) {
  Quieten();
  Core core(AddWorker({.secret = "only-for-tests-of-the-second-worker"}));
  const Listener port = Feeding(front, any_port(), core.listener);
  Endpoint endpoint = Must(client.Connect(port.host_port()));
  EXPECT_FAILS(Await(endpoint.Flush()), Code::kAuthentication);
  EXPECT_FALSE(core.endpoint);
  EXPECT_EQ(core.worker.counters().secret_mismatches, 1);
}

}  // namespace
}  // namespace towline::test
