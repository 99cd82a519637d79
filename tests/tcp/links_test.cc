// Two hosts with two links between them: network namespaces, joined by veth pairs.

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>

#include <iostream>

#include "core/base/format.h"
#include "core/base/unique_fd.h"
#include "support/own_host.h"
#include "support/verified_traffic.h"

namespace towline::test {
namespace {

// Link N has the interfaces linkN, with the addresses 10.0.N.1 at the client and 10.0.N.2 at the
// server, which listens on link 0 only.
class TwoHosts {
 public:
  enum Side : std::uint8_t { kClient, kServer };

  TwoHosts() {
    namespaces_[kClient] = OpenNamespace();
    EXPECT_EQ(unshare(CLONE_NEWNET), 0);
    namespaces_[kServer] = OpenNamespace();
    for (const int link : {0, 1}) {
      Run(kClient,
          core::Formatted("ip link add link%d type veth peer name link%d netns /proc/%d/fd/%d",
                          link, link, getpid(), namespaces_[kServer].get()));
      for (const Side side : {kClient, kServer}) {
        Run(side,
            core::Formatted("ip address add 10.0.%d.%d/24 dev link%d && ip link set link%d up",
                            link, side + 1, link, link));
      }
    }
    bed.Quieten();
  }

  void Connect() {
    for (const Side side : {kClient, kServer}) {
      Enter(side);
      // An interface is listed once it runs, a moment after it is set up.
      bed.RunUntil([] {
        const HostInfo host = Must(InspectHost({.transports = "tcp", .devices = "link0,link1"}));
        return std::ranges::all_of(
            host.devices, [](const HostInfo::Device& device) { return !device.transport.empty(); });
      });
      workers[side] = &bed.AddWorker({.devices = "all", .peer_timeout = peer_timeout});
    }
    bed.OnTurn(
        [this](const Worker& worker) { Enter(&worker == workers[kClient] ? kClient : kServer); });
    const Listener listener = Must(workers[kServer]->Listen(
        "10.0.0.2:7000", [this](ConnectionRequest request) { link.server = request.Accept(); }));
    Enter(kClient);
    link.client = Must(workers[kClient]->Connect("10.0.0.2:7000"));
    EXPECT_OK(bed.Await(link.client.Flush()));
    EXPECT_OK(bed.Await(link.server.Flush()));
    traffic.emplace(*workers[kClient], *workers[kServer], link, 300 * kKiB);
  }

  void Run(Side side, const std::string& command) {
    Enter(side);
    Shell(command);
  }
  // `rule` is for what comes in.
  void Filter(Side side, const std::string& rule) {
    Run(side,
        "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
        "add rule inet t c " +
            rule + "'");
  }

  void RunUntilLanes(std::size_t count) {
    traffic->RunUntil(bed, [&] {
      return link.client.lanes().size() == count && link.server.lanes().size() == count;
    });
  }
  // More than can be pending at once. It prints the longest pause, which no test may judge.
  void RunSome() {
    const std::uint64_t goal = traffic->completed() + 200;
    std::uint64_t seen = traffic->completed();
    Duration last = bed.now();
    Duration pause{};
    traffic->RunUntil(bed, [&] {
      if (std::exchange(seen, traffic->completed()) == traffic->completed()) return false;
      pause = std::max(pause, bed.now() - last);
      last = bed.now();
      return seen >= goal;
    });
    std::cout << "The longest pause was "
              << FormatDuration(std::chrono::ceil<std::chrono::milliseconds>(pause)) << ".\n"
              << std::flush;
  }
  void Close() {
    traffic->Finish(bed);
    EXPECT_OK(bed.Await(link.client.Close()));
    EXPECT_OK(bed.Await(link.server.Close()));
  }

  Duration peer_timeout = 20s;
  Testbed bed{"tcp"};
  std::array<Worker*, 2> workers{};
  Testbed::Link link;
  std::optional<VerifiedTraffic> traffic;

 private:
  static core::UniqueFd OpenNamespace() {
    return core::UniqueFd(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC));
  }
  void Enter(Side side) { EXPECT_EQ(setns(namespaces_[side].get(), CLONE_NEWNET), 0); }

