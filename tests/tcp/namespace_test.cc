// What needs a network of its own: silent links, other hosts, names that do not resolve (G6).
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "core/handles/handles.h"
#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

constexpr Duration kLinkTimeout = 3s;
// For a busy machine, yet far less than the kernel would take by itself. `liveness_test.cc` has the
// exact bounds.
constexpr Duration kSlack = 20s;

void DropPackets(const std::string& match) {
  Shell(
      "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
      "add rule inet t c " +
      match + " drop'");
}

// The kernel ends it, so it is no longer on a busy machine.
void BeginOutage(std::chrono::milliseconds length) {
  Shell(
      "nft 'add table ip t; add set ip t cut { type ipv4_addr; flags timeout; };"
      "add chain ip t c { type filter hook input priority 0; }; add rule ip t c ip daddr @cut drop;"
      "add element ip t cut { 127.0.0.1 timeout " +
      std::to_string(length.count()) + "ms }'");
}

// Has every socket back off as it does before Linux 6.15.
void UncapBackOff() {
  constexpr int kTcpRtoMaxMs = 44;
  const int two_minutes = 120'000;
  for (int fd = 0; fd < 1024; ++fd) {
    setsockopt(fd, IPPROTO_TCP, kTcpRtoMaxMs, &two_minutes, sizeof two_minutes);
  }
}

// Runs `body` in a child process whose only interface is its own loopback.
void InOwnNetwork(const std::function<void(Testbed&)>& body) {
  Child child([&body](const Line& test) {
    if (!EnterOwnNetwork()) return test.Say("refused");
    test.Say("entered");
    Testbed bed("tcp");
    body(bed);
  });
  if (child.Hear() == "refused") GTEST_SKIP() << "this system forbids user namespaces";
  EXPECT_EQ(child.Join(), "exit 0");
}

