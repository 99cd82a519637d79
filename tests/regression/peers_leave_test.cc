// Peers leave in mid-conversation, and every survivor still learns why and exits (G1, G4, G5, G8).
#include <array>
#include <csignal>
#include <cstdlib>
#include <memory>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

enum class Departure : std::uint8_t { kClose, kAbort, kKill };

constexpr HandlerId kCall = 1;
constexpr Duration kExitTime = 2s;
constexpr Duration kPeerTimeout = 4s;  // On UD, nothing else tells of a death.

// Through the static destructors.
[[noreturn]] void Exit(int status) { std::exit(status); }  // NOLINT(*-mt-unsafe)

// An RPC worker in a process of its own. Each call carries four payloads and two tensors.
class Rank {
 public:
  explicit Rank(std::string_view transport) : bed_(transport) {
    for (const std::size_t size : {std::size_t{10}, std::size_t{0}, kKiB, 3 * kKiB,  //
                                   kRendezvousSize, 64 * kKiB}) {
      call_.push_back(Pattern(size, size));
    }
    worker_.OnActiveMessage(kCall, [this](Message message) { Receive(std::move(message)); });
  }

  Testbed& bed() { return bed_; }
  Listener& listener() { return listener_; }
  std::deque<Endpoint>& endpoints() { return endpoints_; }
  int calls_received() const { return calls_received_; }

  Endpoint& Connect(const std::string& address) { return Keep(Must(worker_.Connect(address))); }

  Request Call(Endpoint& to) {
    const std::vector<Bytes> segments(call_.begin(), call_.end());
    return to.SendActiveMessage(kCall, BytesOf("call"), segments, {.mode = SendMode::kSynchronous});
  }

  // One call after another, until one fails.
  void KeepCalling(Endpoint& to) {
    Track(Call(to), [this, &to](const Completion& sent) {
      if (sent.ok()) return KeepCalling(to);
      EXPECT_NE(sent.status.delivery(), Delivery::kNotApplicable);
    });
  }

  void Drain() {
    bed_.RunUntil([this] { return worker_.counters().endpoints == 0 && posted_ == completed_; });
    bed_.RunUntilQuiet();
    EXPECT_EQ(posted_, completed_);
    EXPECT_EQ(handlers_run_, endpoints_.size());
    EXPECT_EQ(worker_.counters().pending_operations, 0);
  }

 private:
  void Track(Request request, Callback<const Completion&> then) {
    ++posted_;
    request.OnComplete([this, then = std::move(then)](const Completion& done) mutable {
      ++completed_;
      then(done);
    });
  }

  Endpoint& Keep(Endpoint fresh) {
    Endpoint& endpoint = endpoints_.emplace_back(std::move(fresh));
    endpoint.OnEnd([this, &endpoint](const Status& ending) {
      ++handlers_run_;
      Track(Call(endpoint), [code = ending.code()](const Completion& sent) {
        EXPECT_FAILS(sent, code, Delivery::kNotDelivered);
      });
    });
    return endpoint;
  }

  void Receive(Message message) {
    auto parts = std::make_unique<std::vector<Buffer>>();
    for (const std::uint64_t size : message.segment_sizes()) parts->emplace_back(size);
    Request receive = message.Receive(std::vector<MutableBytes>(parts->begin(), parts->end()));
    Track(std::move(receive), [this, parts = std::move(parts)](const Completion& received) {
      if (!received.ok()) return;
      EXPECT_TRUE(*parts == call_);
      ++calls_received_;
    });
  }

  std::vector<Buffer> call_;
  Testbed bed_;
  Worker& worker_ = bed_.AddWorker({.peer_timeout = kPeerTimeout});
  std::deque<Endpoint> endpoints_;
  Listener listener_ = Must(worker_.Listen(
      bed_.any_port(), [this](ConnectionRequest request) { Keep(request.Accept()); }));
  int posted_ = 0;
  int completed_ = 0;
  std::size_t handlers_run_ = 0;
  int calls_received_ = 0;
};

class PeersLeave : public testing::TestWithParam<std::string_view> {
 protected:
  // A rank says its address, hears that of the next in the ring, and plays its part.
  static std::unique_ptr<Child> Launch(
      const std::function<void(Rank&, const std::string& next, const Line& test)>& part) {
    return std::make_unique<Child>([&part](const Line& test) {
      const Resources baseline = Resources::OfThisProcess();
      {
        Rank rank(GetParam());
        test.Say(rank.listener().host_port());
        part(rank, test.Hear(), test);
      }
      EXPECT_EQ(Resources::OfThisProcess(), baseline);
      test.Say("exiting");
      Exit(HasFailure() ? 1 : 0);
    });
  }

  // Ranks 1 and 3 call the next, are called back, and leave in the middle of that.
  static void Leave(Departure departure, Rank& rank, const std::string& next, const Line& test) {
    Endpoint& survivor = rank.Connect(next);
    EXPECT_OK(rank.bed().Await(rank.Call(survivor)));
    rank.bed().RunUntil([&rank] { return rank.calls_received() >= 2; });
    test.Say("ready");
    test.Hear();  // No progress meanwhile, so a new caller stays in the backlog.

    if (departure == Departure::kKill) raise(SIGKILL);
    rank.listener() = {};
    if (departure == Departure::kAbort) survivor.Abort();
    if (departure == Departure::kClose) EXPECT_OK(rank.bed().Await(survivor.Close()));
    rank.Drain();
  }

