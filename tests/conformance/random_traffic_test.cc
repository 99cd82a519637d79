// Seeded traffic in both directions, with cancels and a small budget, held to G1, G2, G3 and G7.
#include <algorithm>
#include <list>
#include <optional>

#include "support/random.h"
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

constexpr std::uint32_t kMessages = 300;
constexpr std::size_t kMaxSize = 400 * kKiB;
constexpr std::size_t kMaxInFlight = 24;

// One direction of a link. A message's immediate is its number, and salts its contents.
class Flow {
 public:
  Flow(Endpoint& from, Endpoint& to, Random& random) : from_(from), to_(to), random_(random) {}

  bool all_sent() const { return sent_.size() == kMessages && sends_.empty(); }

  void Act() {
    if (random_.OneIn(2) && sent_.size() < kMessages && sends_.size() < kMaxInFlight) Send();
    if (random_.OneIn(3) && receives_.size() < kMaxInFlight) Receive();
    if (random_.OneIn(40)) CancelASend();
    if (random_.OneIn(40)) CancelAReceive();
    Reap();
  }

  // Once the link has closed.
  void Audit() {
    do {
      Receive();
      for (Pending& receive : receives_) std::ignore = receive.request.Wait();  // For a GPU's copy.
      Reap();
    } while (!ended_);
    EXPECT_TRUE(receives_.empty());
    for (std::size_t number = 0; number < sent_.size(); ++number) {
      const Record& record = sent_[number];
      if (record.send.ok()) {
        EXPECT_TRUE(record.received) << number;
      } else if (record.send.delivery() == Delivery::kNotDelivered) {
        EXPECT_FALSE(record.received) << number << ": " << record.send;
      }
    }
  }

 private:
  struct Record {
    std::size_t size;
    bool synchronous;
    Status send{};
    bool received = false;
  };
  struct Pending {
    std::uint32_t number;
    Buffer buffer;  // Freed on completion, so that ASan sees any later touch.
    Request request{};
  };

  void Send() {
    const auto number = static_cast<std::uint32_t>(sent_.size());
    const Record& record = sent_.emplace_back(Record{random_.Skewed(kMaxSize), random_.OneIn(5)});
    Pending& send = sends_.emplace_back(Pending{number, Pattern(record.size, number)});
    send.request = from_.Send(
        1, send.buffer, {.immediate = number, .mode = test::SynchronousIf(record.synchronous)});
  }

  void Receive() {
    Pending& receive = receives_.emplace_back(Pending{0, Buffer(kMaxSize)});
    receive.request = to_.Receive(1, receive.buffer);
  }

  Pending* PickFrom(std::list<Pending>& pending) {
    if (pending.empty()) return nullptr;
    Pending& picked = *std::next(
        pending.begin(), static_cast<std::ptrdiff_t>(random_.Between(0, pending.size() - 1)));
    return picked.request.done() ? nullptr : &picked;
  }

  static void Cancel(Pending* victim) {
    if (victim == nullptr) return;
    victim->request.Cancel();
    ASSERT_TRUE(victim->request.done());
    if (!victim->request.Wait().ok()) FillWithPoison(victim->buffer);
  }

  void CancelASend() {
    Pending* victim = PickFrom(sends_);
    if (victim != nullptr) first_after_withdrawal_ = sent_.size();
    Cancel(victim);
  }

  void CancelAReceive() {
    Pending* victim = PickFrom(receives_);
    if (victim != nullptr && !victim->request.TryCancel()) {
      // No message twice, because it could then be kept beyond the budget.
      if (!sends_.empty() && sends_.front().number < sent_at_last_return_) return;
      // One whose send was cancelled can be received until the receiver has heard of that.
      if (first_after_withdrawal_ && next_number_ <= *first_after_withdrawal_) return;
      sent_at_last_return_ = sent_.size();
      ++returned_;
    }
    Cancel(victim);
  }

  void Reap() {
    sends_.remove_if([this](Pending& send) {
      if (send.request.done()) sent_[send.number].send = send.request.Wait().status;
      return send.request.done();
    });
    // In the order posted, which must be the order sent.
    for (; !receives_.empty() && receives_.front().request.done(); receives_.pop_front()) {
      Check(receives_.front().request.Wait(), receives_.front().buffer);
    }
  }

  void Check(const Completion& received, Bytes buffer) {
    const Code code = received.status.code();
    ended_ = code == Code::kClosed || code == Code::kPeerClosed;
    EXPECT_TRUE(ended_ || received.ok() || code == Code::kCancelled || code == Code::kWithdrawn)
        << received.status;
    if (code == Code::kCancelled) EXPECT_TRUE(SameBytes(buffer, poison_));
    if (received.envelope.source == EndpointId::kNone) return;

    const std::uint32_t number = received.envelope.immediate;
    // Only a message that a cancel has put back may follow those that other receives had matched.
    if (number < next_number_) ASSERT_GE(--returned_, 0) << number;
    next_number_ = std::max(next_number_, number + 1);
    Record& record = sent_.at(number);
    ASSERT_FALSE(record.received) << number;
    record.received = received.ok();
    if (!received.ok()) return;
    EXPECT_TRUE(SameBytes(buffer.first(received.envelope.length), Pattern(record.size, number)));
  }

  Endpoint& from_;
  Endpoint& to_;
  Random& random_;
  const Buffer poison_ = Poison(kMaxSize);
  std::vector<Record> sent_;
  std::list<Pending> sends_;
  std::list<Pending> receives_;
  std::uint32_t next_number_ = 0;
  std::size_t sent_at_last_return_ = 0;
  std::optional<std::size_t> first_after_withdrawal_;
  int returned_ = 0;
  bool ended_ = false;
};

using RandomTraffic = testing::TestWithParam<std::string_view>;
TOWLINE_RUN_ON(Transports(), RandomTraffic);

TEST_P(RandomTraffic, EveryMessageIsAccountedFor) {
  for (const std::uint64_t budget : {64 * kKiB, kMiB, 64 * kMiB}) {
    SCOPED_TRACE(budget);
    Random random(budget);
    Testbed bed(GetParam(), budget + 1);
    Worker& alice = bed.AddWorker({.unexpected_budget = budget});
    Worker& bob = bed.AddWorker({.unexpected_budget = budget, .eager_limit = 8 * kKiB});
    Testbed::Link link = bed.Connect(alice, bob);
    Flow there(link.client, link.server, random);
    Flow back(link.server, link.client, random);

    bed.RunUntil([&] {
      for (std::uint64_t burst = random.Skewed(16); burst != 0; --burst) {
        (random.OneIn(2) ? there : back).Act();
      }
      EXPECT_LE(std::max(alice.counters().held_bytes, bob.counters().held_bytes), budget);
      return there.all_sent() && back.all_sent();
    });
    Request close = link.server.Close();
    EXPECT_OK(bed.Await(link.client.Close()));
    EXPECT_OK(bed.Await(close));
    there.Audit();
    back.Audit();
    for (const Worker* worker : {&alice, &bob}) {
      EXPECT_EQ(worker->counters().pending_operations, 0);
      EXPECT_EQ(worker->counters().held_bytes, 0);
    }
  }
}

}  // namespace
}  // namespace towline::test::placed
