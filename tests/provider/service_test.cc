// Endpoints that are named by a node and a service.
#include <netinet/in.h>
#include <poll.h>

#include "provider/fabric_test.h"

namespace towline::test {
namespace {

Info SocketHints() {
  Info hints = Hints();
  hints->addr_format = FI_SOCKADDR_IN;
  return hints;
}

std::string PortOf(const void* name) {
  sockaddr_in address{};
  std::memcpy(&address, name, sizeof address);
  EXPECT_EQ(ntohl(address.sin_addr.s_addr), INADDR_LOOPBACK);
  return std::to_string(ntohs(address.sin_port));
}

TEST(GetInfo, TakesANodeAndServiceAsTypedForEitherEnd) {
  const Info far = Offer(SocketHints(), fi_version(), " LocalHost", "7000\r\n");
  ASSERT_NE(far, nullptr);
  EXPECT_EQ(PortOf(far->dest_addr), "7000");
  EXPECT_NE(far->src_addr, nullptr);
  const Info near = Offer(SocketHints(), fi_version(), "127.0.0.1", "7001", FI_SOURCE);
  ASSERT_NE(near, nullptr);
  EXPECT_EQ(PortOf(near->src_addr), "7001");
  EXPECT_EQ(near->dest_addr, nullptr);
  for (const char* whole : {"127.0.0.1:7002", "fi_sockaddr_in://127.0.0.1:7002"}) {
    const Info named = Offer(SocketHints(), fi_version(), whole);
    ASSERT_NE(named, nullptr);
    EXPECT_EQ(PortOf(named->dest_addr), "7002");
  }
  EXPECT_EQ(Offer(SocketHints(), fi_version(), "127.0.0.1", "70000"), nullptr);
  EXPECT_EQ(Offer(SocketHints(), fi_version(), "localhost", "7000", FI_NUMERICHOST), nullptr);
}

class Service : public FabricTest {
 protected:
  Service() : FabricTest(SocketHints()) {}

  fi_addr_t Insert(const std::string& port) {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    EXPECT_EQ(fi_av_insertsvc(addresses.get(), "127.0.0.1", port.c_str(), &address, 0, nullptr), 1);
    return address;
  }
};
TOWLINE_RUN_ON(Named("tcp", "shm"), Service);

TEST_P(Service, SocketAddressesServeBothWaysAndAsSources) {
  for (const auto& [from, to] : {std::pair(&alice, &bob), std::pair(&bob, &alice)}) {
    RequireZero(Call(fi_trecvmsg, *to, FI_ADDR_UNSPEC, {}, 1, 0));
    RequireZero(Insist([&, from = from, to = to] {
      return fi_tinject(from->endpoint.get(), nullptr, 0, to->address, 1);
    }));
    EXPECT_EQ(Next(*to).err, 0);
    EXPECT_EQ(source, from->address);
  }
}

TEST_P(Service, TwoNamesOfOnePeerKeepTheOrderOfMessages) {
  const std::array names{bob.address, Insert(PortOf(bob.name.data()))};
  for (std::uint64_t i = 0; i < 10; ++i) {
    RequireZero(Insist([&] { return fi_tinjectdata(a, nullptr, 0, i, names[i % 2], 1); }));
  }
  for (std::uint64_t i = 0; i < 10; ++i) {
    RequireZero(Insist([&] { return Call(fi_trecvmsg, bob, alice.address, {}, 1, 0); }));
    EXPECT_EQ(Next(bob).data, i);
  }
}

TEST_P(Service, ADirectedReceiveTakesTheMessageOfAPeerThatHasGone) {
  RequireZero(Insist([&] { return fi_tinject(a, nullptr, 0, bob.address, 1); }));
  alice.endpoint.reset();
  Progress();
  RequireZero(Call(fi_trecvmsg, bob, alice.address, {}, 1, 0));
  EXPECT_EQ(Next(bob).err, 0);
  EXPECT_EQ(source, alice.address);
}

TEST_P(Service, AnEventLoopNeverSleepsWhileARefusedCallWouldSucceed) {
  std::array queues{&alice.queue->fid, &bob.queue->fid};
  std::array<pollfd, 2> news{{{.events = POLLIN}, {.events = POLLIN}}};
  for (std::size_t i = 0; i < 2; ++i) RequireZero(fi_control(queues[i], FI_GETWAIT, &news[i].fd));
  const auto inject = [&] { return fi_tinject(a, nullptr, 0, bob.address, 1); };
  while (inject() == -FI_EAGAIN) {
    for (int i = 0; i < 5; ++i) Progress();
    if (fi_trywait(fabric.get(), queues.data(), 2) != 0) continue;
    if (poll(news.data(), 2, 0) == 0) ASSERT_EQ(inject(), -FI_EAGAIN);
  }
}

TEST_P(Service, ACallFailsWhileNobodyIsThereAndWorksOnceSomebodyIs) {
  const Info same_place =
      Offer(SocketHints(), fi_version(), "127.0.0.1", PortOf(bob.name.data()).c_str(), FI_SOURCE);
  fid_ep* second = nullptr;
  testing::internal::CaptureStderr();
  EXPECT_EQ(fi_endpoint(domain.get(), same_place.get(), &second, nullptr), -FI_EADDRINUSE);
  EXPECT_CONTAINS(testing::internal::GetCapturedStderr(), "in use");

  const fi_addr_t address = bob.address;
  const auto send = [&] { return Call(fi_tsendmsg, alice, address, {}, 1, FI_TRANSMIT_COMPLETE); };
  bob.endpoint.reset();
  EXPECT_EQ(Insist(send), -FI_ECONNREFUSED);
  bob = Bound(*same_place, domain.get(), addresses.get());
  Enable(bob);
  RequireZero(Insist(send));
  EXPECT_EQ(Next(alice).err, 0);
}

}  // namespace
}  // namespace towline::test
