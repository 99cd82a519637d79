// "host:port" as people type it.
#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

class HostPort : public testing::Test, public Testbed {
 protected:
  HostPort() : Testbed("tcp") {}

  Result<Listener> Listen(std::string_view address) {
    return worker.Listen(address,
                         [this](ConnectionRequest request) { accepted = request.Accept(); });
  }

  Worker& worker = AddWorker();
  Endpoint accepted;
};

TEST_F(HostPort, CaseSpacesAndASchemeMakeNoDifferenceAndNoThreadIsStarted) {
  const auto threads = Resources::OfThisProcess().threads;
  const Listener listener = Must(Listen(" LocalHost:0\n"));
  const std::string port = std::to_string(listener.port());
  for (const std::string& address : {"127.0.0.1:" + port, "localhost:" + port + "\r\n",
                                     "  LOCALHOST : " + port, "TCP://127.0.0.1:" + port}) {
    EXPECT_OK(Await(Must(worker.Connect(address)).Close())) << address;
  }
  EXPECT_EQ(Resources::OfThisProcess().threads, threads);
}

TEST_F(HostPort, VersionSixGoesInBrackets) {
  const Result<Listener> listener = Listen("[::1]:0");
  if (!listener.ok()) GTEST_SKIP() << "this host has no IPv6 loopback: " << listener.status();
  EXPECT_EQ(listener->host_port(), "[::1]:" + std::to_string(listener->port()));
  EXPECT_OK(Await(Must(worker.Connect(listener->host_port())).Close()));
}

TEST_F(HostPort, ABadOneIsRefusedWithItsCause) {
  for (const auto& [address, cause] : std::vector<std::pair<std::string, std::string_view>>{
           {"", "has no port"},
           {"localhost", "has no port"},
           {"[::1]", "has no port"},
           {"localhost:", "needs a port from 1 to 65535"},
           {"localhost:0", "needs a port"},
           {"localhost:65536", "needs a port"},
           {"localhost:http", "needs a port"},
           {":7000", "has no host"},
           {"::1:7000", "is ambiguous"},
           {"udp://localhost:7000", "unknown scheme"},
           {std::string("localhost\0.x:7000", 17), "bad character"},
           {Must(worker.Advertise()).ToString(), "Address::Parse"}}) {
    const Status status = worker.Connect(address).status();
    EXPECT_FAILS(status, Code::kInvalidArgument) << address;
    EXPECT_CONTAINS(status.message(), cause);
  }
  EXPECT_CONTAINS(Listen(":0").status().message(), "*:port to listen on every interface");
}

TEST_F(HostPort, APortInUseIsNamed) {
  const Listener listener = Must(Listen(any_port()));
  const Status status = Listen(listener.host_port()).status();
  EXPECT_EQ(status.system_error(), EADDRINUSE);
  EXPECT_CONTAINS(status.ToString(), "cannot listen on " + listener.host_port());
}

}  // namespace
}  // namespace towline::test
