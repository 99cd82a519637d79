// What only real devices can show: rdma_cm, the limit on locked memory, and the control thread.
#include <sys/resource.h>
#include <unistd.h>

#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

class OnDevices : public TransportTest {
 protected:
  // The IP address of the first device, as its peers see it.
  std::string ServersHost() { return Connect(client, server).client.peer_name(); }

  Worker& server = AddWorker();
  Worker& client = AddWorker();
};
TOWLINE_RUN_ON(std::vector<std::string_view>(RdmaDevices().empty() ? 0 : 1, "rc"), OnDevices);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OnDevices);

TEST_P(OnDevices, CallersMeetOverRdmaCmAndAreRefusedOnceTheListenerHasGone) {
  const std::string host = ServersHost();
  if (host.find('.') == std::string::npos) GTEST_SKIP() << host << " is not an IPv4 address";
  Endpoint accepted;
  Listener listener = Must(server.Listen(" RC://" + host + ":0\n", [&](ConnectionRequest request) {
    EXPECT_EQ(TextOf(request.private_data()), "who");
    accepted = request.Accept();
  }));
  const std::string address = listener.host_port();
  EXPECT_EQ(address, "rc://" + host + ":" + std::to_string(listener.port()));
  EXPECT_EQ(server.Listen(address, [](ConnectionRequest) {}).status().system_error(), EADDRINUSE);

  Endpoint dialled = Must(client.Connect(address, {.private_data = BytesOf("who")}));
  ASSERT_OK(Await(dialled.Flush()));
  EXPECT_EQ(dialled.transport(), "rc");
  ExpectTraffic(dialled, accepted, kRendezvousSize);
  listener = {};
  ExpectTraffic(accepted, dialled);

  const Status refusal = Await(Must(client.Connect(address)).Flush()).status;
  EXPECT_FAILS(refusal, Code::kRefused);
  EXPECT_EQ(refusal.system_error(), ECONNREFUSED);
  EXPECT_EQ(refusal.peer_name(), address);
}

TEST_P(OnDevices, RdmaCmRefusesLoopbackAndSaysWhatItTakes) {
  EXPECT_CONTAINS(server.Listen("rc://127.0.0.1:0", [](ConnectionRequest) {}).status().message(),
                  "RDMA device's network");
  EXPECT_CONTAINS(Await(Must(client.Connect("rc://localhost:7000")).Flush()).status.message(),
                  "RDMA device's network");
}

TEST_P(OnDevices, ALowLimitOnLockedMemoryIsNamedAndAutomaticChoiceFallsBackToTcp) {
  Child unprivileged([](const Line&) {
    const rlimit low{64 * kKiB, 64 * kKiB};
    constexpr uid_t kNobody = 65534;
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &low), 0);
    if (geteuid() == 0) ASSERT_EQ(setuid(kNobody), 0);  // The limit does not bind root.
    constexpr std::string_view kAdvice = "locked memory is limited to 64 KiB; raise `ulimit -l`";

    Testbed own("rc");
    EXPECT_CONTAINS(own.TryWorker().status().message(), kAdvice);
    const HostInfo info = Must(InspectHost({.devices = RdmaDevices().front()}));
    EXPECT_CONTAINS(std::ranges::find(info.devices, "rc", &HostInfo::Device::transport)->problem,
                    kAdvice);
    Worker& worker = own.AddWorker({.transports = "all"});
    EXPECT_CONTAINS(own.log(), kAdvice);
    const Link link = own.Connect(worker, own.AddWorker({.transports = "tcp"}));
    EXPECT_EQ(link.client.transport(), "tcp");
    EXPECT_CONTAINS(link.client.transport_reason(), kAdvice);
  });
  EXPECT_EQ(unprivileged.Join(), "exit 0");
}

TEST_P(OnDevices, AWorkerThatComputesStillConnectsAndItsThreadEndsWithIt) {
  const Resources baseline = Resources::OfThisProcess();
  Worker& busy = AddWorker();
  Worker& impatient = AddWorker({.peer_timeout = 3s});
  Pause(busy);
  Endpoint endpoint = Must(impatient.Connect(Must(busy.Advertise()), {.timeout = kForever}));
  RunFor(4s);
  Resume(busy);
  EXPECT_OK(Await(endpoint.Close()));
  busy = {};
  impatient = {};
  EXPECT_EQ(Resources::OfThisProcess(), baseline);
}

}  // namespace
}  // namespace towline::test
