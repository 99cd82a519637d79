#include "support/testbed.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>
#include <thread>

namespace towline::test {
namespace {

// Long enough for a loaded machine under a sanitizer. No test depends on being faster.
constexpr Duration kRealPatience = 60s;
constexpr Duration kVirtualPatience = 24h;
constexpr Duration kQuietTime = 10ms;

}  // namespace

Testbed::Testbed(std::string_view transport, std::uint64_t random_stream) : transport_(transport) {
  if (transport == "memory") network_.emplace(random_stream);
  idle_since_ = now();
}

Worker& Testbed::AddWorker(WorkerOptions options) {
  options.transports = transport_;
  if (!options.devices) options.devices = "lo";
  options.log_sink = [this](LogLevel, std::string_view line) {
    log_.append(line).push_back('\n');
    std::cout << line << '\n';
  };
  return workers_.emplace_back(
      Must(network_ ? network_->MakeWorker(options) : Worker::Create(options)));
}

std::string Testbed::any_port() const { return network_ ? "memory:0" : "127.0.0.1:0"; }

Testbed::Link Testbed::Connect(Worker& client, Worker& server) {
  Link link;
  const Listener listener = Must(server.Listen(
      any_port(), [&link](ConnectionRequest request) { link.server = request.Accept(); }));
  link.client = Must(client.Connect(listener.address()));
  const Completion up = Await(link.client.Flush());
  if (!up.ok()) throw std::runtime_error(up.status.ToString());
  return link;
}

bool Testbed::Step() {
  bool progressed = false;
  // A callback may add a worker.
  for (std::size_t i = 0, count = workers_.size(); i < count; ++i) {  // NOLINT(*-loop-convert)
    if (!paused_.contains(&workers_[i])) progressed |= workers_[i].Progress();
  }
  if (progressed) {
    idle_since_ = now();
  } else if (network_) {
    // So that a timer fires at most 1 ms or 1% late, yet hours pass in a few steps.
    Stall(std::max<Duration>(1ms, (now() - idle_since_) / 100));
  } else if (now() - idle_since_ > 1ms) {
    Stall(100us);
  }
  return progressed;
}

void Testbed::RunUntil(const std::function<bool()>& done, std::source_location caller) {
  const auto start = std::chrono::steady_clock::now();
  const Duration virtual_start = idle_since_ = now();
  while (!done()) {
    if (std::chrono::steady_clock::now() - start > kRealPatience ||
        now() - virtual_start > kVirtualPatience) {
      throw std::runtime_error(std::string(caller.file_name()) + ':' +
                               std::to_string(caller.line()) + ": waited in vain");
    }
    Step();
  }
}

Completion Testbed::Await(Request& request, std::source_location caller) {
  RunUntil([&request] { return request.done(); }, caller);
  return request.Wait();
}

void Testbed::RunFor(Duration time) {
  RunUntil([this, end = now() + time] { return now() >= end; });
}

void Testbed::RunUntilQuiet() {
  RunUntil([this] { return now() - idle_since_ >= kQuietTime; });
}

void Testbed::Stall(Duration time) {
  if (network_) return network_->Advance(time);
  std::this_thread::sleep_for(time);
}

Duration Testbed::now() const {
  return network_ ? network_->now() : std::chrono::steady_clock::now().time_since_epoch();
}

}  // namespace towline::test
