// Tagged messages: every byte, once (G1), in order (G3).
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <thread>

#include "support/testbed.h"

namespace towline::test::placed {
namespace {

using Tagged = PairTest;
TOWLINE_RUN_ON(Transports(), Tagged);

// Around every threshold that a transport or the protocol is likely to have.
std::vector<std::size_t> EdgeSizes() {
  std::vector<std::size_t> sizes = {0};
  for (std::size_t power = 2; power <= 2 * kMiB; power *= 2) {
    sizes.insert(sizes.end(), {power - 1, power, power + 1});
  }
  return sizes;
}

TEST_P(Tagged, EverySizeArrivesIntactWhetherOrNotItIsExpected) {
  for (const bool expected : {true, false}) {
    for (const std::size_t size : EdgeSizes()) {
      SCOPED_TRACE(size);
      const Buffer data = Pattern(size, size);
      Buffer buffer = Poison(size + 16);
      Request receive = expected ? to_alice.Receive(7, buffer) : Request();
      Request send = to_bob.Send(7, data);
      if (!expected) {
        RunUntil([this] { return bob.Probe(7).ok(); });
        receive = to_alice.Receive(7, buffer);
      }
      const Completion received = Await(receive);
      ASSERT_OK(received);
      ASSERT_OK(Await(send));
      EXPECT_EQ(received.envelope.length, size);
      EXPECT_TRUE(SameBytes(Bytes(buffer).first(size), data));
      EXPECT_TRUE(SameBytes(Bytes(buffer).subspan(size), Poison(16)));
    }
  }
}

TEST_P(Tagged, TheEnvelopeTellsTagImmediateAndSource) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    Buffer data(size);
    Buffer buffer(size);
    Request send = to_bob.Send(0xfedcba9876543210, data, {.immediate = 0x89abcdef});
    const Envelope message = Await(bob.Receive(kAnyTag, buffer)).envelope;
    EXPECT_EQ(message.tag, 0xfedcba9876543210);
    EXPECT_EQ(message.immediate, 0x89abcdef);
    EXPECT_EQ(message.source, to_alice.id());
    EXPECT_EQ(message.sender, alice.id());
  }
}

TEST_P(Tagged, MessagesMatchInTheOrderSentWhateverTheirProtocol) {
  const std::array<std::size_t, 7> sizes = {kRendezvousSize, 1,       0, 3 * kMiB,
                                            kEagerSize,      200'000, 0};
  std::deque<Buffer> data;
  std::vector<Request> sends;
  for (const std::size_t size : sizes) {
    data.push_back(Pattern(size, data.size()));
    sends.push_back(
        to_bob.Send(1, data.back(), {.mode = test::SynchronousIf(data.size() % 3 == 0)}));
  }
  for (const Buffer& expected : data) {
    Buffer buffer(3 * kMiB);
    const Completion received = Await(to_alice.Receive(1, buffer));
    ASSERT_OK(received);
    EXPECT_TRUE(SameBytes(Bytes(buffer).first(received.envelope.length), expected));
  }
  for (Request& send : sends) EXPECT_OK(Await(send));
}

TEST_P(Tagged, AMessageTakesTheOldestReceiveThatAdmitsIt) {
  Request other = bob.Receive(0x21);
  Request masked = bob.Receive({0x10, 0xf0}, MutableBytes());
  Request exact = to_alice.Receive(0x12);
  Request any = bob.Receive(kAnyTag);
  std::uint32_t serial = 0;
  for (Request* receive : {&masked, &exact, &any}) {
    EXPECT_OK(Await(to_bob.Send(0x12, Bytes(), {.immediate = ++serial})));
    EXPECT_EQ(Await(*receive).envelope.immediate, serial);
  }
  EXPECT_FALSE(other.done());
}

TEST_P(Tagged, ADirectedReceiveIgnoresOtherPeers) {
  Link carols = Connect(AddWorker(), bob);
  Request directed = to_alice.Receive(1);
  Request from_carol = carols.client.Send(1);
  RunUntil([this] { return bob.Probe(1).ok(); });
  EXPECT_FALSE(directed.done());
  EXPECT_FAILS(to_alice.Probe(1), Code::kNoMessage);

  Request from_alice = to_bob.Send(1);
  EXPECT_EQ(Await(directed).envelope.sender, alice.id());
  EXPECT_EQ(Await(bob.Receive(1)).envelope.source, carols.server.id());
}

TEST_P(Tagged, GatherAndScatterNeedNotAgreeOnTheirPieces) {
  for (const std::size_t size : {5 * kKiB, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    // More pieces than one system call takes, and empty ones among them.
    std::vector<Bytes> from = {{}};
    std::vector<MutableBytes> to = {{}};
    for (std::size_t at = 0; at < size; at += 3) {
      from.push_back(Bytes(data).subspan(at, std::min<std::size_t>(3, size - at)));
    }
    for (std::size_t at = 0; at < size; at += 1500) {
      to.push_back(MutableBytes(buffer).subspan(at, std::min<std::size_t>(1500, size - at)));
      to.emplace_back();
    }
    Request receive = to_alice.Receive(1, to);
    Request send = to_bob.Send(1, from);
    from = {};
    to = {};
    EXPECT_OK(Await(receive));
    EXPECT_OK(Await(send));
    EXPECT_TRUE(SameBytes(buffer, data));
  }
}

TEST_P(Tagged, TruncationIsAnErrorWithTheTrueLength) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    for (const bool synchronous : {false, true}) {
      const Buffer data = Pattern(size);
      Buffer buffer = Poison(size);
      Request receive = to_alice.Receive(1, MutableBytes(buffer).first(size / 2));
      Request send = to_bob.Send(1, data, {.mode = test::SynchronousIf(synchronous)});
      EXPECT_FAILS(Await(receive), Code::kTruncated);
      EXPECT_EQ(receive.Wait().envelope.length, size);
      EXPECT_TRUE(SameBytes(Bytes(buffer).first(size / 2), Bytes(data).first(size / 2)));
      EXPECT_TRUE(SameBytes(Bytes(buffer).subspan(size / 2), Poison(size / 2)));
      EXPECT_FAILS(Await(send), synchronous ? Code::kTruncated : Code::kOk);
    }
  }
  EXPECT_OK(Await(to_bob.Flush()));
}

