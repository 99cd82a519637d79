// Two ranks on one device connect to themselves and close, and then to each other. Nothing that
// names a dead queue pair may be offered again, and a refusal that can be retried is not fatal.
#include "support/testbed.h"
#include "support/ud_packets.h"

namespace towline::test {
namespace {

class CrossedConnects : public TransportTest {
 protected:
  WorkerOptions OnOneDevice() const {
    return {.devices = rdma_devices().empty() ? "lo" : rdma_devices().front()};
  }

  // Through a listener, so that it takes real connections, whose numbers are then free for reuse.
  void ConnectToSelfAndClose(Worker& worker) {
    Link self = Connect(worker, worker);
    ExpectTraffic(self.client, self.server);
    EXPECT_OK(Await(self.client.Close()));
    RunUntil([&worker] { return worker.counters().endpoints == 0; });
    RunUntilQuiet();
  }

  // The next two attempts come up, and are dropped unanswered.
  void RefuseTwice() {
    if (GetParam() == "memory") network().ResetConnections(2);
    if (!Has("model")) return;
    fabric().faults().work = [left = 2](ibv_wr_opcode opcode) mutable {
      const bool packet = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND;
      return packet && left-- > 0 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
    };
    if (transport() != "ud") return;
    fabric().faults().tamper = [left = 2](std::vector<std::byte>& packet) mutable {
      const std::optional<ConnectPacket> connect = ConnectPacket::Parse(packet);
      // The caller's packets then name no connection.
      if (connect && connect->is_reply && left-- > 0) {
        packet[ConnectPacket::kIdOffset + 5] ^= std::byte{1};
      }
    };
  }

  void ExpectOnePairThatWorks(Worker& first, Worker& second, std::optional<int> head_start) {
    int handlers_run = 0;
    RefuseTwice();
    Endpoint there = Must(first.Connect(Must(second.Advertise())));
    if (head_start) {
      RunUntil([steps = *head_start]() mutable { return steps-- == 0; });
    } else {
      ASSERT_OK(Await(there.Flush()));
    }
    Endpoint back = Must(second.Connect(Must(first.Advertise())));
    for (Endpoint* end : {&there, &back}) {
      end->OnEnd([&handlers_run](const Status&) { ++handlers_run; });
    }

    ExpectTraffic(there, back);
    ExpectTraffic(back, there, kRendezvousSize);
    RunUntilQuiet();
    EXPECT_EQ(handlers_run, 0);
    EXPECT_EQ(first.counters().endpoints + second.counters().endpoints, 2);
    EXPECT_OK(Await(there.Close()));
    RunUntil([&handlers_run] { return handlers_run == 2; });
  }
};
TOWLINE_RUN_ON(Transports(), CrossedConnects);

TEST_P(CrossedConnects, AfterLoopbackConnectionsOneWayAndBothWaysInEachOrder) {
  Worker& one = AddWorker(OnOneDevice());
  Worker& other = AddWorker(OnOneDevice());
  for (const std::optional<int> head_start : {std::optional<int>(), {0}, {1}, {3}, {6}}) {
    SCOPED_TRACE(head_start.value_or(-1));
    ConnectToSelfAndClose(one);
    ConnectToSelfAndClose(other);
    ExpectOnePairThatWorks(one, other, head_start);
    ExpectOnePairThatWorks(other, one, head_start);
  }
}

}  // namespace
}  // namespace towline::test
