#include "support/verified_traffic.h"

#include <algorithm>

#include "core/base/wire.h"

namespace towline::test {
namespace {

constexpr std::size_t kMostPending = 24;
constexpr std::size_t kMostRetired = 32;
constexpr std::size_t kLeastFromARegion = 64 * kKiB;
constexpr Tag kTrafficTag = 77;

void ExpectUntouched(Bytes memory) {
  EXPECT_TRUE(SameBytes(memory, Poison(memory.size())))
      << "G2: it was written after its completion";
}

}  // namespace

VerifiedTraffic::VerifiedTraffic(Worker& client, Worker& server, Testbed::Link& link,
                                 std::size_t largest, std::uint64_t random_stream)
    : largest_(largest), random_(random_stream) {
  const std::array workers{&client, &server};
  const std::array endpoints{&link.client, &link.server};
  for (std::size_t i = 0; i < sides_.size(); ++i) {
    Side& side = sides_[i];
    side.worker = workers[i];
    side.endpoint = endpoints[i];
    const std::size_t size = (1 + kSlots) * largest;
    if (placed::placement() != placed::Placement::kHost) side.on_gpu = placed::Buffer(size);
    side.region =
        Must(side.on_gpu.empty() ? workers[i]->Allocate(size) : workers[i]->Register(side.on_gpu));
    side.counter = Must(workers[i]->Allocate(sizeof(std::uint64_t)));
    FillWithPoison(side.region.bytes());
    CopyTo(side.region.bytes(), Pattern(largest, i));
    workers[i]->OnActiveMessage(
        kTrafficTag, [this, i](Message message) { OnActive(1 - i, std::move(message)); });
  }
}

MutableBytes VerifiedTraffic::Slot(const Side& owner, std::size_t slot) const {
  return owner.region.bytes().subspan((1 + slot) * largest_, largest_);
}

void VerifiedTraffic::Start() {
  if (pending_.size() == kMostPending) return;
  if (only_puts_ && sides_[1].busy_slots.size() == kSlots) return;
  Pending& pending = pending_.emplace_back();
  pending.kind = only_puts_ ? Kind::kPut : static_cast<Kind>(random_.Between(0, 4));
  pending.from = only_puts_ ? 0 : random_.Between(0, 1);
  pending.number = ++started_;
  if (sides_[1 - pending.from].busy_slots.size() == kSlots) pending.kind = Kind::kTagged;
  const std::size_t size =
      1 + (random_.OneIn(2) ? random_.Skewed(largest_ - 1) : random_.Between(0, largest_ - 1));
  pending.kind <= Kind::kActive ? StartMessage(pending, size) : StartAccess(pending, size);
}

void VerifiedTraffic::StartMessage(Pending& pending, std::size_t size) {
  Endpoint& endpoint = *sides_[pending.from].endpoint;
  pending.source = placed::Pattern(size, pending.number);
  pending.destination = placed::Buffer(size);
  if (pending.number % 2 == 0 && size >= kLeastFromARegion) {
    pending.around_source = Must(sides_[pending.from].worker->Register(pending.source));
  }
  const SendOptions options{pending.number, static_cast<SendMode>(random_.Between(0, 2))};
  if (pending.kind == Kind::kTagged) {
    pending.request = endpoint.Send(kTrafficTag, pending.source, options);
    pending.receive = sides_[1 - pending.from].endpoint->Receive(kTrafficTag, pending.destination);
    return;
  }
  const std::array segments{Bytes(pending.source)};
  pending.request = endpoint.SendActiveMessage(kTrafficTag, {}, segments, options);
  active_[pending.from].push_back(&pending);
}

void VerifiedTraffic::OnActive(std::size_t from, Message message) {
  ASSERT_FALSE(active_[from].empty()) << "G3: it came twice";
  Pending& pending = *active_[from].front();
  active_[from].pop_front();
  pending.receive = message.Receive(pending.destination);
}

void VerifiedTraffic::StartAccess(Pending& pending, std::size_t size) {
  Endpoint& endpoint = *sides_[pending.from].endpoint;
  Side& owner = sides_[1 - pending.from];
  const RemoteKey key = owner.region.key();
  if (pending.kind == Kind::kAtomic) {
    pending.request = endpoint.Atomic64(owner.counter.key(), 0, AtomicOp::kAdd, 1);
  } else if (pending.kind == Kind::kGet) {
    pending.destination = placed::Buffer(size);
    pending.request = endpoint.Get(key, 0, pending.destination);
  } else {
    while (!owner.busy_slots.insert(pending.slot).second) ++pending.slot;
    ExpectUntouched(Slot(owner, pending.slot));
    pending.source = placed::Pattern(size, pending.number);
    pending.request = endpoint.Put(key, (1 + pending.slot) * largest_, pending.source);
  }
}

// Returns false if it is still pending.
bool VerifiedTraffic::Verify(Pending& pending) {
  if (!pending.request.done()) return false;
  const Completion completion = pending.request.Wait();
  EXPECT_OK(completion);
  // From now on, a read of the buffer shows at the peer.
  const std::size_t size = std::max(pending.source.size(), pending.destination.size());
  FillWithPoison(pending.source);
  Side& peer = sides_[1 - pending.from];
  if (pending.kind == Kind::kAtomic) {
    EXPECT_TRUE(peer.fetched.insert(completion.fetched).second);
  } else if (pending.kind == Kind::kGet) {
    EXPECT_TRUE(SameBytes(pending.destination, peer.region.bytes().first(size)));
  } else if (pending.kind == Kind::kPut) {
    EXPECT_TRUE(SameBytes(Slot(peer, pending.slot).first(size), Pattern(size, pending.number)));
    FillWithPoison(Slot(peer, pending.slot));
    peer.busy_slots.erase(pending.slot);
  } else if (completion.ok()) {
    if (!pending.receive || !pending.receive.done()) return false;
    EXPECT_OK(pending.receive.Wait());
    EXPECT_EQ(pending.receive.Wait().envelope.immediate, pending.number) << "G3";
    EXPECT_TRUE(SameBytes(pending.destination, Pattern(size, pending.number)));
  }
  return true;
}

bool VerifiedTraffic::Check() {
  for (auto pending = pending_.begin(); pending != pending_.end();) {
    if (!Verify(*pending)) {
      ++pending;
      continue;
    }
    pending->receive = {};
    FillWithPoison(retired_.emplace_back(std::move(pending->destination)));
    std::erase(active_[pending->from], &*pending);
    pending = pending_.erase(pending);
    ++completed_;
  }
  for (; retired_.size() > kMostRetired; retired_.pop_front()) ExpectUntouched(retired_.front());
  return pending_.empty();
}

void VerifiedTraffic::RunUntil(Testbed& bed, const std::function<bool()>& done) {
  bed.RunUntil([&] {
    Check();
    Start();
    // A virtual clock would stand still for as long as there is traffic.
    if (bed.has_virtual_clock()) bed.Stall(1ms);
    return done() || testing::Test::HasFailure();
  });
}

void VerifiedTraffic::RunFor(Testbed& bed, Duration time) {
  RunUntil(bed, [&bed, end = bed.now() + time] { return bed.now() >= end; });
}

void VerifiedTraffic::Finish(Testbed& bed) {
  bed.RunUntil([this] { return Check() || testing::Test::HasFailure(); });
  if (testing::Test::HasFailure()) return;
  bed.RunUntilQuiet();
  for (const placed::Buffer& buffer : retired_) ExpectUntouched(buffer);
  for (const Side& side : sides_) {
    EXPECT_EQ(core::Load<std::uint64_t>(side.counter.bytes().data()), side.fetched.size());
    for (std::size_t slot = 0; slot < kSlots; ++slot) ExpectUntouched(Slot(side, slot));
  }
}

}  // namespace towline::test