TEST_P(Tagged, ASynchronousSendWaitsForItsReceive) {
  for (const std::size_t size : {std::size_t{0}, kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    Request send = to_bob.Send(1, data, {.mode = SendMode::kSynchronous});
    RunUntil([this] { return bob.Probe(1).ok(); });
    RunUntilQuiet();
    EXPECT_FALSE(send.done());

    Request receive = to_alice.Receive(1, buffer);
    EXPECT_OK(Await(send));
    EXPECT_TRUE(receive.done());
    EXPECT_TRUE(SameBytes(buffer, data));
  }
}

TEST_P(Tagged, AConfirmedSendWaitsForThePeersLibraryAndNotForAReceive) {
  const Buffer data = Pattern(kEagerSize);
  Buffer buffer(kEagerSize);
  Pause(bob);
  Request send = to_bob.Send(1, data, {.mode = SendMode::kConfirmed});
  RunUntilQuiet();
  EXPECT_FALSE(send.done());
  Resume(bob);
  EXPECT_OK(Await(send));
  to_bob.Abort();
  EXPECT_OK(bob.Receive(1, buffer).Wait());
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_P(Tagged, AConfirmedSendAboveTheEagerLimitWaitsForItsReceive) {
  const Buffer data = Pattern(kRendezvousSize);
  Buffer buffer(kRendezvousSize);
  Request send = to_bob.Send(1, data, {.mode = SendMode::kConfirmed});
  Request receive = to_alice.Receive(1, buffer);
  EXPECT_OK(Await(send));
  EXPECT_TRUE(receive.done());
  EXPECT_TRUE(SameBytes(buffer, data));
}

TEST_P(Tagged, AConfirmedSendIsNotToldOfTruncation) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Request send = to_bob.Send(1, data, {.mode = SendMode::kConfirmed});
    EXPECT_FAILS(Await(to_alice.Receive(1)), Code::kTruncated);
    EXPECT_OK(Await(send));
  }
}

