// Steady traffic allocates nothing, and an idle endpoint little. This program counts every new.
#include <malloc.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "support/testbed.h"

namespace {

// The control thread allocates for its keepalives, every few seconds whatever the traffic.
thread_local std::size_t allocations = 0;  // NOLINT(*-non-const-global-variables)
// Not all of malloc's: what libibverbs takes for a queue pair depends on the device.
std::atomic<std::size_t> bytes_in_use = 0;  // NOLINT(*-non-const-global-variables)

}  // namespace

// Inlined, these make GCC see a new that is paired with free.
// NOLINTBEGIN(*-no-malloc)
[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  void* block = std::malloc(size);
  if (block == nullptr) throw std::bad_alloc();
  bytes_in_use += malloc_usable_size(block);
  return block;
}
[[gnu::noinline]] void operator delete(void* block) noexcept {
  bytes_in_use -= malloc_usable_size(block);
  std::free(block);
}
[[gnu::noinline]] void operator delete(void* block, std::size_t) noexcept {
  operator delete(block);
}
// NOLINTEND(*-no-malloc)

namespace towline::test {
namespace {

class Allocation : public PairTest {
 protected:
  // Pools and tables grow to what the traffic needs, and timing decides when they get there. So
  // this looks for one batch without an allocation; one for each message would be in all of them.
  static void ExpectNoneInSteadyState(const std::function<void()>& exchange) {
    for (int batch = 0; batch < 20; ++batch) {
      const std::size_t before = allocations;
      for (int i = 0; i < 100; ++i) exchange();
      if (allocations == before) return;
    }
    ADD_FAILURE() << "every batch allocated";
  }

  void Finish(const Request& request) {
    while (!request.done()) {
      alice.Progress();
      bob.Progress();
    }
  }
};
TOWLINE_RUN_ON(ProcessTransports(), Allocation);

TEST_P(Allocation, TaggedMessagesNeedNone) {
  for (const std::size_t size : {kEagerSize, 64 * kKiB, kRendezvousSize}) {
    const Buffer data(size);
    Buffer buffer(size);
    ExpectNoneInSteadyState([&] {
      Request expected = to_alice.Receive(1, buffer).WithTimeout(1h);
      const Request out_of_order = to_bob.Send(2, data, {.mode = SendMode::kSynchronous});
      const Request send = to_bob.Send(1, data);
      Finish(expected);
      Request unexpected = to_alice.Receive(2, buffer);
      Finish(out_of_order);
      EXPECT_TRUE(expected.Wait().ok() && unexpected.Wait().ok());
    });
  }
}

TEST_P(Allocation, ActiveMessagesWithCallbacksNeedNone) {
  std::array<std::byte, 64> buffer{};
  const std::array segments = {BytesOf("two"), BytesOf("segments")};
  bob.OnActiveMessage(1, [&buffer](Message message) {
    message.Receive(buffer).OnComplete([](const Completion& done) { EXPECT_TRUE(done.ok()); });
  });
  ExpectNoneInSteadyState([&] {
    Finish(
        to_bob.SendActiveMessage(1, BytesOf("header"), segments, {.mode = SendMode::kSynchronous}));
  });
}

TEST_P(Allocation, OneSidedOperationsNeedNone) {
  const Region region = Must(bob.Allocate(kKiB));
  Buffer buffer(kKiB);
  ExpectNoneInSteadyState([&] {
    const Request notice = bob.Receive(1);
    Finish(to_bob.Put(region.key(), 0, buffer, {.notify = 1}));
    Finish(to_bob.Get(region.key(), 0, buffer));
    Finish(to_bob.Atomic64(region.key(), 0, AtomicOp::kAdd, 1));
    Finish(notice);
  });
}

TEST_P(Allocation, AnIdleEndpointTakesAtMostFourKiB) {
  constexpr std::size_t kLinks = 200;
  std::vector<Link> links;
  const auto add = [&](std::size_t count) {
    for (; count != 0; --count) {
      Link& added = links.emplace_back(Connect(alice, bob));
      const Request send = added.client.Send(1);
      ASSERT_OK(Await(added.server.Receive(1)));
    }
    RunUntilQuiet();
  };
  links.reserve(2 * kLinks);
  add(kLinks / 10);  // These fill the workers' pools, which do not grow with the endpoints.
  const std::size_t before = bytes_in_use;
  add(kLinks);
  const std::size_t each = (bytes_in_use - before) / (2 * kLinks);
  std::cout << "An idle endpoint takes " << each << " bytes.\n";
  EXPECT_GT(each, 0);
  EXPECT_LE(each, 4 * kKiB);
}

}  // namespace
}  // namespace towline::test
