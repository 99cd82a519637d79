// One worker with every transport: which it takes and why, and that they work together.
#include <map>

#include "absl/strings/str_cat.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

// The hub has one peer over each kind of transport.
class Mixing : public TransportTest {
 protected:
  const char* crowd_transport() const { return Has("mlx5") ? "dc" : "ud"; }

  Endpoint ByAddress(Worker& from, Worker& to) {
    Endpoint endpoint = Must(from.Connect(Must(to.Advertise())));
    EXPECT_OK(Await(endpoint.Flush()));
    return endpoint;
  }
  Worker& AddRemote(WorkerOptions options = {}) {
    options.transports = options.transports.value_or("all");
    options.rc_peers = options.rc_peers.value_or(64);
    return AddWorker(std::move(options), core::HostId{++last_host});
  }

  std::uint64_t last_host = 100;
  Worker& hub = AddWorker({.name = "hub", .log = LogLevel::kInfo, .rc_peers = 2});
  Worker& remote = AddWorker();
  Worker& neighbour = AddWorker();
  Worker& crowded = AddWorker();
  Worker& plain = AddWorker();
  std::array<Link, 4> links{Connect(hub, neighbour), Connect(hub, remote), Connect(hub, crowded),
                            Connect(hub, plain)};
};
TOWLINE_RUN_ON(Named("rc_mixed_model", "rc_mixed_mlx5_model"), Mixing);

TEST_P(Mixing, EachEndpointTakesTheBestThatWorksAndSaysWhy) {
  const std::string elsewhere =
      "not shm: the peer is on another host, or in another network namespace";
  const std::vector<std::pair<std::string, std::string>> expected = {
      {"shm", "the first choice"},
      {"rc", elsewhere},
      {crowd_transport(), elsewhere + "; not rc: the peer has many peers on it"},
      {"memory", elsewhere + "; not rc: the peer does not offer it"}};
  const std::array peers{&neighbour, &remote, &crowded, &plain};
  for (std::size_t i = 0; i < links.size(); ++i) {
    const auto& [transport, reason] = expected[i];
    EXPECT_EQ(links[i].client.transport(), transport);
    EXPECT_EQ(links[i].server.transport(), transport);
    EXPECT_CONTAINS(links[i].client.transport_reason(), reason);
    EXPECT_EQ(links[i].server.transport_reason(), "the peer chose it");
    EXPECT_CONTAINS(log(), absl::StrCat("over ", transport, " (", reason));
    EXPECT_OK(Await(links[i].client.Close()));
    RunUntilQuiet();
    const Address address = Must(peers[i]->Advertise());
    for (const Address& form : {address, address.Compact()}) {
      Endpoint by_address = Must(hub.Connect(form));
      EXPECT_OK(Await(by_address.Flush()));
      EXPECT_EQ(by_address.transport(), transport);
      EXPECT_CONTAINS(by_address.transport_reason(), reason);
      EXPECT_OK(Await(by_address.Close()));
      RunUntilQuiet();
    }
  }
}

TEST_P(Mixing, ABurstOfConnectsInEitherDirectionTakesNoMoreRcPeersThanTheLimit) {
  for (const auto& [outward, compact] : {std::pair(true, false), {true, true}, {false, false}}) {
    const auto address_of = [compact](Worker& worker) {
      return compact ? Must(worker.Advertise()).Compact() : Must(worker.Advertise());
    };
    Worker& centre = AddRemote({.rc_peers = 5});
    std::deque<Endpoint> endpoints;
    for (int i = 0; i < 20; ++i) {
      Worker& other = AddRemote();
      endpoints.push_back(outward ? Must(centre.Connect(address_of(other)))
                                  : Must(other.Connect(address_of(centre))));
    }
    std::map<std::string_view, int> counts;
    for (Endpoint& endpoint : endpoints) {
      EXPECT_OK(Await(endpoint.Flush()));
      ++counts[endpoint.transport()];
    }
    EXPECT_LE(counts["rc"], 5);
    if (outward) EXPECT_EQ(counts["rc"], 5);
    EXPECT_EQ(counts["rc"] + counts[crowd_transport()], 20);
  }
}

TEST_P(Mixing, ACrowdedWorkerStillPrefersRcToTheLastResort) {
  EXPECT_EQ(ByAddress(AddRemote({.transports = "rc,memory"}), crowded).transport(), "rc");
  EXPECT_EQ(ByAddress(crowded, AddRemote({.transports = "rc,memory"})).transport(), "rc");
  if (!Has("mlx5")) return;
  Worker& other_back_end = AddRemote({.dc_back_end = DcBackEnd::kRc});
  EXPECT_EQ(ByAddress(other_back_end, crowded).transport(), "rc");
  EXPECT_EQ(ByAddress(crowded, AddRemote({.dc_back_end = DcBackEnd::kRc})).transport(), "rc");
}

