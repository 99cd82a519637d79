// Reads that share a queue pair with sends and writes, and work that the device flushes: no read
// succeeds with part of its data, and a flush is never given as a cause (G1, G5).
#include "support/testbed.h"

namespace towline::test {
namespace {

// On soft-RoCE this shows something only under loss. The soft model always assumes the worst.
class MixedReads : public testing::TestWithParam<std::string_view>, public Testbed {
 protected:
  MixedReads() : Testbed(std::string(GetParam()) + "_soft") {}

  static constexpr std::size_t kSize = 1'148'576;
  static constexpr std::size_t kInFlight = 10;

  const Buffer data = Pattern(kSize);
  std::vector<Buffer> copies{kInFlight, Buffer(kSize)};
  Worker& bob = AddWorker();
  Link link = Connect(AddWorker(), bob);
  Endpoint& to_bob = link.client;
  Endpoint& to_alice = link.server;
  std::vector<Request> requests;

  void ExpectAllIntact() {
    for (Request& request : requests) EXPECT_OK(Await(request));
    for (const Buffer& copy : copies) EXPECT_TRUE(SameBytes(copy, data));
  }
};
TOWLINE_RUN_ON(RdmaDevices().empty() ? Named("rc_model", "dc_model") : Named("rc", "dc"),
               MixedReads);

TEST_P(MixedReads, LargeMessagesInFlightTogetherAllArrive) {
  for (Buffer& copy : copies) {
    requests.push_back(to_alice.Receive(1, copy));
    requests.push_back(to_bob.Send(1, data));
  }
  ExpectAllIntact();
}

TEST_P(MixedReads, GetsBetweenPutsAndMessagesAreWhole) {
  const Region source = Must(bob.Allocate(kSize));
  const Region sink = Must(bob.Allocate(8));
  std::ranges::copy(data, source.bytes().begin());
  for (Buffer& copy : copies) {
    requests.push_back(to_bob.Put(sink.key(), 0, BytesOf("x")));
    requests.push_back(to_bob.Send(1));
    requests.push_back(to_bob.Get(source.key(), 0, copy));
  }
  ExpectAllIntact();
}

using ReadCutShort = MixedReads;
TOWLINE_RUN_ON(Named("rc_model", "dc_model"), ReadCutShort);

TEST_P(ReadCutShort, DespiteTheFenceDoesNotSucceed) {
  const Region source = Must(bob.Allocate(64 * kKiB));
  Buffer copy(64 * kKiB);
  fabric().faults().reorders_acknowledgements = true;
  EXPECT_FAILS(Await(to_bob.Get(source.key(), 0, copy)), Code::kDevice);
}

// A depth of one has each read complete before the next is posted, unless the two belong together.
TEST_P(ReadCutShort, DoesNotSucceedEvenIfItsQueuePairIsReplacedAtAnyMoment) {
  fabric().AddDevice({.name = "shallow", .responder_depth = 1, .soft = true});
  Worker& shallow = AddWorker({.devices = "shallow", .log = LogLevel::kOff});
  Worker& reader = AddWorker({.devices = "model0", .log = LogLevel::kOff});
  const Region source = Must(shallow.Allocate(64 * kKiB));
  std::ranges::copy(Bytes(data).first(64 * kKiB), source.bytes().begin());
  for (int steps = 0; steps < 12; ++steps) {
    SCOPED_TRACE(steps);
    Link reading = Connect(reader, shallow);
    RunUntilQuiet();
    Region copy = Must(reader.Allocate(64 * kKiB));
    fabric().faults().reorders_acknowledgements = true;
    Request get = reading.client.Get(source.key(), 0, copy.bytes());
    fabric().faults().reorders_acknowledgements = false;
    RunUntil([left = steps]() mutable { return left-- == 0; });
    copy.Revoke();  // It replaces the queue pair, if a read is in flight.
    if (const Completion done = Await(get); done.ok()) {
      EXPECT_TRUE(SameBytes(copy.bytes(), source.bytes()));
    } else {
      EXPECT_FAILS(done, Code::kDevice);
    }
  }
}

using FencedRead = MixedReads;
TOWLINE_RUN_ON(Named("dc_model"), FencedRead);

TEST_P(FencedRead, IsNotStarvedByASteadyStreamOfMessages) {
  const Region source = Must(bob.Allocate(64 * kKiB));
  Buffer copy(64 * kKiB);
  std::vector<Request> sends;
  sends.push_back(to_bob.Send(1));
  Request get = to_bob.Get(source.key(), 0, copy);
  while (!get.done() && sends.size() < 1000) {
    sends.push_back(to_bob.Send(1));
    Step();
  }
  EXPECT_TRUE(get.done());
  for (Request& send : sends) EXPECT_OK(Await(send));
}

TEST_P(FencedRead, ThatIsCancelledHoldsUpNoMessage) {
  const Region source = Must(bob.Allocate(64 * kKiB));
  Buffer copy(64 * kKiB);
  const Request before = to_bob.Send(2);
  to_bob.Get(source.key(), 0, copy).Cancel();
  ExpectTraffic(to_bob, to_alice);
}

class FlushedWork : public PairTest {
 protected:
  // Has the device flush the next work of a large message that is, or is not, a read.
  void ExpectCause(bool of_read, std::string_view cause,
                   const std::function<void()>& meanwhile = {}) {
    link = Connect(alice, bob);
    RunUntilQuiet();
    const Buffer data(kRendezvousSize);
    Buffer copy(kRendezvousSize);
    Request send = to_alice.Send(1, data);
    RunUntil([this] { return to_bob.Probe(1).ok(); });
    RunUntilQuiet();
    fabric().faults().work = [=, armed = true](ibv_wr_opcode opcode) mutable {
      if ((opcode == IBV_WR_RDMA_READ) != of_read || !std::exchange(armed, false)) {
        return IBV_WC_SUCCESS;
      }
      if (meanwhile) meanwhile();
      return IBV_WC_WR_FLUSH_ERR;
    };
    Request stopped = of_read ? to_bob.Receive(1, copy)
                              : to_bob.Send(1, Bytes(), {.mode = SendMode::kSynchronous});
    const Completion done = Await(stopped);
    EXPECT_FAILS(done, Code::kDevice);
    EXPECT_CONTAINS(done.status.message(), cause);
    EXPECT_FALSE(Await(send).ok());
    fabric().faults().work = nullptr;
  }
};
TOWLINE_RUN_ON(Named("rc_model", "dc_model", "dc_mlx5_model"), FlushedWork);

TEST_P(FlushedWork, FailsWithTheEventThatStoppedItsQueuePairOrSaysThatThereWasNone) {
  for (const bool of_read : {true, false}) {
    fabric().faults().cause_of_flush = IBV_EVENT_QP_FATAL;
    ExpectCause(of_read, "local work queue catastrophic error");
    fabric().faults().cause_of_flush.reset();
    ExpectCause(of_read, "gives no reason");
  }
}

TEST_P(FlushedWork, FailsWithTheDeviceThoughItsCompletionComesFirst) {
  ExpectCause(true, "model0:1 has failed", [this] { fabric().Unplug("model0"); });
}

}  // namespace
}  // namespace towline::test