  std::array<core::UniqueFd, 2> namespaces_;
};

// Every TCP connection of this process.
void ResetConnections() {
  for (int fd = 0; fd < 1024; ++fd) {
    sockaddr address{};
    socklen_t size = sizeof address;
    if (getpeername(fd, &address, &size) != 0 || address.sa_family != AF_INET) continue;
    address.sa_family = AF_UNSPEC;
    EXPECT_EQ(connect(fd, &address, sizeof address), 0);
  }
}

void BetweenTwoHosts(const std::function<void(TwoHosts&)>& body) {
  OnOwnHost([&body] {
    TwoHosts hosts;
    body(hosts);
    hosts.Close();
  });
}

TEST(TwoLinks, BothCarryDataAndASecondAddressIsNoThirdRail) {
  BetweenTwoHosts([](TwoHosts& hosts) {
    hosts.Run(TwoHosts::kServer, "ip address add 10.0.1.3/24 dev link1");
    hosts.Connect();
    EXPECT_EQ(hosts.link.client.lanes().size(), 1);
    hosts.RunUntilLanes(2);
    hosts.traffic->RunUntil(hosts.bed, [&hosts] {
      return std::ranges::all_of(hosts.link.client.lanes(), [](const LaneInfo& lane) {
        return lane.bytes_sent > kMiB && lane.bytes_received > kMiB;
      });
    });
    hosts.traffic->RunFor(hosts.bed, 1s);
    std::set<std::string> subnets;
    for (const LaneInfo& lane : hosts.link.client.lanes()) {
      if (lane.role == LaneRole::kStandby) continue;
      EXPECT_TRUE(subnets.insert(lane.peer_name.substr(0, 7)).second) << lane.peer_name;
    }
  });
}

TEST(TwoLinks, EachCanGoDownAndIsUsedAgain) {
  BetweenTwoHosts([](TwoHosts& hosts) {
    hosts.Connect();
    for (const std::string link : {"link0", "link1"}) {
      hosts.RunUntilLanes(2);
      hosts.Run(TwoHosts::kClient, "ip link set " + link + " down");
      hosts.RunSome();
      hosts.RunUntilLanes(1);
      hosts.Run(TwoHosts::kClient, "ip link set " + link + " up");
    }
    hosts.RunUntilLanes(2);
    EXPECT_GE(hosts.link.client.counters().failovers, 2);
  });
}

TEST(TwoLinks, OneCanFallSilent) {
  BetweenTwoHosts([](TwoHosts& hosts) {
    hosts.Connect();
    hosts.RunUntilLanes(2);
    for (const auto side : {TwoHosts::kClient, TwoHosts::kServer}) {
      hosts.Filter(side, "iifname link0 drop");
    }
    hosts.RunSome();
    hosts.RunUntilLanes(1);
    EXPECT_CONTAINS(hosts.link.client.lanes().at(0).peer_name, "10.0.1.2");
  });
}

TEST(TwoLinks, AConnectionThatAFirewallHasForgottenIsReplaced) {
  BetweenTwoHosts([](TwoHosts& hosts) {
    hosts.peer_timeout = 6s;
    hosts.Connect();
    hosts.Filter(TwoHosts::kServer, "iifname link1 drop");
    hosts.Filter(TwoHosts::kServer, "tcp dport 7000 drop");
    hosts.RunSome();
  });
}

TEST(TwoLinks, ThatPassOnlySmallPacketsFailTheEndpoint) {
  OnOwnHost([] {
    TwoHosts hosts;
    hosts.peer_timeout = 3s;
    hosts.Connect();
    hosts.Filter(TwoHosts::kServer, "ip length gt 1000 drop");
    const Buffer data(64 * kKiB);
    const SendOptions confirmed{.mode = SendMode::kConfirmed};
    EXPECT_FAILS(hosts.bed.Await(hosts.link.client.Send(1, data, confirmed)), Code::kPeerLost);
  });
}

TEST(TwoLinks, AResetIsSurvivedWhicheverSideAloneCanDial) {
  for (const auto walled : {TwoHosts::kClient, TwoHosts::kServer}) {
    BetweenTwoHosts([walled](TwoHosts& hosts) {
      hosts.Connect();
      hosts.Filter(walled, "iifname link1 drop");
      hosts.Filter(walled, "tcp flags == syn reject with tcp reset");
      hosts.RunSome();
      ResetConnections();
      hosts.RunSome();
      hosts.traffic->RunUntil(hosts.bed,
                              [&] { return hosts.link.client.counters().failovers != 0; });
    });
  }
}

}  // namespace
}  // namespace towline::test
