// Peers that are real processes: they die, stop, fork and take signals (G6, G8).
#include "support/process.h"

#include <fcntl.h>
#include <sys/time.h>

#include <csignal>
#include <filesystem>

#include "support/testbed.h"

namespace towline::test {
namespace {

class Processes : public TransportTest {
 protected:
  // Runs `body` in a child that has connected to this process. Sets `peer` to our end.
  std::unique_ptr<Child> Spawn(const std::function<void(Endpoint&, const Line&)>& body) {
    peer = {};
    auto child = std::make_unique<Child>([&](const Line& parent) {
      Endpoint endpoint =
          Must(AddWorker({.peer_timeout = kPeerTimeout}).Connect(listener.host_port()));
      ASSERT_OK(endpoint.Flush().Wait());
      parent.Say("connected");
      body(endpoint, parent);
    });
    RunUntil([&child] { return child->has_news(); });
    child->Hear();
    return child;
  }

  static void EchoUntilClosed(Endpoint& parent, const Line&) {
    Buffer buffer(kHugeSize);
    while (true) {
      const Completion received = parent.Receive(1, buffer).Wait();
      if (received.status.code() == Code::kPeerClosed) break;
      ASSERT_OK(received);
      ASSERT_OK(parent.Send(2, Bytes(buffer).first(received.envelope.length)).Wait());
    }
    EXPECT_OK(parent.Close().Wait());
  }

  void ExpectEcho(std::size_t size) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    Request send = peer.Send(1, data);
    EXPECT_OK(peer.Receive(2, buffer).WithTimeout(120s).Wait());
    EXPECT_TRUE(SameBytes(buffer, data));
  }

  // Elsewhere the peer's kernel or adapter shows it.
  bool LifeIsShownByAThread() const { return transport() == "ud" || transport() == "dc"; }

  void ExpectCleanEnd(Child& child) {
    EXPECT_OK(Await(peer.Close()));
    EXPECT_EQ(child.Join(), "exit 0");
  }

  static constexpr Duration kPeerTimeout = 3s;

