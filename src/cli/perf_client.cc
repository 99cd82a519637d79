#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "cli/output.h"
#include "cli/perf.h"

namespace towline::cli {
namespace {

constexpr Duration kForGreeting = std::chrono::seconds(5);
constexpr auto kSweep = std::to_array<std::uint64_t>(
    {8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20});

std::vector<Plan> MakePlans(const PerfOptions& options) {
  const bool latency = options.test == Test::kLatency;
  std::vector<Plan> plans;
  std::span<const std::uint64_t> sizes = options.sizes;
  if (sizes.empty()) sizes = std::span(kSweep).first(options.op == Op::kAtomic ? 1 : kSweep.size());
  for (const std::uint64_t size : sizes) {
    // A fraction of a second each.
    const std::uint64_t usual = std::clamp<std::uint64_t>(
        (latency ? 512 << 20 : 1024 << 20) / (size + 1), 2, latency ? 20'000 : 1'000'000);
    plans.push_back({options.test, options.op, size, options.iterations.value_or(usual),
                     latency ? 1 : options.window, options.verify, options.poll, options.cold,
                     options.beside, options.offset, options.unregistered, options.memory});
  }
  return plans;
}

std::string FormatRow(const Plan& plan, const Measurement& result, const Endpoint& server,
                      bool json, bool first) {
  const char* test = kTestNames[static_cast<std::size_t>(plan.test)];
  const char* op = kOpNames[static_cast<std::size_t>(plan.op)];
  const double rate = 1e6 / result.mean_us;
  const double mib_per_s = rate * static_cast<double>(plan.size) / (1 << 20);
  const bool beside = plan.beside != 0;
  const std::string_view transport = server.transport();
  if (json) {
    return absl::StrFormat(
        R"({"test":"%s","op":"%s","transport":%s,"size":%d,"iterations":%d,"latency_us":%.4f,)"
        R"("p50_us":%.4f,"p99_us":%.4f,"messages_per_s":%.1f,"mib_per_s":%.3f%s,%s})",
        test, op, JsonString(transport), plan.size, plan.iterations, result.mean_us, result.p50_us,
        result.p99_us, rate, mib_per_s,
        beside ? absl::StrFormat(R"(,"beside_mib_per_s":%.3f)", result.beside_mib_per_s) : "",
        LanesAsJson(server));
  }
  std::string text;
  if (first) {
    const char* span = plan.one_sided() ? ", there and back" : ", one way";
    text = absl::StrFormat(
        "%s of op %s over %s%s%s\n%10s %11s %10s %10s %10s %12s %10s%s\n", test, op, transport,
        plan.test == Test::kLatency ? span : absl::StrFormat(", window %d", plan.window),
        plan.verify ? ", every byte checked" : "", "size", "iterations", "mean us", "p50 us",
        "p99 us", "messages/s", "MiB/s", beside ? "  MiB/s beside" : "");
  }
  return text + absl::StrFormat("%10s %11d %10.2f %10.2f %10.2f %12.0f %10.1f%s",
                                FormatSize(plan.size), plan.iterations, result.mean_us,
                                result.p50_us, result.p99_us, rate, mib_per_s,
                                beside ? absl::StrFormat(" %13.1f", result.beside_mib_per_s) : "");
}

// Another program's listener may well accept us, and then never answer. Ours greets at once, even
// while it serves somebody else.
// Returns its --max-memory.
Result<std::uint64_t> AwaitGreeting(Endpoint& server, const std::string& host_port) {
  const auto stranger = [&host_port](const std::string& evidence) {
    return Status(Code::kProtocol,
                  absl::StrFormat("%s is a Towline listener, but not `towline perf --listen`: %s",
                                  Printable(host_port), evidence));
  };
  if (Status status = server.Flush().Wait().status; !status.ok()) {
    const bool by_stranger = status.code() == Code::kRejected &&
                             status.message().find("towline perf") == std::string_view::npos;
    const bool hung_up = status.code() == Code::kPeerClosed || status.code() == Code::kPeerAborted;
    return by_stranger || hung_up ? stranger(status.ToString()) : server.status();
  }
  std::string greeting(kPerfProtocol.size(), ' ');
  const Completion greeted = server.Receive(kAnyTag, std::as_writable_bytes(std::span(greeting)))
                                 .WithTimeout(kForGreeting)
                                 .Wait();
  const Status& status = greeted.status;
  if (status.ok() && greeting == kPerfProtocol)
    return std::uint64_t{greeted.envelope.immediate} << 20;
  if (status.ok() || status.code() == Code::kTruncated) return stranger("it sent something else");
  if (status.code() == Code::kDeadline) {
    return stranger("it sent no greeting within " + FormatDuration(kForGreeting));
  }
  return status.code() == Code::kPeerLost ? status : stranger(status.ToString());
}

Status MeasureAgainst(const std::string& host_port, const std::vector<Plan>& plans,
                      const PerfOptions& options) {
  Result<Worker> worker = StartWorker(options);
  if (!worker.ok()) return worker.status();
  Result<Endpoint> server =
      worker->Connect(host_port, {.private_data = std::as_bytes(std::span(kPerfProtocol))});
  if (!server.ok()) return server.status();
  const Result<std::uint64_t> max_memory = AwaitGreeting(*server, host_port);
  if (!max_memory.ok()) return max_memory.status();
  for (const Plan& plan : plans) {
    const Status status = plan.CheckServer(*max_memory);
    if (status.ok()) continue;
    std::ignore = server->Close().Wait();
    return status;
  }

  for (const Plan& plan : plans) {
    const Result<Measurement> result = RunAsClient(*worker, *server, plan);
    if (!result.ok()) return result.status();
    const bool first = &plan == &plans.front();
    Status status = PrintLine(FormatRow(plan, *result, *server, options.json, first));
    if (!status.ok()) return status;
  }
  if (const std::string lanes = DescribeLanes(*server); !options.json && !lanes.empty()) {
    if (Status status = PrintLine(lanes); !status.ok()) return status;
  }
  return server->Close().Wait().status;
}

// The next CPU that we may use, so that the two sides do not share one unless they must.
std::size_t CpuAfter(std::size_t cpu) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (std::size_t step = 1; step < CPU_SETSIZE; ++step) {
    if (const std::size_t next = (cpu + step) % CPU_SETSIZE; CPU_ISSET(next, &allowed)) return next;
  }
  return cpu;
}

// Writes its address to `pipe`. It prints nothing: the client meets the same errors and tells.
[[noreturn]] void BecomeLocalPeer(int pipe, PerfOptions options) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  options.once = true;
  options.max_memory = 3 * Plan::kMaxMemory;
  if (options.cpu) options.cpu = CpuAfter(*options.cpu);
  const Status status = Serve("127.0.0.1:0", options, [pipe](const std::string& address) {
    return write(pipe, address.data(), address.size()) < 0 ? Status(Code::kUnavailable) : Status();
  });
  _exit(status.ok() ? 0 : 1);
}

Status MeasureLocally(const std::vector<Plan>& plans, const PerfOptions& options) {
  std::array<int, 2> ends{};
  const pid_t peer = pipe(ends.data()) == 0 ? fork() : -1;
  if (peer < 0) {
    const int error = errno;
    return {Code::kUnavailable, "cannot start the local peer", error};
  }
  if (peer == 0) BecomeLocalPeer(ends[1], options);
  const absl::Cleanup reap = [peer] {
    kill(peer, SIGKILL);
    waitpid(peer, nullptr, 0);
  };

  close(ends[1]);
  std::array<char, 128> address{};
  const ssize_t size = read(ends[0], address.data(), address.size() - 1);
  close(ends[0]);
  if (size > 0) return MeasureAgainst(address.data(), plans, options);
  const Status cause = StartWorker(options).status();
  return cause.ok() ? Status(Code::kUnavailable, "the local peer cannot listen on 127.0.0.1")
                    : cause;
}

}  // namespace

Status Measure(const std::optional<std::string>& host_port, const PerfOptions& options) {
  const std::vector<Plan> plans = MakePlans(options);
  for (const Plan& plan : plans) {
    if (Status status = plan.Check(); !status.ok()) return status;
  }
  return host_port ? MeasureAgainst(*host_port, plans, options) : MeasureLocally(plans, options);
}

}  // namespace towline::cli
