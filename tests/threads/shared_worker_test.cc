// Many threads on one worker.
#include <poll.h>

#include <latch>
#include <mutex>

#include "core/handles/worker_lock.h"
#include "threads/thread_test.h"

namespace towline::test {
namespace {

// Nobody drives `shared` unless a test does. The peer runs by itself.
class SharedWorker : public ThreadTest {
 protected:
  // Has another thread run `shared` into a callback, and stay in it.
  class Blocked {
   public:
    auto Callback() {
      return [this](auto&&...) {
        inside_.count_down();
        leave_.wait();
        returned_ = true;
      };
    }
    void Enter(Worker& worker) {
      thread_ = std::jthread([&worker, this] {
        while (!inside_.try_wait()) worker.Wait(10ms);
      });
      AwaitEntry();
    }
    void AwaitEntry() { inside_.wait(); }
    void Leave() { leave_.count_down(); }
    // Whether `take_back` has waited for the callback.
    bool IsAwaitedBy(const std::function<void()>& take_back) {
      const std::jthread later([this] {
        LetOthersFallAsleep();
        Leave();
      });
      take_back();
      return returned_;
    }

   private:
    std::latch inside_{1};
    std::latch leave_{1};
    std::atomic<bool> returned_ = false;
    std::jthread thread_;
  };

