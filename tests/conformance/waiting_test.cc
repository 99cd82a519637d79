// Sleeping and waking: the blocking wait, the pollable descriptor, and other threads.
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "support/testbed.h"

namespace towline::test {
namespace {

class Waiting : public TransportTest {
 protected:
  static bool Readable(const Worker& worker, std::chrono::milliseconds timeout) {
    pollfd entry{.fd = worker.fd(), .events = POLLIN, .revents = 0};
    return poll(&entry, 1, static_cast<int>(timeout.count())) == 1;
  }

  // Like a foreign event loop. A lost wake-up shows as a poll that times out.
  static void LoopUntilDone(Worker& worker, const Request& request) {
    while (!request.done()) {
      if (worker.Progress() || !worker.Arm()) continue;
      ASSERT_TRUE(Readable(worker, 60s));
    }
  }

  // Neither spins, so every wait goes through the sleep that is being tested.
  Worker& alice = AddWorker({.spin = 0s});
  Worker& bob = AddWorker({.spin = 0s});
  Link link = Connect(alice, bob);
};
TOWLINE_RUN_ON(ProcessTransports(), Waiting);

TEST_P(Waiting, WaitReturnsFalseOnlyAfterItsTimeout) {
  RunUntilQuiet();
  const Duration start = now();
  while (alice.Wait(20ms)) {
  }
  EXPECT_GE(now() - start, 20ms);
}

TEST_P(Waiting, ASleepingWorkerStaysAsleep) {
  const auto sleeps = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  };
  RunUntilQuiet();
  const auto before = sleeps();
  EXPECT_FAILS(link.client.Receive(1).WithTimeout(300ms).Wait(), Code::kDeadline);
  // None would mean that it spun, and many that it polled.
  EXPECT_GE(sleeps() - before, 1);
  EXPECT_LE(sleeps() - before, 10);
}

TEST_P(Waiting, AForeignLoopIsToldToSpinForAsLongAsTheSettingSays) {
  EXPECT_EQ(alice.SpinTime(), 0s);
  // A progress thread may have found the CPU busy already, and then the worker backs off.
  const Duration spin = AddWorker({.spin = 3ms}).SpinTime();
  EXPECT_TRUE(spin == 3ms || (spin == 0s && Has("thread"))) << FormatDuration(spin);
  EXPECT_EQ(Worker().SpinTime(), 0s);
}

TEST_P(Waiting, TheDescriptorIsQuietWhenIdleAndCoversTimers) {
  RunUntilQuiet();
  RunUntil([this] { return alice.Arm(); });
  EXPECT_FALSE(Readable(alice, 20ms));

  Request receive = link.client.Receive(1).WithTimeout(10ms);
  LoopUntilDone(alice, receive);
  EXPECT_FAILS(receive.Wait(), Code::kDeadline);
}

TEST_P(Waiting, AMessageIsNoticedWhereverItArrivesBetweenProgressArmAndPoll) {
  for (const bool before_arm : {true, false}) {
    Request receive = link.client.Receive(1);
    RunUntilQuiet();
    bool armed = false;
    if (!before_arm) RunUntil([&] { return armed = alice.Arm(); });
    ASSERT_OK(link.server.Send(1).Wait());
    if (before_arm) armed = alice.Arm();
    EXPECT_TRUE(!armed || Readable(alice, 60s));
    EXPECT_OK(Await(receive));
  }
}

TEST_P(Waiting, NoWakeUpIsLostBetweenTwoThreads) {
  constexpr int kRounds = 500;
  const std::jthread echo([this] {
    Buffer buffer(4 * kMiB);
    for (int round = 0; round < kRounds; ++round) {
      const Completion received = link.server.Receive(1, buffer).WithTimeout(60s).Wait();
      ASSERT_OK(received);
      ASSERT_OK(link.server.Send(2, Bytes(buffer).first(received.envelope.length)).Wait());
    }
  });
  for (int round = 0; round < kRounds; ++round) {
    const Buffer data = Pattern(round % 100 == 0 ? 4 * kMiB : kEagerSize);
    Buffer buffer(data.size());
    const Request send = link.client.Send(1, data);
    const Request receive = link.client.Receive(2, buffer);
    ASSERT_NO_FATAL_FAILURE(LoopUntilDone(alice, receive));
    ASSERT_TRUE(SameBytes(buffer, data));
  }
}

TEST_P(Waiting, TasksPostedByManyThreadsRunOnTheWorkersThreadInOrder) {
  constexpr int kTasks = 2000;
  const std::thread::id here = std::this_thread::get_id();
  std::vector<int> counts(4);
  std::vector<std::jthread> posters;
  posters.reserve(counts.size());
  for (int& count : counts) {
    posters.emplace_back([this, here, &count] {
      for (int task = 0; task < kTasks; ++task) {
        alice.Post([here, task, &count] {
          EXPECT_EQ(std::this_thread::get_id(), here);
          EXPECT_EQ(count++, task);
        });
      }
    });
  }
  while (std::ranges::min(counts) < kTasks) ASSERT_TRUE(alice.Wait(60s));
}

TEST_P(Waiting, WaitForLeavesTheOperationAndABacklogOfCallbacksForLater) {
  Request receive = link.client.Receive(1);
  EXPECT_FALSE(receive.WaitFor(1ms));
  std::vector<int> calls;
  for (int task = 0; task < 100; ++task) {
    alice.Post([&, task] {
      calls.push_back(task);
      if (task == 9) alice.Wake();
    });
  }
  EXPECT_FALSE(receive.WaitFor(kForever));
  EXPECT_EQ(calls.size(), 10);
  alice.Progress();
  EXPECT_EQ(calls.size(), 100);
  EXPECT_TRUE(std::ranges::is_sorted(calls));
  ASSERT_OK(link.server.Send(1).Wait());
  EXPECT_OK(Await(receive));
}

TEST_P(Waiting, WakeEndsTheCurrentOrTheNextWait) {
  RunUntilQuiet();
  alice.Wake();
  alice.Progress();
  EXPECT_TRUE(alice.Wait(0s));

  std::atomic<bool> stop = false;
  const std::jthread waker([this, &stop] {
    std::this_thread::sleep_for(10ms);
    stop = true;
    alice.Wake();
  });
  while (!stop) ASSERT_TRUE(alice.Wait(60s));
}

}  // namespace
}  // namespace towline::test
