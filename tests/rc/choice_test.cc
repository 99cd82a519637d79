// Choosing ports, GIDs and transports, and saying why one cannot be used.
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "rc/model_test.h"

namespace towline::test {
namespace {

using Choosing = ModelTest;
TOWLINE_RUN_ON_MODEL(Choosing);

constexpr ibv_gid_type kV1 = IBV_GID_TYPE_ROCE_V1;

TEST_P(Choosing, TheRoutableGidIsFoundWhereverItIsAndABadOverrideIsNamed) {
  Testbed bed =
      Bed({{.name = "a",
            .gids = {{"fe80::1", kV1},
                     {"fe80::1"},
                     {""},
                     {"192.0.2.1", kV1},
                     {.address = "192.0.2.9", .readable = false},
                     {"2001:db8::1"},
                     {"192.0.2.1"}}},
           {.name = "b",
            .gids = {{""}, {"169.254.0.2"}, {"192.0.2.2"}, {"192.0.2.2", kV1}, {"2001:db8::2"}}}});
  Worker& b = bed.AddWorker({.devices = "b"});
  Testbed::Link link = bed.Connect(bed.AddWorker({.devices = "A:1"}), b);
  EXPECT_EQ(link.client.peer_name(), "192.0.2.2");
  EXPECT_EQ(link.server.peer_name(), "192.0.2.1");

  link = bed.Connect(bed.AddWorker({.devices = "a", .gid_index = 5}),
                     bed.AddWorker({.devices = "b", .gid_index = 4}));
  EXPECT_EQ(link.client.peer_name(), "2001:db8::2");
  EXPECT_CONTAINS(bed.TryWorker({.devices = "a", .gid_index = 2}).status().message(),
                  "TOWLINE_GID_INDEX is 2, but port a:1 has no such entry");

  Endpoint mismatched =
      Must(bed.AddWorker({.devices = "a", .gid_index = 3}).Connect(Must(b.Advertise())));
  EXPECT_FAILS(bed.Await(mismatched.Flush()), Code::kRefused);
  EXPECT_CONTAINS(mismatched.status().message(), "another kind of network");
}

TEST_P(Choosing, InfiniBandIsAddressedByLidAndUnequalDevicesAgreeOnTheSmallerLimits) {
  Testbed bed = Bed({{.name = "a", .infiniband = true, .mtu = IBV_MTU_1024, .max_inline = 0},
                     {.name = "b", .infiniband = true, .max_message = 8192, .max_inline = 48}});
  Worker& a = bed.AddWorker();
  Testbed::Link link = bed.Connect(a, bed.AddWorker());
  EXPECT_EQ(link.client.peer_name(), "LID 2");
  for (const std::size_t size : {std::size_t{1}, 100 * kKiB, kRendezvousSize}) {
    bed.ExpectTraffic(link.client, link.server, size);
    bed.ExpectTraffic(link.server, link.client, size);
  }
}

TEST_P(Choosing, WithNoDeviceOrAPortDownItSaysSoAndAutomaticChoiceGoesOn) {
  for (const auto& [devices, cause] :
       {std::pair(std::vector<model::DeviceSpec>{}, "no RDMA device; load its driver"),
        std::pair(std::vector<model::DeviceSpec>{{.name = "a", .up = false}},
                  "port a:1 is down; check its cable")}) {
    Testbed bed = Bed(devices);
    EXPECT_CONTAINS(bed.TryWorker({.devices = "all"}).status().message(), cause);
    Worker& worker = bed.AddWorker({.transports = "all", .devices = "all", .log = LogLevel::kInfo});
    EXPECT_CONTAINS(bed.log(), cause);
    EXPECT_EQ(bed.Connect(worker, worker).client.transport(), "memory");
    EXPECT_CONTAINS(worker.Connect("rc://192.0.2.1:7000").status().message(), cause);
  }
}

TEST_P(Choosing, APortThatIsDownIsPassedOver) {
  Testbed bed = Bed({{.name = "a", .up = false}, {.name = "b"}});
  Worker& worker = bed.AddWorker({.devices = "all"});
  EXPECT_EQ(bed.Connect(worker, worker).client.peer_name(), "192.0.2.2");
}

TEST_P(Choosing, AMeetingMovesToRcOnlyIfBothMayUseIt) {
  Testbed bed = Bed();
  Worker& both = bed.AddWorker({.transports = "all"});
  Worker& rc = bed.AddWorker({.transports = "rc"});
  Worker& plain = bed.AddWorker({.transports = "memory"});
  for (const auto& [other, expected] : {std::pair(&both, "rc"), {&rc, "rc"}, {&plain, "memory"}}) {
    EXPECT_EQ(bed.Connect(both, *other).server.transport(), expected);
    EXPECT_EQ(bed.Connect(*other, both).server.transport(), expected);
  }
  for (const auto& [client, server] : {std::pair(&rc, &plain), {&plain, &rc}}) {
    const Listener listener =
        Must(server->Listen(bed.any_port(), [](ConnectionRequest) { ADD_FAILURE(); }));
    const Status refusal = bed.Await(Must(client->Connect(listener.host_port())).Flush()).status;
    EXPECT_FAILS(refusal, Code::kRefused);
    EXPECT_CONTAINS(refusal.message(), "no transport in common");
  }
}

TEST_P(Choosing, IfRcCannotConnectTheNextTransportIsUsedAndTheListenerIsAskedOnce) {
  Testbed bed = Bed();
  Worker& client = bed.AddWorker({.transports = "all"});
  Worker& server = bed.AddWorker({.transports = "all"});
  bed.fabric().faults().partitioned = true;
  std::vector<Endpoint> accepted;
  const Listener listener =
      Must(server.Listen(bed.any_port(), [&accepted](ConnectionRequest request) {
        accepted.push_back(request.Accept());
      }));
  Endpoint by_listener = Must(client.Connect(listener.host_port()));
  Endpoint by_address = Must(client.Connect(Must(server.Advertise())));
  const Region region = Must(server.Allocate(8));
  for (Endpoint* endpoint : {&by_listener, &by_address}) {
    EXPECT_OK(bed.Await(endpoint->Put(region.key(), 0, BytesOf("software"))));
    EXPECT_EQ(endpoint->transport(), "memory");
  }
  bed.fabric().faults().partitioned = false;
  bed.RunFor(1min);
  EXPECT_EQ(accepted.size(), 1);
  // Those of the control threads, those for UD, and the one that binds windows on the region.
  EXPECT_EQ(bed.fabric().tally().queue_pairs, 5);
}

TEST_P(Choosing, NobodyIsSentToADeviceThatIsGone) {
  Testbed bed = Bed();
  Worker& client = bed.AddWorker({.transports = "all"});
  Worker& server = bed.AddWorker({.transports = "all"});
  bed.fabric().Unplug("model1");
  bed.RunUntilQuiet();
  const Duration start = bed.now();
  EXPECT_EQ(bed.Connect(client, server).client.transport(), "memory");
  EXPECT_LT(bed.now() - start, 1s);
}

TEST_P(Choosing, WhicheverAllocationFailsNothingLeaksAndAutomaticChoiceStillDelivers) {
  for (std::size_t failing = 0;; ++failing) {
    SCOPED_TRACE(failing);
    Testbed bed = Bed();  // Its end checks for leaks.
    bed.fabric().faults().failing_allocation = failing;
    Worker& a = bed.AddWorker({.transports = "all", .devices = "all", .log = LogLevel::kOff});
    Worker& b = bed.AddWorker({.transports = "all", .devices = "all", .log = LogLevel::kOff});
    Testbed::Link link = bed.Connect(a, b);
    bed.ExpectTraffic(link.client, link.server, kRendezvousSize);
    const Region region = Must(b.Allocate(8));
    EXPECT_OK(bed.Await(link.client.Put(region.key(), 0, BytesOf("anyhow"))));
    if (bed.fabric().tally().allocations > failing) continue;
    EXPECT_EQ(link.client.transport(), "rc");
    EXPECT_GT(failing, 30);
    break;
  }
}

TEST_P(Choosing, RegionsThatCannotBeRegisteredDoNotFloodTheLog) {
  Testbed bed = Bed();
  Worker& worker = bed.AddWorker();
  bed.fabric().faults().memlock_bytes = bed.fabric().tally().pinned_bytes;
  for (int i = 0; i < 100; ++i) EXPECT_OK(worker.Allocate(kRendezvousSize));
  int warnings = 0;
  for (const absl::string_view line : absl::StrSplit(bed.log(), '\n')) {
    if (absl::StrContains(line, "warning") && absl::StrContains(line, "op=register")) ++warnings;
  }
  EXPECT_EQ(warnings, 10);
}

TEST_P(Choosing, WithNoMemoryLeftToLockEverythingIsCopied) {
  Testbed bed = Bed();
  Worker& a = bed.AddWorker();
  Worker& b = bed.AddWorker();
  Testbed::Link link = bed.Connect(a, b);
  const Region registered = Must(b.Allocate(kRendezvousSize));
  bed.fabric().faults().memlock_bytes = bed.fabric().tally().pinned_bytes;
  const Region unregistered = Must(b.Allocate(kRendezvousSize));
  EXPECT_CONTAINS(bed.log(), "warning");
  EXPECT_CONTAINS(bed.log(), "served by Progress: unavailable: cannot register 600 KiB");
  EXPECT_FAILS(b.Allocate(8, {.atomics_by = AtomicsBy::kNic}), Code::kUnavailable);

  bed.ExpectTraffic(link.client, link.server, 3 * kMiB);
  const Buffer data = Pattern(kRendezvousSize);
  for (const Region* region : {&registered, &unregistered}) {
    Buffer back(data.size());
    EXPECT_OK(bed.Await(link.client.Put(region->key(), 0, data)));
    EXPECT_OK(bed.Await(link.client.Get(region->key(), 0, back)));
    EXPECT_TRUE(SameBytes(back, data));
  }
}

}  // namespace
}  // namespace towline::test
