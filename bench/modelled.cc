// The ceiling that the protocols allow, on the tests' model of each adapter with its clock running.
// No figure here is of hardware. tests/verbs_model/timing.h has the costs, and their sources.
//
//   modelled [PEERS | rails]
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <deque>
#include <map>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

// Gives each worker a CPU of its own, which does nothing else until its calls have had their time.
class Cluster : public Testbed {
 public:
  Cluster(std::string_view profile, std::vector<model::DeviceSpec> devices)
      : Testbed("rc_model_" + std::string(profile), 0, std::move(devices)) {
    Quieten();
  }
  Cluster(std::string_view profile, std::size_t hosts) : Cluster(profile, Devices(hosts)) {}

  Worker& Add(WorkerOptions options) {
    options.dc_back_end = DcBackEnd::kAuto;
    return *cpus_.emplace_back(Cpu{&AddWorker(std::move(options))}).worker;
  }

  // The same for one among thousands. It sees only its own device, and rests for `nap` after each
  // poll that finds nothing.
  Worker& AddHost(WorkerOptions options, Duration nap = {}) {
    fabric().faults().only_listed = "model" + std::to_string(cpus_.size());
    Worker& worker = Add(std::move(options));
    cpus_.back().nap = nap;
    return worker;
  }

  // `tick` is the least step of the clock. A longer one makes every figure worse, and runs faster.
  Duration Run(Duration tick, const std::function<bool()>& done) {
    fabric().KeepTime();
    const Duration start = now();
    while (!done()) {
      if (now() - start > 1min) throw std::runtime_error("it did not finish");
      Duration next = now() + 1ms;
      for (Cpu& cpu : cpus_) {
        if (cpu.busy_until <= now()) {
          const bool progressed = cpu.worker->Progress();
          if (progressed) next = now();
          cpu.busy_until = now() + fabric().TakeTimeSpent() + (progressed ? Duration() : cpu.nap);
        }
        if (cpu.busy_until > now()) next = std::min(next, cpu.busy_until);
      }
      if (fabric().TakeActivity()) next = now();
      Stall(std::max(tick, std::min(next, fabric().next_arrival().time_since_epoch()) - now()));
    }
    return now() - start;
  }

 private:
  struct Cpu {
    Worker* worker;
    Duration busy_until{};
    Duration nap{};
  };

  static std::vector<model::DeviceSpec> Devices(std::size_t hosts) {
    std::vector<model::DeviceSpec> devices;
    while (devices.size() < hosts) devices.push_back({"model" + std::to_string(devices.size())});
    return devices;
  }

  std::vector<Cpu> cpus_;
};

// Of 1 MiB messages with 32 outstanding, in Gb/s.
double Stream(std::string_view profile, const char* transport, bool in_regions) {
  constexpr int kWindow = 32;
  constexpr int kWarmUp = 128;
  constexpr int kTimed = 512;
  Cluster cluster(profile, 2);
  Worker& client = cluster.Add({.transports = transport});
  Worker& server = cluster.Add({.transports = transport});
  Testbed::Link link = cluster.Connect(client, server);
  const Buffer data = Pattern(kMiB);
  Buffer source = data;
  Buffer sink(kMiB);
  const Region from = in_regions ? Must(client.Register(source)) : Region();
  const Region to = in_regions ? Must(server.Register(sink)) : Region();

  int sent = 0;
  int received = 0;
  const std::function<void()> send = [&] {
    if (sent++ >= kWarmUp + kTimed + kWindow) return;
    link.client.Send(1, source).OnComplete(
        [&](const Completion& done) { done.ok() ? send() : void(); });
  };
  const std::function<void()> receive = [&] {
    link.server.Receive(1, sink).OnComplete([&](const Completion& done) {
      if (!done.ok()) return;
      ++received;
      receive();
    });
  };
  for (int i = 0; i < kWindow; ++i) {
    server.Post(receive);
    client.Post(send);
  }
  cluster.Run(50ns, [&] { return received >= kWarmUp; });
  const int before = received;
  const Duration time = cluster.Run(50ns, [&] { return received >= before + kTimed; });
  if (sink != data) throw std::runtime_error("a message arrived changed");
  return 8.0 * kMiB * (received - before) / static_cast<double>(time.count());
}