  // Ranks 0 and 2 keep calling both neighbours.
  static void Survive(Departure departure, Rank& rank, const std::string& next, const Line& test) {
    rank.bed().RunUntil([&rank] { return rank.calls_received() == 1; });
    Endpoint& previous = rank.endpoints().front();
    rank.KeepCalling(previous);
    rank.bed().RunUntil([&test] { return test.has_news(); });
    test.Hear();
    Endpoint& late = rank.Connect(next);
    rank.KeepCalling(late);
    rank.bed().RunFor(10ms);
    test.Say("connecting");
    rank.Drain();

    EXPECT_FAILS(late.status(), Code::kRefused);
    const Code code = previous.status().code();
    switch (departure) {
      case Departure::kClose: EXPECT_EQ(code, Code::kPeerClosed); break;
      case Departure::kAbort: EXPECT_EQ(code, Code::kPeerAborted); break;
      case Departure::kKill: EXPECT_EQ(code, Code::kPeerLost); break;
    }
  }

  static void RunRing(Departure departure) {
    std::array<std::unique_ptr<Child>, 4> ranks;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      ranks[i] = Launch(std::bind_front(i % 2 == 1 ? Leave : Survive, departure));
    }
    for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i]->Say(ranks[(i + 1) % 4]->Hear());
    const auto expect_exit = [](Child& rank) {
      EXPECT_EQ(rank.Hear(), "exiting");
      EXPECT_EQ(rank.Join(kExitTime), "exit 0");
    };

    for (const std::size_t leaver : {1U, 3U}) ranks[leaver]->Hear();
    ranks[2]->Say("connect into the backlog");
    ranks[2]->Hear();
    for (const std::size_t leaver : {1U, 3U}) {
      ranks[leaver]->Say("leave");
      if (departure == Departure::kKill) {
        EXPECT_EQ(ranks[leaver]->Join(), "signal 9");
      } else {
        expect_exit(*ranks[leaver]);
      }
    }
    ranks[0]->Say("connect to what is gone");
    ranks[0]->Hear();
    for (const std::size_t survivor : {0U, 2U}) expect_exit(*ranks[survivor]);
  }

  // The child has a worker with a call in flight when `leave` makes it exit.
  static void ExpectExitWithLiveWorker(const std::function<void(Worker&, Endpoint&)>& leave) {
    Rank survivor(GetParam());
    Child child([&](const Line& test) {
      Worker worker = Must(Worker::Create({.transports = std::string(GetParam())}));
      Endpoint endpoint = Must(worker.Connect(survivor.listener().host_port()));
      const Buffer data(kRendezvousSize);
      ASSERT_OK(endpoint.Flush().Wait());
      const Request unreceived = endpoint.Send(1, data);
      test.Say("exiting");
      leave(worker, endpoint);
      ADD_FAILURE() << "it did not exit";
    });
    survivor.bed().RunUntil([&child] { return child.has_news(); });
    survivor.KeepCalling(survivor.endpoints().at(0));
    EXPECT_EQ(child.Join(kExitTime), "exit 0");
    survivor.Drain();
    const Code code = survivor.endpoints().front().status().code();
    EXPECT_TRUE(code == Code::kPeerLost || code == Code::kPeerAborted) << code;
  }
};
TOWLINE_RUN_ON(ProcessTransports(), PeersLeave);

TEST_P(PeersLeave, ByClosing) { RunRing(Departure::kClose); }
TEST_P(PeersLeave, ByAborting) { RunRing(Departure::kAbort); }
TEST_P(PeersLeave, ByBeingKilled) { RunRing(Departure::kKill); }

TEST_P(PeersLeave, ByDyingAfterExecutingACallWhichIsThenNotCalledUndelivered) {
  Testbed bed(GetParam());
  Child callee([](const Line& test) {
    Testbed own(GetParam());
    Worker& worker = own.AddWorker();
    Endpoint caller;
    const Listener listener = Must(worker.Listen(
        own.any_port(), [&caller](ConnectionRequest request) { caller = request.Accept(); }));
    worker.OnActiveMessage(kCall, [](const Message&) { raise(SIGKILL); });
    test.Say(listener.host_port());
    own.RunUntil([] { return false; });
  });
  Endpoint endpoint = Must(bed.AddWorker({.peer_timeout = kPeerTimeout}).Connect(callee.Hear()));
  ASSERT_OK(bed.Await(endpoint.Flush()));
  Request executed = endpoint.SendActiveMessage(kCall, {}, {}, {.mode = SendMode::kSynchronous});
  EXPECT_EQ(callee.Join(), "signal 9");

  // With no progress, nothing has told us yet. On TCP the second of these meets a broken pipe.
  std::array<Request, 3> late;
  for (Request& call : late) {
    call = endpoint.SendActiveMessage(kCall, {}, {}, {.mode = SendMode::kSynchronous});
    bed.Stall(1ms);
  }
  EXPECT_FAILS(bed.Await(executed), Code::kPeerLost, Delivery::kUnknown);
  for (Request& call : late) EXPECT_FAILS(bed.Await(call), Code::kPeerLost);
}

TEST_P(PeersLeave, ByExitWhileAWorkerIsLive) {
  ExpectExitWithLiveWorker([](Worker&, Endpoint&) { Exit(0); });
}

TEST_P(PeersLeave, ByExitWithAWorkerInAStaticObject) {
  ExpectExitWithLiveWorker([](Worker& worker, Endpoint& endpoint) {
    static const Endpoint kDestroyedLast = std::move(endpoint);
    static const Worker kDestroyedFirst = std::move(worker);
    Exit(0);
  });
}

TEST_P(PeersLeave, ByExitFromACallbackOfAStaticWorker) {
  ExpectExitWithLiveWorker([](Worker& worker, Endpoint& endpoint) {
    static Worker running = std::move(worker);
    endpoint.Send(2).OnComplete([](const Completion&) { Exit(0); });
    while (running.Wait()) {
    }
  });
}

}  // namespace
}  // namespace towline::test