TEST_P(Mixing, APeerThatComputesIsWaitedForOnTheBestTransport) {
  for (const auto& [peer, transport] : {std::pair(&neighbour, "shm"), {&remote, "rc"}}) {
    Endpoint endpoint = Must(hub.Connect(Must(peer->Advertise())));
    Pause(*peer);
    RunFor(20s);
    Resume(*peer);
    EXPECT_OK(Await(endpoint.Flush()));
    EXPECT_EQ(endpoint.transport(), transport);
  }
}

TEST_P(Mixing, WhenRdmaIsCutOffItFallsBackAndSaysSo) {
  fabric().faults().partitioned = true;
  const Endpoint endpoint = ByAddress(hub, remote);
  EXPECT_EQ(endpoint.transport(), "memory");
  EXPECT_CONTAINS(endpoint.transport_reason(), "not rc: no connection within 2 s");
}

TEST_P(Mixing, WildcardReceivesKeepEachPeersOrderAcrossTransports) {
  constexpr std::uint32_t kEach = 20;
  const Buffer data = Pattern(kRendezvousSize);
  const auto size_of = [](std::size_t i) { return i % 3 == 0 ? kRendezvousSize : i * i * i; };
  std::deque<Request> sends;
  for (std::uint32_t i = 0; i < kEach; ++i) {
    for (Link& link : links) {
      sends.push_back(link.server.Send(1, Bytes(data).first(size_of(i)), {.immediate = i}));
    }
  }
  std::map<EndpointId, std::uint32_t> next;
  for (std::size_t i = 0; i < sends.size(); ++i) {
    Buffer buffer(kRendezvousSize);
    const Envelope message = Await(hub.Receive(1, buffer)).envelope;
    ASSERT_EQ(message.immediate, next[message.source]++);
    const std::size_t size = size_of(message.immediate);
    EXPECT_TRUE(SameBytes(Bytes(buffer).first(message.length), Bytes(data).first(size)));
  }
  for (Request& send : sends) EXPECT_OK(Await(send));
}

TEST_P(Mixing, OneRegionServesEveryTransportAndOneRevokeStopsThemAll) {
  Region region = Must(hub.Allocate(kKiB));
  const RemoteKey key = region.key();
  std::deque<Request> adds;
  for (int i = 0; i < 50; ++i) {
    for (Link& link : links) adds.push_back(link.server.Atomic64(key, 0, AtomicOp::kAdd, 1));
  }
  std::set<std::uint64_t> fetched;
  for (Request& add : adds) fetched.insert(Await(add).fetched);
  EXPECT_EQ(fetched.size(), adds.size());

  // A mapping or a device needs nothing of the hub.
  Pause(hub);
  for (Link& link : std::span(links).first(Has("mlx5") ? 3 : 2)) {
    EXPECT_OK(Await(link.server.Put(key, 8, BytesOf("direct"))));
  }
  Resume(hub);
  region.Revoke();
  for (Link& link : links) {
    EXPECT_FAILS(Await(link.server.Put(key, 8, BytesOf("denied"))), Code::kRemoteAccess);
  }
  EXPECT_TRUE(SameBytes(region.bytes().subspan(8, 6), BytesOf("direct")));
}

TEST_P(Mixing, AReadIntoARegionThatMovesMeanwhileLandsInItsNewPages) {
  const Buffer data = Pattern(8 * kMiB);
  Region region = Must(hub.Allocate(data.size(), {.rights = {.get = true}}));
  Buffer glimpse(1);
  EXPECT_OK(Await(links[0].server.Get(region.key(), 0, glimpse)));
  const Region source = Must(remote.Allocate(data.size()));
  std::ranges::copy(data, source.bytes().begin());
  Request get = links[1].client.Get(source.key(), 0, region.bytes());
  region.Revoke();
  EXPECT_OK(Await(get));
  EXPECT_TRUE(SameBytes(region.bytes(), data));
}

TEST_P(Mixing, LosingTheAdapterMovesItsEndpointsToTheLastResort) {
  fabric().Unplug("model0");
  for (Link& link : links) {
    ExpectTraffic(link.client, link.server, kRendezvousSize);
    ExpectTraffic(link.server, link.client, kRendezvousSize);
  }
  EXPECT_EQ(links[1].client.transport(), "memory");
  EXPECT_EQ(links[2].client.transport(), "memory");
  EXPECT_EQ(ByAddress(hub, remote).transport(), "memory");
}

}  // namespace
}  // namespace towline::test
