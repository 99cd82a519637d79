#include <sched.h>

#include <cerrno>
#include <cstdio>
#include <deque>

#include "absl/strings/str_format.h"
#include "cli/cuda_memory.h"
#include "cli/perf.h"

namespace towline::cli {
namespace {

constexpr std::size_t kMaxWaitingClients = 256;

Status ServeOne(Worker& worker, Endpoint client, const PerfOptions& options) {
  Result<bool> more = true;
  while (*more) more = RunAsServer(worker, client, options.max_memory, options.memory);
  return more.ok() ? client.Close().Wait().status : more.status();
}

}  // namespace

Result<Worker> StartWorker(const PerfOptions& options) {
  if (options.cpu) {
    cpu_set_t cpus{};
    CPU_SET(*options.cpu, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus) != 0) {
      return Status(
          Code::kInvalidArgument,
          absl::StrFormat("--cpu %d: this process may not run on such a CPU", *options.cpu));
    }
  }
  if (options.memory == Place::kCuda) {
    if (Status status = cuda::Start(); !status.ok()) return status;
  }
  return Worker::Create({.transports = options.transport, .shared = options.shared});
}

Status Serve(const std::string& host_port, const PerfOptions& options,
             const std::function<Status(const std::string& address)>& on_listening) {
  Result<Worker> worker = StartWorker(options);
  if (!worker.ok()) return worker.status();

  std::deque<Endpoint> waiting;
  bool has_served = false;
  const Result<Listener> listener = worker->Listen(host_port, [&](ConnectionRequest request) {
    if (!std::ranges::equal(request.private_data(), std::as_bytes(std::span(kPerfProtocol)))) {
      request.Reject(absl::StrFormat("this server speaks only '%s'", kPerfProtocol));
    } else if (options.once ? has_served : waiting.size() >= kMaxWaitingClients) {
      request.Reject("this towline perf takes no more clients");
    } else {
      has_served = true;
      // If this fails, so does serving the client.
      waiting.emplace_back(request.Accept())
          .Send(0, std::as_bytes(std::span(kPerfProtocol)),
                {.immediate = static_cast<std::uint32_t>(options.max_memory >> 20)})
          .OnComplete([](const Completion&) {});
    }
  });
  if (!listener.ok()) return listener.status();
  if (Status status = on_listening(listener->host_port()); !status.ok()) return status;

  while (true) {
    while (waiting.empty()) worker->Wait();
    Endpoint client = std::move(waiting.front());
    waiting.pop_front();
    Status status = ServeOne(*worker, std::move(client), options);
    if (options.once) return status;
    if (!status.ok()) absl::FPrintF(stderr, "towline: a client failed: %s\n", status.ToString());
  }
}

}  // namespace towline::cli
