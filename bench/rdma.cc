// The send, receive and completion paths of the RDMA transports, on the model of a device. It works
// outside the timed parts, but its cost of posting and polling is in them.
#include <benchmark/benchmark.h>
#include <malloc.h>

#include <array>
#include <chrono>

#include "support/testbed.h"

namespace towline::test {
namespace {

struct ModelPair : Testbed {
  using Testbed::Testbed;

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

enum class Timed : std::uint8_t { kSend, kReceive };

// One message of a ping-pong.
void Message(benchmark::State& state, std::string_view transport, Timed timed) {
  ModelPair pair(transport);
  Endpoint* from = &pair.link.client;
  Endpoint* to = &pair.link.server;
  bool ok = true;
  for ([[maybe_unused]] auto round : state) {
    const double send = Seconds([&] { ok &= from->Send(1, pair.word).Wait().ok(); });
    pair.RunDevices();
    const double receive = Seconds([&] { ok &= to->Receive(1, pair.word).Wait().ok(); });
    state.SetIterationTime(timed == Timed::kSend ? send : receive);
    std::swap(from, to);
  }
  if (!ok) state.SkipWithError("a message failed");
}
void PingPong(benchmark::internal::Benchmark* run) { run->UseManualTime()->Iterations(100'000); }
BENCHMARK_CAPTURE(Message, rc_send, "rc_model", Timed::kSend)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, rc_receive, "rc_model", Timed::kReceive)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, ud_send, "ud_model", Timed::kSend)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, ud_receive, "ud_model", Timed::kReceive)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, dc_send, "dc_model", Timed::kSend)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, dc_receive, "dc_model", Timed::kReceive)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, dc_mlx5_send, "dc_mlx5_model", Timed::kSend)->Apply(PingPong);
BENCHMARK_CAPTURE(Message, dc_mlx5_receive, "dc_mlx5_model", Timed::kReceive)->Apply(PingPong);

// One way, with both workers polled by this thread and the device's time included.
bool Deliver(Worker& sender, Endpoint& from, Worker& receiver, Endpoint& to) {
  std::array<std::byte, 8> word{};
  Request receive = to.Receive(1, word);
  const Request send = from.Send(1, word);
  while (!receive.done()) {
    if (!receiver.Progress()) sender.Progress();
  }
  return receive.Wait().ok();
}

// Target: DC, which stays attached here, within 10% of RC.
void Latency(benchmark::State& state, std::string_view transport) {
  Testbed bed(transport);
  Worker* sender = &bed.AddWorker();
  Worker* receiver = &bed.AddWorker();
  Testbed::Link link = bed.Connect(*sender, *receiver);
  for ([[maybe_unused]] auto round : state) {
    if (!Deliver(*sender, link.client, *receiver, link.server)) {
      return state.SkipWithError("a message failed");
    }
    std::swap(sender, receiver);
    std::swap(link.client, link.server);
  }
}

// The same, but one initiator serves two peers in turn. So each message needs an attach.
void LatencyWithAttach(benchmark::State& state, std::string_view transport) {
  Testbed bed(transport);
  std::array<Worker*, 2> receivers{&bed.AddWorker(), nullptr};
  Worker& sender = bed.AddWorker({.dc_initiators = 1});
  receivers[1] = &bed.AddWorker();
  std::array links{bed.Connect(sender, *receivers[0]), bed.Connect(sender, *receivers[1])};
  std::size_t turn = 0;
  for ([[maybe_unused]] auto round : state) {
    if (!Deliver(sender, links[turn].client, *receivers[turn], links[turn].server)) {
      return state.SkipWithError("a message failed");
    }
    turn = 1 - turn;
  }
}

// Both ends and the model's copy between them, for messages of 64 KiB.
void Stream(benchmark::State& state, std::string_view transport) {
  ModelPair pair(transport);
  const Buffer data = Pattern(64 * kKiB);
  Buffer buffer(data.size());
  for ([[maybe_unused]] auto round : state) {
    const Request send = pair.link.client.Send(1, data);
    if (!pair.Await(pair.link.server.Receive(1, buffer)).ok()) {
      return state.SkipWithError("a message failed");
    }
  }
  state.SetBytesProcessed(state.iterations() * std::ssize(data));
}
BENCHMARK_CAPTURE(Stream, rc, "rc_model");
BENCHMARK_CAPTURE(Stream, ud, "ud_model");
BENCHMARK_CAPTURE(Stream, dc, "dc_model");

// From the completions of a window of puts to their requests being done.
void RcCompletions(benchmark::State& state) {
  ModelPair pair("rc_model");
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
    if (!bed.Await(link.client.Put(region.key(), pieces)).ok()) {
      return state.SkipWithError("it failed");
    }
  }
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

std::size_t HeapInUse() {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

// Targets: at most 2 KiB each, and Progress within 20% for any number. Each has carried a message.
void IdleEndpoints(benchmark::State& state, std::string_view transport) {
  Testbed bed(transport);
  Worker& alice = bed.AddWorker();
  Worker& bob = bed.AddWorker();
  std::vector<Endpoint> ends;
  ends.reserve(2 * static_cast<std::size_t>(state.range(0) + 1));
  const Listener listener = Must(bob.Listen(
      bed.any_port(), [&ends](ConnectionRequest request) { ends.push_back(request.Accept()); }));
  const auto add_pair = [&] {
    Endpoint& client = ends.emplace_back(Must(alice.Connect(listener.host_port())));
    std::ignore = bed.Await(client.Flush());
    bed.ExpectTraffic(client, ends.back());
    bed.ExpectTraffic(ends.back(), client);
  };
  add_pair();
  const std::size_t before = HeapInUse();
  for (std::int64_t i = 0; i < state.range(0); ++i) add_pair();
  bed.RunUntilQuiet();
  state.counters["bytes_each"] =
      static_cast<double>(HeapInUse() - before) / static_cast<double>(2 * state.range(0));
  for ([[maybe_unused]] auto round : state) alice.Progress();
}

const bool kRegistered = [] {
  for (const std::string_view transport : Transports()) {
    const auto add = [transport](const std::string& name, auto* function) {
      return benchmark::RegisterBenchmark((name + '/').append(transport).c_str(), function,
                                          transport)
          ->UseRealTime();
    };
    const auto has = [transport](const char* word) {
      return transport.find(word) != std::string_view::npos;
    };
    if (has("memory") || has("rough") || has("lean") || has("cuda")) continue;
    if (std::ranges::count(ProfileTransports(), transport) != 0) continue;
    add("PutBatch", PutBatch)->Arg(10'000)->Arg(100'000)->Unit(benchmark::kMillisecond);
    if (!has("tcp")) add("Latency", Latency);
    if (has("dc") && !has("mlx5")) add("LatencyWithAttach", LatencyWithAttach);
    if (has("dc") || has("ud")) {
      add("IdleEndpoints", IdleEndpoints)->Arg(10)->Arg(10'000)->Iterations(1'000'000);
    }
  }
  return true;
}();

}  // namespace
}  // namespace towline::test
