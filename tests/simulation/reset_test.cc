// A conversation whose connection is reset at each of its bytes in turn (G1, G4, G5).
#include <algorithm>
#include <array>

#include "support/testbed.h"

namespace towline::test {
namespace {

// Every protocol, both ways, from connect to close.
class Conversation {
 public:
  explicit Conversation(Testbed& bed)
      : bed_(bed),
        alice_(bed.AddWorker({.eager_limit = kEagerLimit})),
        bob_(bed.AddWorker({.eager_limit = kEagerLimit})),
        listener_(Must(bob_.Listen(bed.any_port(), [this](ConnectionRequest request) {
          // A connection that is lost before the welcome arrives is made again.
          Start(bobs_.emplace_back(), request.Accept());
        }))) {}

  void Run() {
    Start(alices_, Must(alice_.Connect(listener_.host_port())));
    bed_.RunUntil(
        [this] { return alices_.endings != 0 && std::ranges::all_of(bobs_, &Side::endings); });
    bed_.RunUntilQuiet();
  }

  // Returns whether all went well.
  bool Audit() {
    const bool there = Audit(alices_, bobs_.back());
    const bool back = Audit(bobs_.back(), alices_);
    for (const Worker* worker : {&alice_, &bob_}) {
      EXPECT_EQ(worker->counters().endpoints, 0);
      EXPECT_EQ(worker->counters().pending_operations, 0);
      EXPECT_EQ(worker->counters().held_bytes, 0);
    }
    return there && back;
  }

 private:
  static constexpr std::size_t kEagerLimit = 16;
  static constexpr std::size_t kKinds = 4;

  struct Side {
    Endpoint endpoint;
    std::array<Buffer, kKinds> data;
    std::array<Buffer, kKinds> buffers;
    std::array<Request, kKinds> sends;
    std::array<Request, kKinds> receives;
    Request close;
    int endings = 0;
  };

  static void Start(Side& side, Endpoint endpoint) {
    side.endpoint = std::move(endpoint);
    side.endpoint.OnEnd([&side](const Status&) { ++side.endings; });
    for (std::size_t kind = 0; kind < kKinds; ++kind) {
      side.data[kind] = Pattern(kind < 2 ? kEagerLimit : 3 * kEagerLimit, kind);
      side.buffers[kind].resize(side.data[kind].size());
      side.receives[kind] = side.endpoint.Receive(kind, side.buffers[kind]);
      side.sends[kind] =
          side.endpoint.Send(kind, side.data[kind], {.mode = test::SynchronousIf(kind % 2 == 1)});
    }
    side.close = side.endpoint.Close();
  }

  static bool Audit(Side& sender, Side& receiver) {
    EXPECT_EQ(sender.endings, 1);
    const Status closed = sender.close.Wait().status;
    for (std::size_t kind = 0; kind < kKinds; ++kind) {
      const Status sent = sender.sends[kind].Wait().status;
      const bool received = receiver.receives[kind].Wait().ok();
      if (received) EXPECT_TRUE(SameBytes(receiver.buffers[kind], sender.data[kind]));
      if (closed.ok() || (sent.ok() && kind % 2 == 1)) EXPECT_TRUE(received) << kind;
      if (sent.delivery() == Delivery::kNotDelivered) EXPECT_FALSE(received) << kind;
      if (sent.ok()) continue;
      EXPECT_FAILS(sent, Code::kPeerLost);
      EXPECT_NE(sent.delivery(), Delivery::kNotApplicable);
    }
    if (!closed.ok()) EXPECT_FAILS(closed, Code::kPeerLost);
    return closed.ok();
  }

  Testbed& bed_;
  Worker& alice_;
  Worker& bob_;
  Side alices_;
  std::deque<Side> bobs_;
  Listener listener_;
};

TEST(Reset, AtEveryByteIsSurvived) {
  int resets = 0;
  for (std::uint64_t byte = 0; !HasFailure(); ++byte) {
    SCOPED_TRACE(byte);
    Testbed bed("memory", byte);
    bed.Quieten();
    Conversation conversation(bed);
    bed.network().ResetAt(byte);
    conversation.Run();
    EXPECT_TRUE(conversation.Audit());
    resets += bed.network().connections_made() > 1 ? 1 : 0;
    if (bed.network().bytes_carried() < byte) break;
  }
  EXPECT_GT(resets, 500);
}

}  // namespace
}  // namespace towline::test
