// A whole worker, through the public API.
#include <benchmark/benchmark.h>
#include <sys/resource.h>

#include <array>
#include <vector>

#include "towline/towline.h"

namespace towline {
namespace {

// Target: within 20% of each other. Both ends of each connection are in the one worker.
void ProgressWithIdleEndpoints(benchmark::State& state, const char* transport) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  Worker worker = *Worker::Create({.transports = transport});
  std::vector<Endpoint> endpoints;
  const Result<Listener> listener = worker.Listen(
      "127.0.0.1:0", [&](ConnectionRequest request) { endpoints.push_back(request.Accept()); });
  while (std::ssize(endpoints) < state.range(0)) {
    Endpoint client = *worker.Connect(listener->host_port());
    if (const Completion up = client.Flush().WithTimeout(std::chrono::seconds(5)).Wait();
        !up.ok()) {
      return state.SkipWithError(up.status.ToString().c_str());
    }
    endpoints.push_back(std::move(client));
  }
  while (worker.Wait(std::chrono::milliseconds(10))) {
  }
  for ([[maybe_unused]] auto round : state) worker.Progress();
}
BENCHMARK_CAPTURE(ProgressWithIdleEndpoints, tcp, "tcp")
    ->Arg(10)
    ->Arg(10'000)
    ->Iterations(1'000'000);
BENCHMARK_CAPTURE(ProgressWithIdleEndpoints, shm, "shm")
    ->Arg(10)
    ->Arg(5'000)
    ->Iterations(1'000'000);

// The core's own cost of one small message: two requests, credit, a frame and a match.
void MessageToSelf(benchmark::State& state) {
  Worker worker = *Worker::Create({.transports = "tcp", .devices = "lo"});
  Endpoint self = *worker.Connect(*worker.Advertise());
  const std::array<std::byte, 8> data{};
  std::array<std::byte, 8> buffer{};
  std::array<Request, 256> receives;
  while (state.KeepRunningBatch(receives.size())) {
    for (Request& receive : receives) {
      receive = worker.Receive(1, buffer);
      if (!self.Send(1, data).Wait().ok()) return state.SkipWithError("a send failed");
    }
    if (!receives.back().Wait().ok()) return state.SkipWithError("a receive failed");
  }
}
BENCHMARK(MessageToSelf);

// The same over shared memory, to a second worker on this thread.
void MessageOverShm(benchmark::State& state) {
  Worker sender = *Worker::Create({.transports = "shm"});
  Worker receiver = *Worker::Create({.transports = "shm"});
  Endpoint out = *sender.Connect(*receiver.Advertise());
  Endpoint in = *receiver.Connect(*sender.Advertise());
  const std::array<std::byte, 8> data{};
  std::array<std::byte, 8> buffer{};
  std::array<Request, 128> receives;
  while (state.KeepRunningBatch(receives.size())) {
    for (Request& receive : receives) receive = in.Receive(1, buffer);
    for (std::size_t i = 0; i < receives.size(); ++i) {
      Request send = out.Send(1, data);
      for (; !send.done(); sender.Progress()) receiver.Progress();
      if (!send.Wait().ok()) return state.SkipWithError("a send failed");
    }
    for (Request& receive : receives) {
      if (!receive.Wait().ok()) return state.SkipWithError("a receive failed");
    }
    sender.Progress();
  }
}
BENCHMARK(MessageOverShm)->Iterations(102'400);

// Half of the calls send and half receive, and each succeeds at once. The argument says whether the
// workers are shared.
void CallOverShm(benchmark::State& state) {
  const WorkerOptions options{.transports = "shm", .shared = state.range(0) != 0};
  Worker sender = *Worker::Create(options);
  Worker receiver = *Worker::Create(options);
  Endpoint out = *sender.Connect(*receiver.Advertise());
  Endpoint in = *receiver.Connect(*sender.Advertise());
  std::array<std::byte, 8> word{};
  const auto succeeds = [&](Request request) {
    for (; !request.done(); sender.Progress()) receiver.Progress();
    return request.Wait().ok();
  };
  while (state.KeepRunningBatch(2)) {
    if (!succeeds(out.Send(1, word)) || !succeeds(in.Receive(1, word))) {
      return state.SkipWithError("a message was lost");
    }
  }
}
BENCHMARK(CallOverShm)->ArgName("shared")->Arg(0)->Arg(1);

// Making and revoking one, beside that many others, on a region that a peer has mapped.
void Lease(benchmark::State& state) {
  Worker owner = *Worker::Create({.transports = "shm"});
  Worker client = *Worker::Create({.transports = "shm"});
  Endpoint to_owner = *client.Connect(*owner.Advertise());
  const Region pool = *owner.Allocate(std::size_t{1} << 20);
  std::array<std::byte, 8> word{};
  Request get = to_owner.Get(pool.key(), 0, word);
  for (; !get.done(); client.Progress()) owner.Progress();
  std::vector<Region> others(static_cast<std::size_t>(state.range(0)));
  for (Region& other : others) other = *pool.Lease(0, 4096, {.get = true});
  for ([[maybe_unused]] auto round : state) {
    if (!pool.Lease(4096, 4096, {.put = true}).ok()) return state.SkipWithError("a lease failed");
  }
}
BENCHMARK(Lease)->Arg(10)->Arg(100'000)->Iterations(100'000);

}  // namespace
}  // namespace towline
