// Messages from regions on adapters that have no memory windows (G2, G9).
#include "core/base/wire.h"
#include "support/testbed.h"
#include "transport/ib_rc/served_reads.h"

namespace towline::test {
namespace {

class ServedReads : public PairTest {
 protected:
  static constexpr std::size_t kSize = 600 * kKiB;

  ServedReads() { CopyTo(pool.bytes(), Pattern(pool.bytes().size())); }

  Bytes source() const { return pool.bytes().first(kSize); }
  void Start() {
    FillWithPoison(sink.bytes());
    receive = to_alice.Receive(1, sink.bytes());
    send = to_bob.Send(1, source());
  }
  void Finish() {
    ASSERT_OK(Await(receive));
    ASSERT_OK(Await(send));
    ASSERT_TRUE(SameBytes(sink.bytes(), source()));
  }
  // Until the device has been given the answer to the next request. It then cannot send that.
  void CutOffAtTheAnswer() {
    fabric().faults().tamper = [this](const std::vector<std::byte>& packet) {
      if (IsRequest(packet)) fabric().faults().only_datagrams_pass = true;
    };
    RunUntil([this] { return fabric().faults().only_datagrams_pass; });
    fabric().faults().tamper = nullptr;
    RunUntilQuiet();
  }
  static bool IsRequest(Bytes packet) {
    return packet.size() == rc::ReadRequest::kBytes &&
           (core::Load<std::uint64_t>(packet.data()) & rc::kServedAddressBit) != 0;
  }

  const Region pool = Must(alice.Allocate(2 * kSize, {.rights = {}}));
  const Region sink = Must(bob.Allocate(kSize, {.rights = {}}));
  Request send;
  Request receive;
};
TOWLINE_RUN_ON(Named("rc_bnxt_model", "rc_hfi1_model"), ServedReads);

TEST_P(ServedReads, RegisterNothingAndTakeNoPacketsForTheirData) {
  Start();
  Finish();
  const model::Tally start = fabric().tally();
  for (int round = 0; round < 100; ++round) {
    Start();
    Finish();
  }
  EXPECT_EQ(fabric().tally().allocations, start.allocations);
  EXPECT_LT(fabric().tally().sends - start.sends, 100 * 16);
}

TEST_P(ServedReads, AreNotUsedForAListOfSmallPieces) {
  int requests = 0;
  fabric().faults().tamper = [&](Bytes packet) { requests += IsRequest(packet) ? 1 : 0; };
  for (const std::size_t size : {std::size_t{512}, 4 * kKiB, 60 * kKiB}) {
    std::vector<MutableBytes> pieces;
    for (std::size_t offset = 0; offset < kSize; offset += size) {
      pieces.push_back(sink.bytes().subspan(offset, size));
    }
    FillWithPoison(sink.bytes());
    receive = to_alice.Receive(1, pieces);
    send = to_bob.Send(1, source());
    Finish();
    EXPECT_EQ(requests, size < 16 * kKiB ? 0 : 10);
  }
  fabric().faults().tamper = nullptr;
}

TEST_P(ServedReads, OpenNothingOfTheRegionBeyondTheirMessage) {
  Quieten();
  const std::array<std::function<void(rc::ReadRequest&)>, 4> forgeries{
      [](auto& request) { request.address += 1; }, [](auto& request) { request.address -= 1; },
      [](auto& request) { request.size = UINT32_MAX; }, [](auto& request) { request.key ^= 1; }};
  for (const auto& forge : forgeries) {
    link = Connect(alice, bob);
    fabric().faults().tamper = [&forge](std::vector<std::byte>& packet) {
      if (!IsRequest(packet)) return;
      rc::ReadRequest request = rc::ReadRequest::Decode(packet.data());
      forge(request);
      request.EncodeTo(packet.data());
    };
    Start();
    EXPECT_FAILS(Await(send), Code::kDevice);
    EXPECT_FALSE(Await(receive).ok());
    EXPECT_TRUE(SameBytes(sink.bytes(), Poison(kSize)));
    fabric().faults().tamper = nullptr;
  }
}

TEST_P(ServedReads, WaitForASenderThatComputesWithNoFailover) {
  Start();
  Finish();
  for (int steps = 0; steps < 6; ++steps) {
    Start();
    for (int step = 0; step < steps; ++step) Step();
    Pause(alice);
    RunFor(1min);
    Resume(alice);
    Finish();
  }
  EXPECT_EQ(to_alice.counters().failovers, 0);
}

TEST_P(ServedReads, ACancelThatStopsTheServerDelaysTheNextMessageByNoTimeout) {
  Start();
  CutOffAtTheAnswer();
  send.Cancel();
  fabric().faults().only_datagrams_pass = false;
  EXPECT_FAILS(Await(receive), Code::kWithdrawn);
  const Duration start = now();
  Start();
  Finish();
  EXPECT_LT(now() - start, 500ms);
}

TEST_P(ServedReads, OneThatHasLostItsServerIsAskedAgain) {
  Start();
  Finish();
  Start();
  fabric().faults().work = [sends = 0](ibv_wr_opcode opcode) mutable {
    // Packets have immediate data, so the second plain send is the answer.
    return opcode == IBV_WR_SEND && ++sends == 2 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
  };
  const std::uint64_t wirings = fabric().tally().wirings;
  Finish();
  EXPECT_EQ(fabric().tally().wirings - wirings, 2);
  EXPECT_EQ(to_alice.counters().failovers, 0);
}

TEST_P(ServedReads, WithNoMemoryToLockForTheirQueuePairsMessagesAreCopied) {
  Quieten();
  fabric().faults().memlock_bytes = fabric().tally().pinned_bytes;
  for (int round = 0; round < 3; ++round) {
    Start();
    Finish();
  }
  EXPECT_CONTAINS(log(), "goes on without a queue pair for RDMA");
}

}  // namespace
}  // namespace towline::test
