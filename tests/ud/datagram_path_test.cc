// How UD uses its device, as the model counts it.
#include "support/testbed.h"

namespace towline::test {
namespace {

using DatagramPath = PairTest;
TOWLINE_RUN_ON(Named("ud_model"), DatagramPath);

TEST_P(DatagramPath, APingPongIsOneInlinePacketEachWay) {
  RunUntilQuiet();
  const model::Tally before = fabric().tally();
  for (int round = 0; round < 100; ++round) {
    ExpectTraffic(to_bob, to_alice, 8);
    ExpectTraffic(to_alice, to_bob, 8);
  }
  const std::uint64_t datagrams = fabric().tally().datagrams - before.datagrams;
  EXPECT_LE(datagrams, 210);
  EXPECT_EQ(fabric().tally().inlined_datagrams - before.inlined_datagrams, datagrams);
}

TEST_P(DatagramPath, BulkDataFillsItsPacketsSharesDoorbellsAndIsSentOnce) {
  const model::Tally before = fabric().tally();
  ExpectTraffic(to_bob, to_alice, 4 * kMiB);
  const std::uint64_t datagrams = fabric().tally().datagrams - before.datagrams;
  EXPECT_LT(datagrams, 1024 * 12 / 10);
  EXPECT_LT(fabric().tally().datagram_doorbells - before.datagram_doorbells, datagrams / 4);
  EXPECT_EQ(alice.counters().packets_resent, 0);
}

TEST_P(DatagramPath, MorePeersTakeNoMoreOfTheDevice) {
  const model::Tally before = fabric().tally();
  std::vector<Link> links(50);
  for (Link& more : links) more = Connect(alice, bob);
  EXPECT_EQ(fabric().tally().objects, before.objects);
  EXPECT_EQ(fabric().tally().pinned_bytes, before.pinned_bytes);
}

TEST_P(DatagramPath, ManySendersToOneReceiverSeldomOverflowIt) {
  constexpr std::size_t kSenders = 40;
  const Buffer data = Pattern(kMiB);
  std::vector<Link> links(kSenders);
  for (Link& sender : links) sender = Connect(AddWorker(), bob);

  const model::Tally before = fabric().tally();
  std::vector<Buffer> buffers(kSenders, Buffer(kMiB));
  std::vector<Request> requests;
  for (std::size_t i = 0; i < kSenders; ++i) {
    requests.push_back(links[i].server.Receive(1, buffers[i]));
    requests.push_back(links[i].client.Send(1, data));
  }
  for (Request& request : requests) EXPECT_OK(Await(request));
  for (const Buffer& buffer : buffers) EXPECT_TRUE(SameBytes(buffer, data));
  EXPECT_LT(fabric().tally().overflows - before.overflows,
            (fabric().tally().datagrams - before.datagrams) / 100);
}

using Fabrics = testing::TestWithParam<std::string_view>;
TOWLINE_RUN_ON(Named("ud_model", "dc_model"), Fabrics);

// A callee learns its way back from the header that the device puts before the first packet.
TEST_P(Fabrics, WorkOverInfiniBandAndIpv6AndBetweenMtusInEitherDirection) {
  const std::vector<std::vector<model::DeviceSpec>> fabrics = {
      {{.name = "a", .infiniband = true}, {.name = "b", .infiniband = true}},
      {{.name = "a", .gids = {{"2001:db8::1"}}}, {.name = "b", .gids = {{"2001:db8::2"}}}},
      {{.name = "a", .mtu = IBV_MTU_256}, {.name = "b", .max_inline = 0}}};
  for (const std::vector<model::DeviceSpec>& devices : fabrics) {
    Testbed bed(GetParam(), 0, devices);
    Worker& one = bed.AddWorker();
    Worker& other = bed.AddWorker();
    for (const auto& [caller, callee] : {std::pair(&one, &other), {&other, &one}}) {
      Testbed::Link each = bed.Connect(*caller, *callee);
      bed.ExpectTraffic(each.client, each.server, 100 * kKiB);
      bed.RunFor(1min);  // Liveness must find its way too.
      bed.ExpectTraffic(each.server, each.client, 100 * kKiB);
    }
  }
}

}  // namespace
}  // namespace towline::test
