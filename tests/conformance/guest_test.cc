// In a process that forks, or has closed its standard descriptors (G6, G8).

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

using Guest = TransportTest;
TOWLINE_RUN_ON(ProcessTransports(), Guest);

TEST_P(Guest, ClosedStandardDescriptorsStayClosed) {
  for (int closed = 1; closed < 8; closed += 3) {
    Child child([closed](const Line&) {
      const auto is_closed = [closed](int fd) { return ((closed >> fd) & 1) != 0; };
      for (int fd = 0; fd < 3; ++fd) {
        if (is_closed(fd)) close(fd);
      }
      Testbed bed(GetParam());
      Link pair = bed.Connect(bed.AddWorker(), bed.AddWorker());
      bed.ExpectTraffic(pair.client, pair.server, kRendezvousSize);
      const auto untouched = [&] {
        for (int fd = 0; fd < 3; ++fd) {
          if (is_closed(fd) && fcntl(fd, F_GETFD) >= 0) return false;
        }
        return true;
      };
      EXPECT_TRUE(untouched());
      const pid_t grandchild = fork();
      if (grandchild == 0) _exit(untouched() ? 0 : 1);
      int status = -1;
      waitpid(grandchild, &status, 0);
      EXPECT_EQ(status, 0);
    });
    EXPECT_EQ(child.Join(), "exit 0") << closed;
  }
}

TEST_P(Guest, AChildThatLivesOnHidesNoDeathAndHoldsNoPort) {
  Child victim([](const Line& parent) {
    Testbed bed(GetParam());
    Endpoint accepted;
    const Listener listener = Must(bed.AddWorker().Listen(
        bed.any_port(), [&accepted](ConnectionRequest request) { accepted = request.Accept(); }));
    parent.Say(listener.host_port());
    bed.RunUntil([&parent] { return parent.has_news(); });
    parent.Hear();
    if (fork() != 0) {
      while (true) pause();
    }
    parent.Say("forked");
    parent.Hear();
    parent.Say("still here");
    _exit(0);
  });
  const std::string host_port = victim.Hear();
  Worker& worker = AddWorker({.peer_timeout = 6s});  // On UD and DC only silence tells of death.
  Endpoint endpoint = Must(worker.Connect(host_port));
  ASSERT_OK(Await(endpoint.Flush()));
  victim.Say("fork");
  victim.Hear();
  victim.Kill();

  EXPECT_FAILS(Await(endpoint.Receive(1)), Code::kPeerLost);
  EXPECT_OK(worker.Listen(host_port, [](ConnectionRequest) {}));
  victim.Say("leave");
  EXPECT_EQ(victim.Hear(), "still here");
}

// libibverbs and OpenSSL have locks for the whole process, which a child must not inherit locked.
TEST_P(Guest, AChildCanMakeAWorkerWhileItsParentWasMakingOne) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a child inherits the sanitizer's own locks";
#endif
  const WorkerOptions options{.transports = "all", .devices = "lo"};
  ASSERT_OK(Worker::Create(options));
  const std::jthread other([&options](const std::stop_token& stop) {
    while (!stop.stop_requested()) std::ignore = Worker::Create(options);
  });
  for (int forks = 0; forks < 30; ++forks) {
    Child child([&options](const Line&) { EXPECT_OK(Worker::Create(options)); });
    ASSERT_EQ(child.Join(), "exit 0");
  }
}

}  // namespace
}  // namespace towline::test