// Sleeps on the worker's descriptor alone.
void ExpectLostInTime(Testbed& bed, Worker& worker, Request& request) {
  const Duration start = bed.now();
  while (!request.done()) {
    pollfd entry{.fd = worker.fd(), .events = POLLIN, .revents = 0};
    if (!worker.Progress() && worker.Arm()) ASSERT_EQ(poll(&entry, 1, 60'000), 1);
  }
  EXPECT_FAILS(request.Wait(), Code::kPeerLost);
  EXPECT_EQ(request.Wait().status.system_error(), ETIMEDOUT);
  EXPECT_LE(bed.now() - start, kLinkTimeout + kSlack);
}

TEST(SilentLink, AnIdleEndpointOfASleepingWorkerFails) {
  InOwnNetwork([](Testbed& bed) {
    Worker& worker = bed.AddWorker({.peer_timeout = kLinkTimeout});
    Testbed::Link link = bed.Connect(worker, bed.AddWorker());
    Request receive = link.client.Receive(1);
    bed.RunFor(100ms);
    DropPackets("");
    ExpectLostInTime(bed, worker, receive);
  });
}

TEST(SilentLink, UnacknowledgedDataFails) {
  InOwnNetwork([](Testbed& bed) {
    Worker& worker = bed.AddWorker({.peer_timeout = kLinkTimeout});
    Testbed::Link link = bed.Connect(worker, bed.AddWorker());
    DropPackets("");
    Request send = link.client.Send(1, BytesOf("into the void"), {.mode = SendMode::kSynchronous});
    ExpectLostInTime(bed, worker, send);
    EXPECT_EQ(send.Wait().status.delivery(), Delivery::kUnknown);
  });
}

TEST(SilentLink, DataBehindAFullWindowWaitsForALivePeerAndThenFails) {
  InOwnNetwork([](Testbed& bed) {
    Worker& worker = bed.AddWorker({.peer_timeout = kLinkTimeout});
    Worker& stalled = bed.AddWorker();
    Testbed::Link link = bed.Connect(worker, stalled);
    UncapBackOff();
    const Buffer data = Pattern(kHugeSize);
    Buffer buffer(kHugeSize);
    const Request receive = link.server.Receive(1, buffer);
    Request send = link.client.Send(1, data);
    bed.RunUntil([&buffer] { return buffer.front() != std::byte{0}; });
    bed.Pause(stalled);
    // By then our own probes are further apart than a silent link is given.
    bed.RunFor(13s);
    ASSERT_FALSE(send.done());
    DropPackets("");
    ExpectLostInTime(bed, worker, send);
  });
}

TEST(SilentLink, AConnectWithNoTimeoutFails) {
  InOwnNetwork([](Testbed& bed) {
    Worker& worker = bed.AddWorker({.peer_timeout = kLinkTimeout});
    DropPackets("");
    Endpoint endpoint = Must(worker.Connect("127.0.0.1:7000", {.timeout = kForever}));
    Request up = endpoint.Flush();
    ExpectLostInTime(bed, worker, up);
  });
}

TEST(SilentLink, AnOutageOfNearlyTheTimeoutIsSurvivedInEveryState) {
  InOwnNetwork([](Testbed& bed) {
    Worker& client = bed.AddWorker({.peer_timeout = kLinkTimeout});
    Worker& server = bed.AddWorker({.peer_timeout = kLinkTimeout});
    // Each is at another point between two keepalives. A third stay idle, a third send as the
    // outage begins, and a third towards its end.
    std::vector<Testbed::Link> links;
    for (int i = 0; i < 12; ++i) {
      links.push_back(bed.Connect(client, server));
      if (i == 5) UncapBackOff();
      bed.RunFor(90ms);
    }
    const Address address = Must(server.Advertise());
    std::vector<Request> sends;
    const auto send_on_a_third = [&](std::size_t first) {
      for (std::size_t i = first; i < links.size(); i += 3) {
        sends.push_back(links[i].client.Send(2, Bytes(), {.mode = SendMode::kConfirmed}));
      }
    };

    BeginOutage(2900ms);
    Endpoint late = Must(client.Connect(address, {.timeout = kForever}));
    send_on_a_third(0);
    bed.RunFor(2s);
    send_on_a_third(1);
    bed.RunFor(3s);

    EXPECT_OK(bed.Await(late.Flush()));
    for (Request& send : sends) EXPECT_OK(bed.Await(send));
    for (Testbed::Link& link : links) bed.ExpectTraffic(link.client, link.server);
  });
}

TEST(Interfaces, AnAddressOffersThemAllAndADeadOneIsPassedOver) {
  InOwnNetwork([](Testbed& bed) {
    Shell(
        "ip link add bridge type veth peer name good && ip address add 10.1.0.1/24 dev bridge &&"
        "ip address add 10.2.0.1/24 dev good && ip link set bridge up && ip link set good up");
    DropPackets("ip daddr 10.1.0.1");
    // An interface is listed once it runs, a moment after it is set up.
    bed.RunUntil([] {
      return std::ranges::count(
                 Must(InspectHost({.transports = "tcp", .devices = "bridge,good"})).devices, "",
                 &HostInfo::Device::problem) == 2;
    });
    ASSERT_EQ(unshare(CLONE_NEWUTS), 0);
    for (const std::string_view host_name : {"localhost", "nowhere.invalid"}) {
      ASSERT_EQ(sethostname(host_name.data(), host_name.size()), 0);
      const Address everywhere = Must(bed.AddWorker({.devices = "all"}).Advertise());
      const auto contents = Must(core::WorkerAddress::Decode(everywhere.bytes()));
      EXPECT_EQ(std::ranges::count(contents.contacts, false, &core::Contact::host_only), 2);
    }

    const Address outer = Must(bed.AddWorker({.devices = "Bridge, good"}).Advertise());
    Endpoint endpoint = Must(bed.AddWorker({.peer_timeout = 1h}).Connect(outer));
    EXPECT_OK(bed.Await(endpoint.Flush()));
    EXPECT_CONTAINS(endpoint.peer_name(), "10.2.0.1:");
  });
}

TEST(Interfaces, AStarListensOnAllOfThem) {
  InOwnNetwork([](Testbed& bed) {
    Worker& worker = bed.AddWorker();
    const Listener listener = Must(worker.Listen("*:7000", [](ConnectionRequest) {}));
    EXPECT_FAILS(bed.Await(Must(worker.Connect("127.0.0.2:7000")).Flush()), Code::kRejected);
  });
}

TEST(Interfaces, LoopbackIsNotOfferedToAnotherNamespace) {
  Testbed outside("tcp");
  const Address loopback_only = Must(outside.AddWorker().Advertise());
  InOwnNetwork([&loopback_only](Testbed& bed) {
    const Status status = bed.AddWorker().Connect(loopback_only).status();
    EXPECT_FAILS(status, Code::kUnavailable);
    EXPECT_CONTAINS(status.message(), "another host's loopback");
  });
}

TEST(Interfaces, ANameThatDoesNotResolveIsNamed) {
  InOwnNetwork([](Testbed& bed) {
    const Status status = bed.AddWorker().Connect("nowhere.invalid:7000").status();
    EXPECT_FAILS(status, Code::kUnavailable);
    EXPECT_CONTAINS(status.message(), "cannot resolve \"nowhere.invalid\"");
  });
}

}  // namespace
}  // namespace towline::test
