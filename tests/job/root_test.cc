// What the root of a job may be called, and where rank 0 then listens.
#include <thread>

#include "job/placement.h"
#include "security/secrets.h"
#include "support/own_host.h"
#include "support/ranks.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

// Each rank has a file of names to itself, as on a host of its own.
std::future<Status> StartWithNames(std::size_t rank, std::string hosts, std::string later = {}) {
  return std::async(std::launch::async, [rank, hosts = std::move(hosts), later = std::move(later)] {
    UseOwnNames(hosts);
    const std::jthread administrator([&later] {
      if (later.empty()) return;
      std::this_thread::sleep_for(300ms);
      std::ofstream("/etc/hosts") << later;
    });
    Result<Job> job =
        Job::Join({rank, 2, "node0:7000", 1min, {.devices = "lo", .secret = kOldSecret}});
    return job.ok() ? Ranks::PassRound(*job) : job.status();
  });
}

TEST(JobRoot, ItsNameMayMeanAnythingOnItsOwnHost) {
  OnOwnHost([] {
    Shell("ip address add 192.0.2.1/32 dev lo && ip address add 198.51.100.1/32 dev lo");
    // Loopback, another of its addresses, a router's, and nothing.
    for (const char* at_home :
         {"127.0.1.1 node0\n", "198.51.100.1 node0\n", "203.0.113.1 node0\n", ""}) {
      auto other = StartWithNames(1, "192.0.2.1 node0\n");
      ASSERT_OK(StartWithNames(0, at_home).get()) << at_home;
      EXPECT_OK(other.get());
    }
  });
}

TEST(JobRoot, ItsNameMayStartToResolveLate) {
  OnOwnHost([] {
    for (const char* at_first : {"", "203.0.113.1 node0\n"}) {
      auto other = StartWithNames(1, at_first, "127.0.0.1 node0\n");
      ASSERT_OK(StartWithNames(0, "").get()) << at_first;
      EXPECT_OK(other.get());
    }
  });
}

TEST(JobRoot, NumbersAndLocalhostOpenNoOtherInterface) {
  for (const char* root : {"127.0.0.1:7000", "192.0.2.1:7000", "127.1:7000", "[::1]:7000", ":7000",
                           " LocalHost :7000", "tcp://localhost.localdomain:7000", "no de:7000"}) {
    EXPECT_EQ(job::WhereToListen(root), root);
  }
  EXPECT_EQ(job::WhereToListen(" TCP://Node-0.example :7000\n"), "*:7000");
}

TEST(JobRoot, OffLoopbackItNeedsASecret) {
  OnOwnHost([] {
    const auto join = [](const char* root) {
      return Job::Join({1, 2, root, 1ms, {.devices = "lo"}}).status();
    };
    for (const char* root : {"node0:7000", "192.0.2.1:7000", "0.0.0.0:7000", "[::]:7000",
                             "[2001:db8::1]:7000", "localhost.example.com:7000"}) {
      EXPECT_CONTAINS(join(root).message(), "openssl rand -hex 32");
    }
    for (const char* root : {"127.0.0.1:7000", "127.1:7000", "[::1]:7000", " LocalHost :7000",
                             "tcp://localhost.localdomain:7000"}) {
      EXPECT_EQ(join(root).code(), Code::kDeadline) << join(root);
    }
  });
}

TEST(JobRoot, ARankWithAnotherSecretGetsNoAddressAndBothSidesSayWhy) {
  OnOwnHost([] {
    const auto join = [](std::size_t rank, const char* secret, Duration timeout) {
      return Job::Join({rank,
                        2,
                        "127.0.0.1:7000",
                        timeout,
                        {.devices = "lo", .log = LogLevel::kOff, .secret = secret}})
          .status();
    };
    auto stranger = std::async(std::launch::async, join, 1, kNewSecret, 1min);
    // On a loaded host the stranger's call may miss a short meeting.
    std::string failures;
    while (stranger.wait_for(0s) != std::future_status::ready)
      failures += join(0, kOldSecret, 1s).message();
    EXPECT_EQ(stranger.get().code(), Code::kAuthentication);
    EXPECT_CONTAINS(failures, "callers that lacked its secret: 1");
  });
}

TEST(JobRoot, ItsPortMayBeWithinTheRangeOfTheWorkers) {
  OnOwnHost([] {
    const auto join = [](std::size_t rank) {
      Result<Job> job =
          Job::Join({rank, 2, "127.0.0.1:7001", 1min, {.devices = "lo", .tcp_ports = "7000-7002"}});
      return job.ok() ? Ranks::PassRound(*job) : job.status();
    };
    for (int run = 0; run < 10; ++run) {
      auto other = std::async(std::launch::async, join, 1);
      ASSERT_OK(join(0));
      EXPECT_OK(other.get());
    }
  });
}

}  // namespace
}  // namespace towline::test
