// Large messages from regions, which devices move in place (G2).
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "core/base/unique_fd.h"
#include "support/random.h"
#include "support/testbed.h"

namespace towline::test::placed {
namespace {

using SendingFromARegion = PairTest;
TOWLINE_RUN_ON(Transports(), SendingFromARegion);

TEST_P(SendingFromARegion, GoesOnIfTheRegionIsRevokedAtAnyMoment) {
  const Buffer data = Pattern(3 * kMiB);
  for (int steps = 0; steps < 8; ++steps) {
    Buffer source = data;
    Buffer buffer(data.size());
    Region region = Must(alice.Register(source));
    Request send = to_bob.Send(1, source);
    Request receive = to_alice.Receive(1, buffer);
    for (int step = 0; step < steps; ++step) Step();
    region.Revoke();
    EXPECT_OK(Await(receive));
    EXPECT_OK(Await(send));
    EXPECT_TRUE(SameBytes(buffer, data));
  }
}

TEST_P(SendingFromARegion, ThatIsCancelledLetsNobodyReadItsBufferAfterwards) {
  const Buffer data = Pattern(2 * kMiB);
  const Region source = Must(alice.Allocate(data.size()));
  for (int steps = 0; steps < 8; ++steps) {
    CopyTo(source.bytes(), data);
    Buffer buffer(data.size());
    Request send = to_bob.Send(1, source.bytes());
    Request receive = to_alice.Receive(1, buffer);
    for (int step = 0; step < steps; ++step) Step();
    send.Cancel();
    FillWithPoison(source.bytes());
    EXPECT_OK(Await(to_bob.Flush()));
    receive.Cancel();
    EXPECT_TRUE(!receive.Wait().ok() || SameBytes(buffer, data));
    to_alice.Discard();
  }
}

// The same pages twice. No device makes a memory window on those that are read-only.
class TwoViews {
 public:
  explicit TwoViews(std::size_t size)
      : file_(core::UniqueFd::Open([] { return memfd_create("views", MFD_CLOEXEC); })),
        writable_(Map(size, PROT_READ | PROT_WRITE)),
        read_only_(Map(size, PROT_READ)) {}
  TwoViews(const TwoViews&) = delete;
  TwoViews& operator=(const TwoViews&) = delete;
  ~TwoViews() {
    for (const MutableBytes view : {writable_, read_only_}) munmap(view.data(), view.size());
  }

  MutableBytes writable() const { return writable_; }
  MutableBytes read_only() const { return read_only_; }

 private:
  MutableBytes Map(std::size_t size, int protection) const {
    EXPECT_EQ(ftruncate(file_.get(), static_cast<off_t>(size)), 0);
    return {static_cast<std::byte*>(mmap(nullptr, size, protection, MAP_SHARED, file_.get(), 0)),
            size};
  }

  const core::UniqueFd file_;
  const MutableBytes writable_;
  const MutableBytes read_only_;
};

// Several messages are under way, and something happens to one of them or to a region.
class SendingFromAReadOnlyRegion : public PairTest {
 protected:
  static constexpr std::size_t kCount = 3;
  static constexpr std::size_t kSize = 300 * kKiB;
  static constexpr int kRounds = 8;

  template <typename Span>
  static Span Part(Span all, std::size_t index) {
    return all.subspan(index * kSize, kSize);
  }
  Bytes Expected(std::size_t index) const { return Part<Bytes>(data, index); }

  // Returns one of them, at random.
  std::size_t StartAll() {
    CopyTo(source.writable(), data);
    FillWithPoison(destination.writable());
    from = Must(alice.Register(source.read_only(), {.rights = {}}));
    to = Must(bob.Register(destination.writable(), {.rights = {}}));
    for (std::size_t i = 0; i < kCount; ++i) {
      receives[i] = to_alice.Receive(i, Part(destination.writable(), i));
      sends[i] = to_bob.Send(i, Part(source.read_only(), i));
    }
    for (auto steps = random.Between(1, 8); steps != 0; --steps) Step();
    return random.Between(0, kCount - 1);
  }
  void FinishAllBut(std::size_t left_out) {
    for (std::size_t i = 0; i < kCount; ++i) {
      if (i == left_out) continue;
      EXPECT_OK(Await(receives[i]));
      EXPECT_OK(Await(sends[i]));
      EXPECT_TRUE(SameBytes(Part(destination.writable(), i), Expected(i)));
    }
    EXPECT_OK(Await(to_bob.Flush()));
    EXPECT_EQ(to_bob.counters().failovers, 0);
    from = {};
    to = {};
  }

  const TwoViews source{kCount * kSize};
  const TwoViews destination{kCount * kSize};
  const test::Buffer data = test::Pattern(kCount * kSize);
  Random random;
  Region from;
  Region to;
  std::array<Request, kCount> sends;
  std::array<Request, kCount> receives;
};
TOWLINE_RUN_ON(Transports(), SendingFromAReadOnlyRegion);

TEST_P(SendingFromAReadOnlyRegion, GoesOnIfEitherRegionIsRevoked) {
  for (int round = 0; round < kRounds; ++round) {
    StartAll();
    (round % 2 == 0 ? from : to).Revoke();
    FinishAllBut(kCount);
  }
}

TEST_P(SendingFromAReadOnlyRegion, ACancelledSendIsReadNoMoreAndHarmsNoOther) {
  for (int round = 0; round < kRounds; ++round) {
    const std::size_t one = StartAll();
    sends[one].Cancel();
    FillWithPoison(Part(source.writable(), one));
    FinishAllBut(one);
    receives[one].Cancel();
    EXPECT_TRUE(!receives[one].Wait().ok() ||
                SameBytes(Part(destination.writable(), one), Expected(one)));
    to_alice.Discard();
  }
}

TEST_P(SendingFromAReadOnlyRegion, ACancelledReceiveIsWrittenNoMoreAndLeavesItsMessage) {
  for (int round = 0; round < kRounds; ++round) {
    const std::size_t one = StartAll();
    receives[one].Cancel();
    if (receives[one].Wait().ok()) {
      FinishAllBut(kCount);
      continue;
    }
    FillWithPoison(Part(destination.writable(), one));
    Buffer again(kSize);
    EXPECT_OK(Await(to_alice.Receive(one, again)));
    EXPECT_TRUE(SameBytes(again, Expected(one)));
    FinishAllBut(one);
    EXPECT_TRUE(SameBytes(Part(destination.writable(), one), test::Poison(kSize)));
  }
}

}  // namespace
}  // namespace towline::test::placed