TEST_P(Tagged, ProbeLooksAndClaimTakesOutOfMatching) {
  EXPECT_FAILS(bob.Probe(kAnyTag), Code::kNoMessage);
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Request send = to_bob.Send(3, data);
    RunUntil([this] { return bob.Probe(3).ok(); });
    EXPECT_EQ(Must(to_alice.Probe(kAnyTag)).length, size);

    Message message = ClaimNow(to_alice, 3);
    Request bystander = bob.Receive(3);
    Buffer buffer(message.envelope().length);
    EXPECT_OK(Await(message.Receive(buffer)));
    EXPECT_TRUE(SameBytes(buffer, data));
    EXPECT_FAILS(Await(message.Receive(buffer)), Code::kStaleHandle);
    EXPECT_FALSE(bystander.done());
  }
}

TEST_P(Tagged, AClaimWaitsForItsMessageInTurnWithTheReceives) {
  for (const std::size_t size : {std::size_t{0}, std::size_t{8}, kEagerSize, kRendezvousSize}) {
    Message message;
    Request claim = to_alice.Claim(3, message);
    Request behind = bob.Receive(3);
    const Buffer data = Pattern(size);
    Request first = to_bob.Send(3, data, {.immediate = 1});
    Request second = to_bob.Send(3, Bytes(), {.immediate = 2});
    EXPECT_EQ(Await(behind).envelope.immediate, 2);
    EXPECT_EQ(Await(claim).envelope.length, size);
    Buffer buffer(size);
    EXPECT_OK(Await(message.Receive(buffer)));
    EXPECT_TRUE(SameBytes(buffer, data));
    EXPECT_OK(Await(first));
  }
}

TEST_P(Tagged, AClaimThatGetsNothingEndsAsAReceiveDoes) {
  Message message;
  EXPECT_FAILS(Await(bob.Claim(1, message).WithTimeout(1ms)), Code::kDeadline);
  Request directed = to_alice.Claim(1, message);
  EXPECT_OK(Await(to_bob.Close()));
  EXPECT_FAILS(Await(directed), Code::kPeerClosed);
  Request wildcard = bob.Claim(1, message);
  bob.Shutdown();
  EXPECT_FAILS(wildcard.Wait(), Code::kAborted);
  EXPECT_FALSE(message);
}