// Of 1 MiB transfers between regions with 32 outstanding, in Gb/s, over ports of these speeds.
double Rails(std::span<const int> gigabits, std::string_view operation) {
  constexpr int kWindow = 32;
  constexpr int kTimed = 1024;
  std::vector<model::DeviceSpec> ports;
  std::array<std::string, 2> names;
  for (std::size_t i = 0; i < 2 * gigabits.size(); ++i) {
    ports.push_back({.name = "model" + std::to_string(i), .gigabits_per_second = gigabits[i / 2]});
    names[i % 2] += ports.back().name + ',';
  }
  Cluster cluster("", std::move(ports));
  Worker& client = cluster.Add({.devices = names[0]});
  Worker& server = cluster.Add({.devices = names[1]});
  Testbed::Link link = cluster.Connect(client, server);
  const Region here = Must(client.Allocate(kMiB));
  const Region there = Must(server.Allocate(kMiB));

  const auto post = [&] {
    if (operation == "put") return link.client.Put(there.key(), 0, here.bytes());
    if (operation == "get") return link.client.Get(there.key(), 0, here.bytes());
    link.server.Receive(1, there.bytes()).OnComplete([](const Completion&) {});
    return link.client.Send(1, here.bytes());
  };
  int done = 0;
  const std::function<void()> start = [&] {
    post().OnComplete([&](const Completion& completion) {
      if (!completion.ok()) return;
      ++done;
      start();
    });
  };
  for (int i = 0; i < kWindow; ++i) client.Post(start);
  // Opening a port takes its time, and the clock must move for that.
  const Duration warm = cluster.now() + 150ms;
  cluster.Run(200ns, [&] { return cluster.now() >= warm; });
  const int before = done;
  const Duration time = cluster.Run(50ns, [&] { return done >= before + kTimed; });
  client.Shutdown();
  server.Shutdown();
  return 8.0 * kMiB * (done - before) / static_cast<double>(time.count());
}

void ReportRails() {
  absl::PrintF("\n| Modelled ports, Gb/s | Messages | Puts | Gets |\n|---|---|---|---|\n");
  for (const std::vector<int>& gigabits :
       {std::vector{100}, {100, 100}, {400, 100}, {200, 200, 200, 200}}) {
    absl::PrintF("| %s |", absl::StrJoin(gigabits, " + "));
    for (const char* operation : {"message", "put", "get"}) {
      const double rate = Rails(gigabits, operation);
      absl::PrintF(" %.0f Gb/s (%.0f%%) |", rate,
                   100 * rate / std::reduce(gigabits.begin(), gigabits.end()));
    }
    absl::PrintF("\n");
    std::fflush(stdout);
  }
}

// Until all have connected to one worker at once, and each has had a message confirmed.
std::string Connect(std::string_view profile, std::size_t peers, std::size_t workers) {
  Cluster cluster(profile, 1 + workers);
  Worker& hub = cluster.AddHost({.transports = "all"});
  std::deque<Endpoint> accepted;
  const Listener listener = Must(hub.Listen(cluster.any_port(), [&](ConnectionRequest request) {
    accepted.push_back(request.Accept());
  }));
  std::vector<Worker*> callers(workers);
  for (Worker*& caller : callers) {
    caller = &cluster.AddHost({.transports = "all", .receive_buffers = 64}, 2ms);
  }

  std::vector<Endpoint> endpoints(peers);
  std::size_t confirmed = 0;
  for (std::size_t i = 0; i < peers; ++i) {
    endpoints[i] = Must(callers[i % workers]->Connect(listener.host_port()));
    endpoints[i]
        .Send(1, Bytes(), {.mode = SendMode::kConfirmed})
        .OnComplete([&](const Completion& done) { confirmed += done.ok() ? 1U : 0U; });
  }
  const Duration time = cluster.Run(100us, [&] { return confirmed == peers; });
  std::map<std::string_view, int> transports;
  for (const Endpoint& endpoint : endpoints) ++transports[endpoint.transport()];
  std::string cell = absl::StrFormat("%.2f s", std::chrono::duration<double>(time).count());
  for (const auto& [name, count] : transports) absl::StrAppendFormat(&cell, ", %d %s", count, name);
  hub.Shutdown();
  for (Worker* caller : callers) caller->Shutdown();
  return cell;
}

void Report(std::size_t peers) {
  // A worker and its devices' events take ten descriptors. With too few, peers share workers.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const std::size_t workers = std::min<std::size_t>(peers, std::bit_floor(files.rlim_max / 16));

  absl::PrintF(
      "| Modelled | Link | Regions, RC | Regions, DC | Plain buffers, RC | %d connects, from %d "
      "workers |\n",
      peers, workers);
  absl::PrintF("|---|---|---|---|---|---|\n");
  for (const std::string_view profile : model::Profiles()) {
    model::DeviceSpec device;
    model::ApplyProfile(profile, device);
    const auto rate = [&](const char* transport, bool in_regions) {
      const double gigabits = Stream(profile, transport, in_regions);
      return absl::StrFormat("%.0f Gb/s (%.0f%%)", gigabits,
                             100 * gigabits / device.gigabits_per_second);
    };
    absl::PrintF("| %s | %d Gb/s | %s | %s | %s | %s |\n", profile, device.gigabits_per_second,
                 rate("rc", true), device.dc == model::Dc::kWorks ? rate("dc", true) : "",
                 rate("rc", false), Connect(profile, peers, workers));
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace towline::test

int main(int argc, char** argv) try {
  if (argc == 2 && std::string_view(argv[1]) == "rails") {
    towline::test::ReportRails();
    return 0;
  }
  std::size_t peers = 4096;
  if (argc > 2 || (argc == 2 && (!absl::SimpleAtoi(argv[1], &peers) || peers - 1 >= 16384))) {
    throw std::invalid_argument("usage: modelled [PEERS | rails], with 1 to 16384 peers");
  }
  towline::test::Report(peers);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "modelled: %s\n", error.what());
  return 1;
}
