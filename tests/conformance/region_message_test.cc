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

TEST_P(SendingFromARegion, ThatIsReadOnlySurvivesWhatHappensToTheMessagesBesideIt) {
  constexpr std::size_t kCount = 3;
  constexpr std::size_t kSize = 300 * kKiB;
  enum Event : std::uint8_t { kCancelSend, kCancelReceive, kRevokeSource, kRevokeDestination };
  const auto part = [](MutableBytes all, std::size_t i) { return all.subspan(i * kSize, kSize); };
  const TwoViews source(kCount * kSize);
  const TwoViews destination(kCount * kSize);
  const test::Buffer data = test::Pattern(kCount * kSize);
  Random random;
  for (int round = 0; round < 24; ++round) {
    CopyTo(source.writable(), data);
    FillWithPoison(destination.writable());
    Region from = Must(alice.Register(source.read_only(), {.rights = {}}));
    Region to = Must(bob.Register(destination.writable(), {.rights = {}}));
    std::array<Request, kCount> sends;
    std::array<Request, kCount> receives;
    for (std::size_t i = 0; i < kCount; ++i) {
      receives[i] = to_alice.Receive(i, part(destination.writable(), i));
      sends[i] = to_bob.Send(i, part(source.read_only(), i));
    }
    for (auto steps = random.Between(1, 8); steps != 0; --steps) Step();

    const auto event = static_cast<Event>(round % 4);
    const std::size_t struck = random.Between(0, kCount - 1);
    const Bytes expected = Bytes(data).subspan(struck * kSize, kSize);
    const MutableBytes landed = part(destination.writable(), struck);
    if (event == kRevokeSource) from.Revoke();
    if (event == kRevokeDestination) to.Revoke();
    if (event == kCancelSend) {
      sends[struck].Cancel();
      FillWithPoison(part(source.writable(), struck));
    }
    if (event == kCancelReceive) receives[struck].Cancel();
    const bool is_given_back = event == kCancelReceive && !receives[struck].Wait().ok();
    if (is_given_back) {
      FillWithPoison(landed);
      Buffer again(kSize);
      EXPECT_OK(Await(to_alice.Receive(struck, again)));
      EXPECT_TRUE(SameBytes(again, expected));
    }

    for (std::size_t i = 0; i < kCount; ++i) {
      if (i == struck && (event == kCancelSend || is_given_back)) continue;
      EXPECT_OK(Await(receives[i]));
      EXPECT_OK(Await(sends[i]));
      EXPECT_TRUE(
          SameBytes(part(destination.writable(), i), Bytes(data).subspan(i * kSize, kSize)));
    }
    EXPECT_OK(Await(to_bob.Flush()));
    if (is_given_back) EXPECT_TRUE(SameBytes(landed, test::Poison(kSize)));
    if (event != kCancelSend) continue;
    receives[struck].Cancel();
    EXPECT_TRUE(!receives[struck].Wait().ok() || SameBytes(landed, expected));
    to_alice.Discard();
  }
  EXPECT_EQ(to_bob.counters().failovers, 0);
}

}  // namespace
}  // namespace towline::test::placed
