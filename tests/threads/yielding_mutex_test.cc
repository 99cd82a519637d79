#include "core/handles/yielding_mutex.h"

#include "threads/thread_test.h"

namespace towline::test {
namespace {

TEST(YieldingMutex, ItExcludesWhileItsBiasComesAndGoes) {
  constexpr std::uint64_t kVisits = 200;
  core::YieldingMutex mutex;
  volatile std::uint64_t count = 0;
  const auto add = [&] {
    mutex.Lock();
    mutex.Lock();
    count = count + 1;
    mutex.Unlock();
    if (mutex.contended()) mutex.Yield();
    count = count + 1;
    mutex.Unlock();
  };
  std::atomic<std::uint64_t> favourites = 0;
  {
    const std::jthread favourite([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); favourites.fetch_add(1, std::memory_order_relaxed)) add();
    });
    for (std::uint64_t visit = 0; visit < kVisits; ++visit) {
      // Each visit ends a run that is long enough for a bias.
      const std::uint64_t enough = favourites.load(std::memory_order_relaxed) + 17'000;
      while (favourites.load(std::memory_order_relaxed) < enough) std::this_thread::yield();
      add();
    }
  }
  EXPECT_EQ(std::uint64_t{count}, 2 * (favourites + kVisits));
}

}  // namespace
}  // namespace towline::test
