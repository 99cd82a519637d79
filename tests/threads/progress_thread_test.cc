// What goes on while the application makes no call.
#include <sched.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>

#include "threads/thread_test.h"

namespace towline::test {
namespace {

class ProgressThread : public ThreadTest {
 protected:
  // That line of /proc's status, for each progress thread.
  static std::vector<std::string> StatusLines(std::string_view name) {
    std::vector<std::string> lines;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::ifstream status(task.path() / "status");
      std::string line;
      if (!std::getline(status, line) || !line.ends_with("towline-poll")) continue;
      while (std::getline(status, line)) {
        if (line.starts_with(name)) lines.push_back(line.substr(line.find('\t') + 1));
      }
    }
    return lines;
  }

  Worker& alice = AddWorker({.progress_thread = true});
  Worker& bob = AddWorker({.progress_thread = true});
  Link link = Connect(alice, bob);
};
TOWLINE_RUN_ON(ThreadTransports(), ProgressThread);

TEST_P(ProgressThread, MessagesPutsGetsTimeoutsAndClosesCompleteWithNoCall) {
  const Buffer data = Pattern(8 * kMiB);
  Buffer received(data.size());
  Buffer memory(data.size());
  Buffer fetched(data.size());
  const Region region = Must(bob.Register(memory));
  std::vector<Request> requests;
  requests.push_back(link.server.Receive(1, received));
  requests.push_back(link.client.Send(1, data));
  requests.push_back(link.client.Put(region.key(), 0, data));
  link.client.Fence();
  requests.push_back(link.client.Get(region.key(), 0, fetched));
  requests.push_back(link.client.Close());
  Request timed = alice.Receive(2).WithTimeout(5ms);

  Eventually([&] { return timed.done() && std::ranges::all_of(requests, &Request::done); });
  for (Request& request : requests) EXPECT_OK(request.Wait());
  EXPECT_FAILS(timed.Wait(), Code::kDeadline);
  EXPECT_TRUE(SameBytes(received, data));
  EXPECT_TRUE(SameBytes(fetched, data));
}

TEST_P(ProgressThread, AWaitReturnsForWhatTheThreadHasDoneJustBefore) {
  const Request receive = link.server.Receive(1);
  while (bob.Wait(0s)) {
  }
  ASSERT_OK(link.client.Send(1).Wait());
  Eventually([&] { return receive.done(); });
  EXPECT_TRUE(bob.Wait(0s));
}

TEST_P(ProgressThread, TheVariableLeavesCallbacksAndTheLogToTheProgramsOwnThread) {
  for (const bool shared : {false, true}) {
    const std::thread::id here = std::this_thread::get_id();
    int lines = 0;
    setenv("TOWLINE_PROGRESS_THREAD", " On\r\n", 1);  // NOLINT(*-mt-unsafe)
    Worker worker = Must(Worker::Create({.transports = "tcp",
                                         .devices = "lo",
                                         .log = LogLevel::kDebug,
                                         .log_sink =
                                             [&](LogLevel, std::string_view) {
                                               EXPECT_EQ(std::this_thread::get_id(), here);
                                               ++lines;
                                             },
                                         .shared = shared}));
    unsetenv("TOWLINE_PROGRESS_THREAD");  // NOLINT(*-mt-unsafe)
    lines = 0;
    bool called = false;
    Request request = worker.Receive(1).WithTimeout(1ms);
    request.OnComplete([&](const Completion&) { called = std::this_thread::get_id() == here; });
    Eventually([&] { return request.done(); });
    LetOthersFallAsleep();
    EXPECT_EQ(lines, 1);
    EXPECT_FALSE(called);
    EXPECT_TRUE(worker.Progress());
    EXPECT_TRUE(called);
  }
}

TEST_P(ProgressThread, ItSleepsWhenIdleAndEndsWithItsWorker) {
  ExpectTraffic(link.client, link.server);
  // One that spun would be running, and one that woke often would count its sleeps.
  Eventually([] {
    const std::vector<std::string> before = StatusLines("voluntary_ctxt_switches");
    std::this_thread::sleep_for(100ms);
    return StatusLines("voluntary_ctxt_switches") == before &&
           StatusLines("State") == std::vector<std::string>(2, "S (sleeping)");
  });
  alice = {};
  bob = {};
  Eventually([] { return StatusLines("State").empty(); });
}

TEST_P(ProgressThread, ItCanBePinned) {
  alice = {};
  bob = {};
  const int cpu = sched_getcpu();
  AddWorker({.progress_thread = true, .progress_cpu = cpu});
  Eventually(
      [cpu] { return StatusLines("Cpus_allowed_list") == std::vector{std::to_string(cpu)}; });

  const Result<Worker> nowhere =
      TryWorker({.progress_thread = true, .progress_cpu = CPU_SETSIZE - 1});
  EXPECT_FAILS(nowhere, Code::kInvalidArgument);
  EXPECT_CONTAINS(nowhere.status().message(), "TOWLINE_PROGRESS_CPU is 1023");
}

TEST_P(ProgressThread, AForkedChildDestroysItsCopiesWhateverTheThreadWasDoing) {
  const Buffer data = Pattern(4 * kMiB);
  Buffer buffer(data.size());
  for (int round = 0; round < 10; ++round) {
    Request receive = link.server.Receive(1, buffer);
    Request send = link.client.Send(1, data);
    Request done = link.client.Send(2);
    const pid_t child = fork();
    if (child == 0) {
      receive = {};
      done = {};
      link = {};
      alice = {};
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_OK(receive.Wait());
    EXPECT_OK(send.Wait());
    EXPECT_OK(done.Wait());
  }
}

}  // namespace
}  // namespace towline::test
