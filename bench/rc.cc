// RC's send, receive and completion paths, on the model of a device. The model executes work
// outside the timed parts, but its cost of posting and polling is in them.
#include <benchmark/benchmark.h>

#include <array>
#include <chrono>

#include "support/testbed.h"

namespace towline::test {
namespace {

struct ModelPair : Testbed {
  ModelPair() : Testbed("rc_model") {}

  // Has the devices finish what was posted, with neither worker seeing it.
  void RunDevices() {
    do {
      bystander.Progress();
    } while (fabric().TakeActivity());
  }

  Worker& alice = AddWorker({.log = LogLevel::kOff});
  Worker& bob = AddWorker({.log = LogLevel::kOff});
  Worker& bystander = AddWorker();
  Link link = Connect(alice, bob);
  std::array<std::byte, 8> word{};
};

double Seconds(const auto& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// bench/instructions counts within these two.
[[gnu::noinline]] bool SendWord(Endpoint& to, Bytes word) { return to.Send(1, word).Wait().ok(); }
[[gnu::noinline]] bool ReceiveWord(Endpoint& from, MutableBytes word) {
  return from.Receive(1, word).Wait().ok();
}

enum class Timed : std::uint8_t { kSend, kReceive };

// One message of a ping-pong.
template <Timed kTimed>
void RcMessage(benchmark::State& state) {
  ModelPair pair;
  Endpoint* from = &pair.link.client;
  Endpoint* to = &pair.link.server;
  bool ok = true;
  for ([[maybe_unused]] auto round : state) {
    const double send = Seconds([&] { ok &= SendWord(*from, pair.word); });
    pair.RunDevices();
    const double receive = Seconds([&] { ok &= ReceiveWord(*to, pair.word); });
    state.SetIterationTime(kTimed == Timed::kSend ? send : receive);
    std::swap(from, to);
  }
  if (!ok) state.SkipWithError("a message failed");
}
BENCHMARK(RcMessage<Timed::kSend>)->UseManualTime()->Iterations(100'000);
BENCHMARK(RcMessage<Timed::kReceive>)->UseManualTime()->Iterations(100'000);

// From the completions of a window of puts to their requests being done.
void RcCompletions(benchmark::State& state) {
  ModelPair pair;
  const Region region = Must(pair.bob.Allocate(8));
  std::array<Request, 32> puts;
  for ([[maybe_unused]] auto round : state) {
    for (Request& put : puts) put = pair.link.client.Put(region.key(), 0, pair.word);
    pair.RunDevices();
    state.SetIterationTime(Seconds([&] { std::ignore = puts.back().Wait(); }));
    if (!puts.back().Wait().ok()) return state.SkipWithError("a put failed");
  }
  state.SetItemsProcessed(state.iterations() * std::ssize(puts));
}
BENCHMARK(RcCompletions)->UseManualTime()->Iterations(10'000);

// A batch of scattered pages. Target: time linear in their number.
void PutBatch(benchmark::State& state, std::string_view transport) {
  constexpr std::size_t kPage = 4096;
  const auto count = static_cast<std::size_t>(state.range(0));
  Testbed bed(transport);
  Worker& target = bed.AddWorker();
  Testbed::Link link = bed.Connect(bed.AddWorker(), target);
  Buffer data = Pattern(count * kPage);
  Buffer memory = data;
  const Region region = Must(target.Register(memory));
  std::vector<PutPiece> pieces(count);
  for (std::size_t i = 0; i < count; ++i) {
    pieces[i] = {i * 7919 % count * kPage, Bytes(data).subspan(i * kPage, kPage)};
  }
  for ([[maybe_unused]] auto round : state) {
    if (!bed.Await(link.client.Put(region.key(), pieces)).ok())
      return state.SkipWithError("it failed");
  }
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

const bool kBatchesRegistered = [] {
  for (const std::string_view transport : Transports()) {
    if (transport == "memory") continue;
    benchmark::RegisterBenchmark(("PutBatch/" + std::string(transport)).c_str(), PutBatch,
                                 transport)
        ->Arg(10'000)
        ->Arg(100'000)
        ->Unit(benchmark::kMillisecond)
        ->UseRealTime();
  }
  return true;
}();

}  // namespace
}  // namespace towline::test