  Worker& shared = AddWorker({.spin = 0s, .shared = true});
  Worker& peer = AddWorker({.shared = true, .progress_thread = true});
  Link link = Connect(peer, shared);
  Endpoint& to_peer = link.server;
  Endpoint& to_shared = link.client;
};
TOWLINE_RUN_ON(ThreadTransports(), SharedWorker);

TEST_P(SharedWorker, EachThreadWakesForItsOwnRequestWhileTheOthersSleep) {
  constexpr Tag kThreads = 16;
  std::vector<std::future<Completion>> waits;
  for (Tag tag = 0; tag < kThreads; ++tag) {
    waits.push_back(
        Async([this, tag] { return to_peer.Receive(tag).WithTimeout(kPatience).Wait(); }));
    if (tag == 0) LetOthersFallAsleep();
  }
  // The first thread polls for all. It leaves half way, and another must take over.
  for (Tag turn = 0; turn < kThreads; ++turn) {
    const Tag tag = (turn + (kThreads / 2)) % kThreads;
    ASSERT_OK(to_shared.Send(tag).Wait());
    EXPECT_OK(waits[tag].get());
  }
}

TEST_P(SharedWorker, AThreadThatSleepsTakesUpWhatOthersStart) {
  auto sleeper = Async([this] { return to_peer.Receive(0).WithTimeout(kPatience).Wait(); });
  LetOthersFallAsleep();
  const Request timed = to_peer.Receive(1).WithTimeout(1ms);
  Eventually([&] { return timed.done(); });

  LetOthersFallAsleep();
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(data.size());
  const Request send = to_peer.Send(2, data);
  EXPECT_OK(to_shared.Receive(2, buffer).WithTimeout(kPatience).Wait());
  EXPECT_TRUE(SameBytes(buffer, data));

  LetOthersFallAsleep();
  shared.Post([this] { EXPECT_OK(to_shared.Send(0).Wait()); });
  EXPECT_OK(sleeper.get());
}

TEST_P(SharedWorker, AnotherThreadEndsAWaitByCancelWakeShutdownOrDestruction) {
  const auto end_waits = [this](const std::function<void(Request&)>& end, Code expected) {
    std::array requests{shared.Receive(1), shared.Receive(1), shared.Receive(1)};
    std::vector<std::future<Completion>> waits;
    waits.reserve(requests.size());
    for (Request& request : requests) waits.push_back(Async([&request] { return request.Wait(); }));
    LetOthersFallAsleep();
    for (Request& request : requests) end(request);
    for (auto& wait : waits) EXPECT_FAILS(wait.get(), expected);
  };
  end_waits([](Request& request) { request.Cancel(); }, Code::kCancelled);

  Request pending = shared.Receive(2);
  std::array woken{Async([&] { return pending.WaitFor(kForever); }),
                   Async([&] { return pending.WaitFor(kForever); })};
  shared.Wake();
  for (auto& wait : woken) EXPECT_FALSE(wait.get());
  ASSERT_OK(to_shared.Send(2).Wait());
  EXPECT_OK(pending.Wait());

  end_waits([this](Request&) { shared = {}; }, Code::kAborted);
}

TEST_P(SharedWorker, AShutdownEndsEveryLoopOfWaits) {
  std::vector<std::jthread> loops(3);
  std::atomic<std::size_t> ended = 0;
  for (std::jthread& loop : loops) {
    loop = std::jthread([&] {
      while (shared.Wait()) {
      }
      ++ended;
    });
  }
  LetOthersFallAsleep();
  shared.Shutdown();
  Eventually([&] { return ended == loops.size(); });
}

TEST_P(SharedWorker, NoThreadSleepsThroughWhatAnotherHasDoneForIt) {
  constexpr int kRounds = 300;
  constexpr Tag kThreads = 4;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (Tag tag = 0; tag < kThreads; ++tag) {
    threads.emplace_back([this, tag] {
      for (int round = 0; round < kRounds; ++round) {
        std::atomic<bool> called = false;
        to_peer.Receive(tag).OnComplete([&called](const Completion&) { called = true; });
        ASSERT_OK(to_shared.Send(tag).Wait());
        while (!called) ASSERT_TRUE(shared.Wait(kPatience));
      }
    });
  }
}

TEST_P(SharedWorker, ItsDescriptorTellsOfWhatOtherThreadsHaveDone) {
  auto other = Async([this] { return to_peer.Receive(0).WithTimeout(kPatience).Wait(); });
  for (int round = 0; round < 200; ++round) {
    const Request receive = to_peer.Receive(1);
    ASSERT_OK(to_shared.Send(1).Wait());
    pollfd work{.fd = shared.fd(), .events = POLLIN, .revents = 0};
    for (; !receive.done(); shared.Progress()) {
      if (shared.Arm()) ASSERT_EQ(poll(&work, 1, 120'000), 1);
    }
  }
  ASSERT_OK(to_shared.Send(0).Wait());
  EXPECT_OK(other.get());
}

TEST_P(SharedWorker, ACallbackThatBlocksStopsNoTrafficButEveryOtherCallback) {
  Blocked blocked;
  shared.Post(blocked.Callback());
  blocked.Enter(shared);
  std::atomic<bool> second_ran = false;
  shared.Post([&second_ran] { second_ran = true; });

  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(data.size());
  const Request receive = to_shared.Receive(1, buffer);
  EXPECT_OK(to_peer.Send(1, data).WithTimeout(kPatience).Wait());
  EXPECT_FALSE(second_ran);
  blocked.Leave();
  while (!second_ran) ASSERT_TRUE(shared.Wait(kPatience));
}

TEST_P(SharedWorker, TakingBackACallbackWaitsUntilItHasReturned) {
  {
    Blocked blocked;
    Request request = shared.Receive(1).WithTimeout(0s);
    request.OnComplete(blocked.Callback());
    blocked.Enter(shared);
    shared.OnActiveMessage(1, {});  // That is another callback.
    EXPECT_TRUE(blocked.IsAwaitedBy([&] { request.OnComplete({}); }));
  }
  {
    Blocked blocked;
    shared.OnActiveMessage(1, blocked.Callback());
    ASSERT_OK(to_shared.SendActiveMessage(1, {}).Wait());
    blocked.Enter(shared);
    EXPECT_TRUE(blocked.IsAwaitedBy([&] { shared.OnActiveMessage(1, {}); }));
  }
  {
    Blocked blocked;
    Listener listener = Must(shared.Listen(any_port(), blocked.Callback()));
    const Endpoint caller = Must(peer.Connect(listener.host_port()));
    blocked.Enter(shared);
    EXPECT_TRUE(blocked.IsAwaitedBy([&] { listener = {}; }));
  }
  {
    Blocked blocked;
    to_peer.OnEnd(blocked.Callback());
    to_peer.Abort();
    blocked.Enter(shared);
    EXPECT_TRUE(blocked.IsAwaitedBy([&] { to_peer.OnEnd({}); }));
  }
  Blocked blocked;
  Request pending = shared.Receive(1);
  shared.Post(blocked.Callback());
  shared.Post([] { ADD_FAILURE() << "a callback that was still owed has run"; });
  auto driver = Async([&] { return pending.Wait(); });
  blocked.AwaitEntry();
  EXPECT_TRUE(blocked.IsAwaitedBy([&] { shared = {}; }));
  EXPECT_FAILS(driver.get(), Code::kAborted);
}

// As Python's interpreter lock is taken by whatever touches one of its objects.
TEST_P(SharedWorker, TheApplicationsDestructorsAndSinkMayTakeALockThatCallersHold) {
  std::recursive_mutex applications;
  const auto locks_when_destroyed = [&] {
    return std::shared_ptr<void>(nullptr, [&](void*) { const std::lock_guard lock(applications); });
  };
  int lines = 0;
  Worker worker = Must(Worker::Create({.transports = "tcp",
                                       .devices = "lo",
                                       .log = LogLevel::kDebug,
                                       .log_sink =
                                           [&](LogLevel, std::string_view) {
                                             const std::lock_guard lock(applications);
                                             ++lines;
                                           },
                                       .shared = true}));
  std::atomic<bool> stop = false;
  {
    const std::jthread holder([&] {
      while (!stop) {
        const std::unique_lock lock(applications);
        worker.counters();
      }
    });
    for (int round = 0; round < 200; ++round) {
      Request request = worker.Receive(1);
      request.OnComplete([kept = locks_when_destroyed()](const Completion&) {});
      request.OnComplete({});
      request.Cancel();
      worker.OnActiveMessage(1, [kept = locks_when_destroyed()](Message) {});
    }
    stop = true;
  }
  worker = {};
  EXPECT_GE(lines, 200);
}

TEST_P(SharedWorker, ACallbackOnTheProgressThreadMayDestroyEverything) {
  std::atomic<bool> destroyed = false;
  std::latch go(1);
  peer.Post([&] {
    go.wait();
    to_shared = {};
    peer = {};
    destroyed = true;
  });
  go.count_down();
  Eventually([&] { return destroyed.load(); });
  EXPECT_FAILS(to_peer.Receive(1).WithTimeout(kPatience).Wait(), Code::kPeerAborted);
}

TEST_P(SharedWorker, OnePortFeedsAWorkerOnEachThread) {
  constexpr std::size_t kCores = 3;
  constexpr std::size_t kCallersEach = 5;
  std::array<std::vector<Endpoint>, kCores> accepted;
  std::vector<Worker*> cores;
  std::vector<Listener> inboxes;
  for (std::size_t core = 0; core < kCores; ++core) {
    cores.push_back(&AddWorker({.shared = core == 0, .progress_thread = core == 1}));
    inboxes.push_back(
        Must(cores.back()->Listen([&mine = accepted[core]](ConnectionRequest request) {
          mine.push_back(request.Accept());
        })));
  }
  const Listener port =
      Must(peer.Listen(any_port(), [&, next = std::size_t{0}](ConnectionRequest request) mutable {
        EXPECT_OK(request.HandTo(inboxes[next++ % kCores]));
      }));
  std::vector<std::jthread> threads;
  threads.reserve(kCores);
  for (Worker* core : cores) {
    threads.emplace_back([core](const std::stop_token& stop) {
      const std::stop_callback wake(stop, [core] { core->Wake(); });
      while (!stop.stop_requested()) core->Wait();
    });
  }
  std::map<WorkerId, std::size_t> callers;
  for (std::size_t i = 0; i < kCores * kCallersEach; ++i) {
    Endpoint endpoint = Must(shared.Connect(port.host_port()));
    ASSERT_OK(endpoint.Flush().Wait());
    EXPECT_EQ(endpoint.transport(), transport());
    ++callers[endpoint.peer()];
  }
  for (const Worker* core : cores) EXPECT_EQ(callers[core->id()], kCallersEach);
}

TEST_P(SharedWorker, TwoThreadsInAWorkerThatIsNotSharedAreToldWhatToDo) {
  if (!core::kChecksThreads) GTEST_SKIP() << "only a debug build checks this";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  Worker& alone = AddWorker();
  alone.Post([&alone] { std::jthread([&alone] { alone.Receive(1).Cancel(); }); });
  EXPECT_DEATH(alone.Progress(), "two threads are using worker .* WorkerOptions::shared");
}

}  // namespace
}  // namespace towline::test
