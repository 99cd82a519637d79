// A whole worker, through the public API.
#include <benchmark/benchmark.h>
#include <sys/resource.h>

#include <array>
#include <vector>

#include "towline/towline.h"

namespace towline {
namespace {

// Target: within 20% of each other. Both ends of each connection are in the one worker.
void ProgressWithIdleEndpoints(benchmark::State& state) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  Worker worker = *Worker::Create({.transports = "tcp"});
  std::vector<Endpoint> endpoints;
  const Result<Listener> listener = worker.Listen(
      "127.0.0.1:0", [&](ConnectionRequest request) { endpoints.push_back(request.Accept()); });
  while (std::ssize(endpoints) < state.range(0)) {
    Endpoint client = *worker.Connect(listener->address());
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
BENCHMARK(ProgressWithIdleEndpoints)->Arg(10)->Arg(10'000)->Iterations(1'000'000);

// The core's own cost of one small message: two requests, credit, a frame and a match.
void MessageToSelf(benchmark::State& state) {
  Worker worker = *Worker::Create({.transports = "tcp", .devices = "lo"});
  Endpoint self = *worker.Connect(*worker.address());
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

}  // namespace
}  // namespace towline
