// Many callers at once all get in, on the best transport, however busy either side is.
#include <sys/socket.h>

#include <algorithm>

#include "core/worker/accept_queue.h"
#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

class Burst : public TransportTest {
 protected:
  void SetUp() override { AllowManyDescriptors(); }

  void Dial(std::size_t count) {
    while (callers.size() < count) {
      callers.push_back(Must(client.Connect(listener.host_port(), {.timeout = kForever})));
    }
  }
  void ExpectAllToGetIn() {
    std::vector<Request> flushes;
    flushes.reserve(callers.size());
    for (Endpoint& caller : callers) flushes.push_back(caller.Flush());
    for (Request& flush : flushes) ASSERT_OK(Await(flush));
    EXPECT_EQ(std::ranges::count(callers, transport(), &Endpoint::transport), callers.size());
    EXPECT_EQ(accepted.size(), callers.size());
  }

  Worker& server = AddWorker();
  Worker& client = AddWorker();
  bool holding = false;
  std::vector<ConnectionRequest> held;
  std::vector<Endpoint> accepted;
  std::vector<Endpoint> callers;
  Listener listener = Must(server.Listen(any_port(), [this](ConnectionRequest request) {
    holding ? held.push_back(std::move(request)) : accepted.push_back(request.Accept());
  }));
};
TOWLINE_RUN_ON(Named("tcp", "shm_mixed", "memory"), Burst);

TEST_P(Burst, TakesAServerFewRounds) {
  Dial(core::AcceptQueue::kMaxOverdue + 44);
  int rounds = 0;
  Pause(server);
  while (accepted.size() < callers.size()) {
    RunUntilQuiet();
    if (server.Progress()) ++rounds;
  }
  Resume(server);
  EXPECT_LT(rounds, 50);
  ExpectAllToGetIn();
}

TEST_P(Burst, GetsInAfterTheClientHasComputedForLong) {
  Dial(core::AcceptQueue::kMaxOverdue + 44);
  Pause(client);
  RunUntil([this] { return server.counters().strangers_dropped == 44; });
  Resume(client);
  ExpectAllToGetIn();
}

using ShmBurst = Burst;
TOWLINE_RUN_ON(Named("shm_mixed"), ShmBurst);

TEST_P(ShmBurst, DoesNotFallBackOnTcpWhileTheBacklogIsFull) {
  int shortened = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    const auto has = [fd](int option, int expected) {
      int value = 0;
      socklen_t size = sizeof value;
      return getsockopt(fd, SOL_SOCKET, option, &value, &size) == 0 && value == expected;
    };
    if (has(SO_DOMAIN, AF_UNIX) && has(SO_ACCEPTCONN, 1) && listen(fd, 4) == 0) ++shortened;
  }
  ASSERT_GT(shortened, 0);
  Dial(20);
  ExpectAllToGetIn();
}

using HugeBurst = Burst;
TOWLINE_RUN_ON(Named("memory"), HugeBurst);

TEST_P(HugeBurst, WaitsWhileTheApplicationHoldsAllTheRequestsThatItMay) {
  holding = true;
  Dial(core::AcceptContext::kMaxUnanswered + 3);
  RunUntil([this] { return held.size() == core::AcceptContext::kMaxUnanswered; });
  for (int i = 0; i < 12; ++i) {
    Stall(1s);
    for (int step = 0; step < 4; ++step) Step();
  }
  EXPECT_EQ(held.size(), core::AcceptContext::kMaxUnanswered);
  holding = false;
  for (ConnectionRequest& request : held) accepted.push_back(request.Accept());
  ExpectAllToGetIn();
}

}  // namespace
}  // namespace towline::test
