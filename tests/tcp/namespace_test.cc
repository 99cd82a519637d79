// What needs a network of its own: silent links, other hosts, names that do not resolve (G6).
#include <poll.h>
#include <sched.h>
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
// The kernel's timers are coarse, and the machine may be busy.
constexpr Duration kSlack = 3s;

void DropPackets(const std::string& match) {
  Shell(
      "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
      "add rule inet t c " +
      match + " drop'");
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

TEST(SilentLink, DataBehindAFullWindowFails) {
  InOwnNetwork([](Testbed& bed) {
    Worker& worker = bed.AddWorker({.peer_timeout = kLinkTimeout});
    Worker& stalled = bed.AddWorker();
    Testbed::Link link = bed.Connect(worker, stalled);
    const Buffer data = Pattern(kHugeSize);
    Buffer buffer(kHugeSize);
    const Request receive = link.server.Receive(1, buffer);
    Request send = link.client.Send(1, data);
    bed.RunUntil([&buffer] { return buffer.front() != std::byte{0}; });
    bed.Pause(stalled);
    // Briefly, because before Linux 6.15 the probes back off for as long as the window is full.
    bed.RunFor(300ms);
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

TEST(SilentLink, AShortOutageIsSurvived) {
  InOwnNetwork([](Testbed& bed) {
    Testbed::Link link = bed.Connect(bed.AddWorker(), bed.AddWorker());
    DropPackets("");
    Request send = link.client.Send(1);
    bed.RunFor(500ms);
    Shell("nft flush ruleset");
    EXPECT_OK(bed.Await(link.server.Receive(1)));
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