TEST_P(Tagged, AMessageClaimedDuringACloseDoesNotHoldItUp) {
  Message message;
  Request claim = to_alice.Claim(1, message);
  Buffer data(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  EXPECT_OK(Await(to_alice.Close()));
  EXPECT_FAILS(Await(send), Code::kPeerClosed, Delivery::kNotDelivered);
  EXPECT_OK(Await(claim));
  EXPECT_FAILS(Await(message.Receive(data)), Code::kClosed);
}

TEST_P(Tagged, DroppingAClaimedMessageDeclinesIt) {
  const Buffer data(kRendezvousSize);
  Request send = to_bob.Send(1, data);
  Message message;
  EXPECT_OK(Await(bob.Claim(1, message)));
  message = {};
  EXPECT_FAILS(Await(send), Code::kDeclined, Delivery::kNotDelivered);
  EXPECT_OK(Await(to_bob.Close()));
}

TEST_P(Tagged, AClaimThatIsPutBackKeepsItsPlaceOrGoesToAWaitingReceive) {
  for (const std::size_t size : {kEagerSize, kRendezvousSize}) {
    const Buffer data = Pattern(size);
    Buffer buffer(size);
    Request first = to_bob.Send(1, data);
    Request second = to_bob.Send(1);
    Message message;
    ASSERT_OK(Await(bob.Claim(1, message)));
    RunUntil([this] { return bob.Probe(1).ok(); });
    if (size == kRendezvousSize) message.Receive(buffer).Cancel();
    message.PutBack();
    EXPECT_FALSE(message);
    ASSERT_EQ(Await(bob.Claim(1, message)).envelope.length, size);
    ASSERT_EQ(Await(bob.Receive(1)).envelope.length, 0);

    Request waiting = to_alice.Receive(1, buffer);
    message.PutBack();
    EXPECT_OK(Await(waiting));
    EXPECT_TRUE(SameBytes(buffer, data));
    EXPECT_OK(Await(first));
    EXPECT_OK(Await(second));
  }
  EXPECT_EQ(bob.counters().held_bytes, 0);
}

TEST_P(Tagged, ACompleteSendNeedsNothingMoreFromItsSender) {
  // Over UD it is the sender that repeats a lost packet.
  const bool needs_thread = transport() == "ud" && (lossy() || Has("rough"));
  Worker& sender = AddWorker({.progress_thread = needs_thread});
  if (needs_thread) StopProgressThread(sender);
  Link connection = Connect(sender, bob);
  std::vector<Request> sends(1000);
  for (Request& send : sends) send = connection.client.Send(1, BytesOf("12345678"));
  for (Request& send : sends) ASSERT_OK(Await(send));
  Pause(sender);
  std::array<std::byte, 8> buffer{};
  for (std::size_t i = 0; i < sends.size(); ++i) {
    Request receive = connection.server.Receive(1, buffer);
    RunUntil([&] {
      if (receive.done() || !needs_thread) return receive.done();
      StartProgressThread(sender);
      std::this_thread::sleep_for(100us);
      StopProgressThread(sender);
      return false;
    });
    ASSERT_OK(receive.Wait());
  }
}

TEST_P(Tagged, FlushSucceedsOnceThePeerHoldsEverything) {
  Pause(bob);
  Request send = to_bob.Send(1, BytesOf("held"));
  Request flush = to_bob.Flush();
  RunUntilQuiet();
  EXPECT_FALSE(flush.done());
  Resume(bob);
  EXPECT_OK(Await(flush));
  EXPECT_OK(bob.Probe(1));
}

TEST_P(Tagged, ASmallMessageOvertakesBulkDataInFlight) {
  const Buffer bulk(kHugeSize);
  Buffer buffer(kHugeSize);
  Request receive = to_alice.Receive(1, buffer);
  Request send = to_bob.Send(1, bulk);
  for (int round = 0; round < 2; ++round) {
    const Request send_small = to_bob.Send(2);
    Request small = to_alice.Receive(2);
    RunUntil([&small] { return small.done(); });  // In Await, progress threads would run on.
    EXPECT_OK(small.Wait());
  }
  EXPECT_FALSE(receive.done());
}

TEST_P(Tagged, AReadOnlyMappingIsSentAndARemappedOneSendsItsNewBytes) {
  void* place = nullptr;
  for (std::uint64_t round = 0; round < 2; ++round) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (place == nullptr ? 0 : MAP_FIXED);
    place = mmap(place, kRendezvousSize, PROT_READ | PROT_WRITE, flags, -1, 0);
    ASSERT_NE(place, MAP_FAILED);
    const MutableBytes mapping(static_cast<std::byte*>(place), kRendezvousSize);
    CopyTo(mapping, Pattern(kRendezvousSize, round));
    ASSERT_EQ(mprotect(place, kRendezvousSize, PROT_READ), 0);

    Buffer buffer(kRendezvousSize);
    Request send = to_bob.Send(1, mapping);
    EXPECT_OK(Await(to_alice.Receive(1, buffer)));
    EXPECT_OK(Await(send));
    EXPECT_TRUE(SameBytes(buffer, Pattern(kRendezvousSize, round)));
  }
  munmap(place, kRendezvousSize);
}

TEST_P(Tagged, CountersAddUpAndOutliveTheEndpoint) {
  Buffer buffer(kRendezvousSize);
  const Buffer large(kRendezvousSize);
  Request first = to_bob.Send(1, BytesOf("12345"));
  Request second = to_bob.Send(2, large);
  RunUntil([this] { return bob.Probe(2).ok(); });
  EXPECT_EQ(alice.counters().pending_operations, 1);
  EXPECT_GT(bob.counters().held_bytes, 0);
  EXPECT_OK(Await(bob.Receive(1, buffer)));
  EXPECT_OK(Await(bob.Receive(2, buffer)));
  EXPECT_OK(Await(to_bob.Close()));

  for (const Counters& sent : {to_bob.counters(), alice.counters().traffic}) {
    EXPECT_EQ(sent.messages_sent, 2);
    EXPECT_EQ(sent.bytes_sent, 5 + kRendezvousSize);
    EXPECT_EQ(sent.rendezvous_sends, 1);
  }
  EXPECT_EQ(to_alice.counters().messages_received, 2);
  EXPECT_EQ(to_alice.counters().bytes_received, 5 + kRendezvousSize);
  EXPECT_EQ(to_alice.counters().unexpected_messages, 2);
  EXPECT_EQ(alice.counters().pending_operations, 0);
  EXPECT_EQ(bob.counters().held_bytes, 0);
}

}  // namespace
}  // namespace towline::test::placed