  Worker& worker = AddWorker({.peer_timeout = kPeerTimeout});
  Endpoint peer;
  Listener listener = Must(
      worker.Listen(any_port(), [this](ConnectionRequest request) { peer = request.Accept(); }));
};
TOWLINE_RUN_ON(ProcessTransports(), Processes);

// Its last frame confirms our messages, and is written in the Progress that completes its Close.
TEST_P(Processes, APeerThatExitsStraightAfterItsCloseLeavesOursToSucceed) {
  if (lossy()) GTEST_SKIP() << "nobody is left to repeat that frame if it is lost";
  for (int round = 0; round < 5; ++round) {
    const auto child = Spawn([](Endpoint& parent, const Line&) {
      ASSERT_OK(parent.Receive(1).Wait());
      _exit(parent.Close().Wait().ok() ? 0 : 1);
    });
    ASSERT_OK(Await(peer.Send(1)));
    RunUntil([this] { return !peer.status().ok(); });
    ExpectCleanEnd(*child);
  }
}

TEST_P(Processes, AKilledPeerWakesASleepingWorkerWithTheCause) {
  const auto child = Spawn([](Endpoint& parent, const Line&) {
    ASSERT_OK(parent.Receive(1).Wait());
    raise(SIGKILL);
  });
  Request send = peer.Send(1);
  const Completion received = peer.Receive(1).WithTimeout(120s).Wait();
  EXPECT_FAILS(received, Code::kPeerLost);
  EXPECT_EQ(received.status.transport(), transport());
  EXPECT_EQ(received.status.system_error() == ETIMEDOUT, LifeIsShownByAThread());
}

TEST_P(Processes, ASenderKilledAtEachStepOfARendezvousCostsNothing) {
  enum class Step : std::uint8_t { kConnected, kOffered, kAccepted, kStreaming };
  Must(worker.Advertise());  // Or its first endpoint would open that acceptor, for further lanes.
  const Resources baseline = Resources::OfThisProcess();
  for (const Step step : {Step::kConnected, Step::kOffered, Step::kAccepted, Step::kStreaming}) {
    SCOPED_TRACE(static_cast<int>(step));
    const auto child = Spawn([step](Endpoint& parent, const Line& line) {
      const Buffer data = Pattern(kHugeSize);
      Request send = step == Step::kConnected ? Request() : parent.Send(1, data);
      // Only its progress would repeat an offer that is lost.
      if (step == Step::kStreaming || (send && lossy())) EXPECT_FALSE(send.Wait().ok());
      line.Hear();
    });
    Buffer buffer(kHugeSize);
    Request receive;
    if (step >= Step::kOffered) RunUntil([this] { return peer.Probe(1).ok(); });
    if (step >= Step::kAccepted) receive = peer.Receive(1, buffer);
    if (step == Step::kStreaming) RunUntil([&buffer] { return buffer.front() != std::byte{0}; });
    child->Kill();

    if (!receive) receive = peer.Receive(1, buffer);
    EXPECT_FAILS(Await(receive), Code::kPeerLost);
    EXPECT_EQ(worker.counters().pending_operations, 0);
    EXPECT_EQ(worker.counters().held_bytes, 0);
  }
  EXPECT_EQ(Resources::OfThisProcess(), baseline);

  const auto child = Spawn(EchoUntilClosed);
  ExpectEcho(kRendezvousSize);
  ExpectCleanEnd(*child);
}

TEST_P(Processes, WritingToAKilledReceiverRaisesNoSignal) {
  const auto child = Spawn(EchoUntilClosed);
  ExpectEcho(kEagerSize);
  child->Kill();
  // With no progress between them, these meet the dead peer before anything has told us.
  const Buffer data(32 * kKiB);
  std::vector<Request> sends(20);
  for (Request& send : sends) {
    send = peer.Send(1, data, {.mode = SendMode::kSynchronous});
    Stall(1ms);
  }
  for (Request& send : sends) EXPECT_FAILS(Await(send), Code::kPeerLost);
  EXPECT_FAILS(Await(peer.Close()), Code::kPeerLost, Delivery::kUnknown);
}

TEST_P(Processes, APeerThatStandsStillIsNotDeadEvenWithItsBuffersFull) {
  const auto child = Spawn([](Endpoint& parent, const Line& line) {
    Buffer buffer(kHugeSize);
    ASSERT_OK(parent.Receive(2).Wait());
    Request receive = parent.Receive(1, buffer);
    // So the offer's acceptance has arrived too. While it stands still, it repeats no lost packet.
    ASSERT_OK(parent.Send(2, Bytes(), {.mode = SendMode::kConfirmed}).Wait());
    line.Hear();
    EXPECT_OK(receive.Wait());
    EXPECT_TRUE(SameBytes(buffer, Pattern(kHugeSize)));
    EXPECT_OK(parent.Close().Wait());
  });
  const Buffer data = Pattern(kHugeSize);
  Request send = peer.Send(1, data);
  Request offered = peer.Send(2);
  ASSERT_OK(Await(peer.Receive(2)));
  if (!LifeIsShownByAThread()) child->Stop();
  RunFor(kPeerTimeout + 1s);
  EXPECT_OK(peer.status());
  EXPECT_FALSE(send.done());

  child->Continue();
  child->Say("go on");
  EXPECT_OK(Await(send));
  ExpectCleanEnd(*child);
}

TEST_P(Processes, AStoppedPeerEitherStaysOrIsLostOnBothSidesWithTheCause) {
  const auto child = Spawn([this](Endpoint& parent, const Line&) {
    const Completion received = parent.Receive(1).Wait();
    EXPECT_FAILS(received, LifeIsShownByAThread() ? Code::kPeerLost : Code::kPeerAborted);
  });
  child->Stop();
  if (LifeIsShownByAThread()) {
    EXPECT_FAILS(Await(peer.Receive(1)), Code::kPeerLost);
    EXPECT_CONTAINS(peer.status().message(), "no sign of life");
  } else {
    RunFor(kPeerTimeout + 1s);
    EXPECT_OK(peer.status());
    peer.Abort();
  }
  child->Continue();
  RunUntil([&child] { return child->has_news(); });
  EXPECT_EQ(child->Join(), "exit 0");
}

TEST_P(Processes, AForkedChildsDestructorsLeaveTheParentUnharmed) {
  const auto echo = Spawn(EchoUntilClosed);
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(kRendezvousSize);
  Request send = peer.Send(1, data);
  Request receive = peer.Receive(2, buffer);

  Child forked([&](const Line&) {
    send = {};
    receive = {};
    peer = {};
    listener = {};
    worker = {};
    Testbed own(GetParam());
    Link link = own.Connect(own.AddWorker(), own.AddWorker());
    EXPECT_OK(own.Await(link.client.Close()));
  });
  EXPECT_EQ(forked.Join(), "exit 0");

  EXPECT_OK(Await(receive));
  EXPECT_TRUE(SameBytes(buffer, data));
  ExpectCleanEnd(*echo);
}

TEST_P(Processes, ExecInheritsNoDescriptor) {
  const auto inheritable = [] {
    int count = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      count += fcntl(std::stoi(entry.path().filename()), F_GETFD) == 0 ? 1 : 0;
    }
    return count;
  };
  const int before = inheritable();
  Worker& other = AddWorker();
  const Link link = Connect(worker, other);
  Endpoint by_address = Must(worker.Connect(Must(other.Advertise())));
  ASSERT_OK(Await(by_address.Flush()));
  EXPECT_EQ(inheritable(), before);
}

TEST_P(Processes, AStormOfSignalsCausesNoErrorAndShortensNoDeadline) {
  Child stormy([this](const Line&) {
    struct sigaction action{};  // Without SA_RESTART.
    action.sa_handler = [](int) {};
    sigaction(SIGALRM, &action, nullptr);
    const itimerval every_millisecond{{0, 1000}, {0, 1000}};
    setitimer(ITIMER_REAL, &every_millisecond, nullptr);

    Endpoint parent = Must(AddWorker({.spin = 0s}).Connect(listener.host_port()));
    const Duration start = now();
    EXPECT_FAILS(parent.Receive(9).WithTimeout(100ms).Wait(), Code::kDeadline);
    EXPECT_GE(now() - start, 100ms);
    EchoUntilClosed(parent, {});
  });
  RunUntil([this] { return static_cast<bool>(peer); });
  for (int round = 0; round < 20; ++round) ExpectEcho(round % 2 == 0 ? kEagerSize : 2 * kMiB);
  ExpectCleanEnd(stormy);
}

}  // namespace
}  // namespace towline::test
