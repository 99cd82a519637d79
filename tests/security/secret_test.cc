// Workers with a secret, on every transport (G9).

#include "absl/strings/str_cat.h"
#include "security/secrets.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

class Secrets : public TransportTest {
 protected:
  Secrets() { Quieten(); }

  Listener Serve(Worker& server) {
    return Must(server.Listen(any_port(), [this](ConnectionRequest request) {
      private_data.assign(request.private_data().begin(), request.private_data().end());
      accepted.push_back(request.Accept());
    }));
  }
  Status Dial(const std::string& secret, const Listener& listener) {
    Endpoint endpoint = Must(AddWorker({.secret = secret}).Connect(listener.host_port()));
    return Await(endpoint.Flush()).status;
  }

  std::deque<Endpoint> accepted;
  Buffer private_data;
};
TOWLINE_RUN_ON(RdmaDevices().empty()
                   ? Named("tcp", "shm", "rc_model", "ud_rough_model", "dc_model", "dc_mlx5_model")
                   : Named("rc", "ud", "dc"),
               Secrets);

TEST_P(Secrets, PeersThatShareOneConnectBothWaysWithTheLongestPrivateData) {
  Worker& server = AddWorker({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = absl::StrCat("  ", kOldSecret, "\r\n")});
  const Listener listener = Serve(server);
  const Buffer data = Pattern(kMaxPrivateDataBytes);
  Endpoint by_port = Must(client.Connect(listener.host_port(), {.private_data = data}));
  ASSERT_OK(Await(by_port.Flush()));
  EXPECT_TRUE(SameBytes(private_data, data));
  EXPECT_EQ(by_port.transport(), transport());
  EXPECT_EQ(by_port.lanes().at(0).encrypted, transport() == "tcp");
  ExpectTraffic(by_port, accepted.at(0), kRendezvousSize);

  Endpoint there = Must(client.Connect(Must(server.Advertise())));
  Endpoint back = Must(server.Connect(Must(client.Advertise())));
  ExpectTraffic(back, there);
}

TEST_P(Secrets, AMismatchIsNamedOnBothSidesAndTheApplicationSeesNobody) {
  const std::vector<std::tuple<const char*, const char*, const char*, const char*>> cases = {
      {kOldSecret, kNewSecret, "different secrets", "different secrets"},
      {"", kNewSecret, "the peer has a secret", "we have a secret"},
      {kOldSecret, "", "we have a secret", "the peer has a secret"}};
  for (const auto& [clients, servers, clients_error, servers_warning] : cases) {
    Worker& server = AddWorker({.secret = servers});
    Worker& client = AddWorker({.secret = clients});
    server.OnEndpoint([](Endpoint) { ADD_FAILURE(); });
    const Listener listener = Serve(server);
    for (const bool by_address : {false, true}) {
      const std::size_t logged = log().size();
      Endpoint endpoint = Must(by_address ? client.Connect(Must(server.Advertise()))
                                          : client.Connect(listener.host_port()));
      EXPECT_FAILS(Await(endpoint.Send(1)), Code::kAuthentication, Delivery::kNotDelivered);
      EXPECT_CONTAINS(endpoint.status().message(), clients_error);
      EXPECT_CONTAINS(log().substr(logged), servers_warning);
    }
    EXPECT_EQ(server.counters().secret_mismatches, 2);
    EXPECT_EQ(server.counters().endpoints, 0);
  }
  EXPECT_TRUE(accepted.empty());
}

TEST_P(Secrets, OneIsChangedWhileItsEndpointsGoOn) {
  Worker& server = AddWorker({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = kOldSecret});
  Link link = Connect(client, server);
  const Listener listener = Serve(server);
  EXPECT_EQ(server.SetSecret("short").code(), Code::kInvalidArgument);
  ASSERT_OK(server.SetSecret(absl::StrCat(kNewSecret, ", ", kOldSecret)));
  EXPECT_OK(Dial(kOldSecret, listener));
  EXPECT_OK(Dial(kNewSecret, listener));
  ASSERT_OK(server.SetSecret(kNewSecret));
  EXPECT_EQ(Dial(kOldSecret, listener).code(), Code::kAuthentication);
  EXPECT_OK(Dial(absl::StrCat(kOldSecret, "\n", kNewSecret), listener));
  ExpectTraffic(link.client, link.server);
  EXPECT_EQ(AddWorker().SetSecret(kNewSecret).code(), Code::kInvalidArgument);
}

using VirtualSecrets = Secrets;
TOWLINE_RUN_ON(Named("memory"), VirtualSecrets);

TEST_P(VirtualSecrets, AFileIsFollowedAndABadOneChangesNothing) {
  const SecretFile file(absl::StrCat(kOldSecret, "\n"));
  Worker& server = AddWorker({.secret_file = file.path()});
  const Listener listener = Serve(server);
  Link link = Connect(AddWorker({.secret = kOldSecret}), server);
  for (const char* text : {"", "half"}) {
    file.Write(text);
    RunFor(1s);
    EXPECT_OK(Dial(kOldSecret, listener));
  }
  EXPECT_CONTAINS(log(), "op=secret keeps what it has");
  // With no caller between the two changes.
  for (const char* text : {kNewSecret, ""}) {
    file.Write(text);
    RunFor(1100ms);
  }
  EXPECT_EQ(Dial(kOldSecret, listener).code(), Code::kAuthentication);
  EXPECT_OK(Dial(kNewSecret, listener));

  // The two no longer share a secret, but a further lane needs only the key of their session.
  network().ResetAllOf(0);
  ExpectTraffic(link.client, link.server);
  RunUntil([&link] { return link.client.counters().failovers == 1; });
}

TEST_P(VirtualSecrets, AThousandMismatchesMakeFewWarnings) {
  Worker& server = AddWorker({.secret = kOldSecret});
  Worker& client = AddWorker({.secret = kNewSecret});
  const Listener listener = Serve(server);
  std::vector<Endpoint> endpoints(1000);
  for (Endpoint& endpoint : endpoints) endpoint = Must(client.Connect(listener.host_port()));
  RunUntil([&] { return server.counters().secret_mismatches == endpoints.size(); });
  EXPECT_EQ(std::ranges::count(log(), '\n'), 5);
}

using RdmaSecrets = Secrets;
TOWLINE_RUN_ON(Named("rc_model", "dc_model", "ud_model"), RdmaSecrets);

TEST_P(RdmaSecrets, RequiringEncryptionKeepsBothSidesOffRdmaInAFailoverToo) {
  const std::string both = absl::StrCat(std::string(transport()), ",memory");
  Worker& strict =
      AddWorker({.transports = both, .secret = kOldSecret, .encryption = Encryption::kRequire});
  Worker& lax = AddWorker({.transports = both, .secret = kOldSecret});
  std::array links{Connect(strict, lax), Connect(lax, strict)};
  RunFor(1s);
  network().ResetAllOf(0);
  for (Link& link : links) {
    ExpectTraffic(link.client, link.server, kRendezvousSize);
    EXPECT_EQ(link.client.counters().failovers, 1);
    for (const LaneInfo& lane : link.client.lanes()) EXPECT_EQ(lane.transport, "memory");
  }
  EXPECT_EQ(fabric().tally().rdma_bytes + fabric().tally().datagrams, 0);
  EXPECT_CONTAINS(
      TryWorker({.secret = kOldSecret, .encryption = Encryption::kRequire}).status().message(),
      "no transport in TOWLINE_TRANSPORTS encrypts");
}

}  // namespace
}  // namespace towline::test
