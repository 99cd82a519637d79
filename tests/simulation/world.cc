#include "simulation/world.h"

#include <ostream>

#include "core/handles/handles.h"
#include "transport/ib_dc/dc_transport.h"
#include "transport/ib_rc/rc_transport.h"
#include "transport/ib_ud/ud_transport.h"
#include "transport/shm/shm_transport.h"

namespace towline::simulation {
namespace {

// The streams of one seed.
enum Stream : std::uint8_t { kActions, kEntropy, kPipes, kDevices, kStreams };

// They take long, so a fixed share of the seeds has one.
bool HasCrowd(std::uint64_t seed) { return seed % 100 == 50; }

}  // namespace

World::World(std::uint64_t seed, std::ostream* echo)
    : echo_(echo),
      random_((seed * kStreams) + kActions),
      system_((seed * kStreams) + kEntropy),
      scenario_(Scenario::Draw(random_, HasCrowd(seed))),
      network_((seed * kStreams) + kPipes),
      fabric_(network_.platform().clock, (seed * kStreams) + kDevices),
      isolations_(nodes()) {
  for (const model::DeviceSpec& device : scenario_.devices) fabric_.AddDevice(device);
  network_.SetLinks(scenario_.links);
  Note("%s", scenario_.ToString());
}

void World::Append(const std::string& event) {
  const std::size_t start = trace_.size();
  absl::StrAppendFormat(&trace_, "%9d us  %s\n", now().count() / 1000, event);
  if (echo_ != nullptr) *echo_ << &trace_[start] << std::flush;
}

Result<Worker> World::MakeWorker(Node node) {
  core::Platform platform = network_.platform(node);
  platform.host = core::HostId{(node / scenario_.nodes_per_host) + 1};
  ib::System system = fabric_.system();
  system.start = [this, node, start = system.start](ib::ControlThread& thread) {
    thread_owners_.push_back(node);
    return start(thread);
  };
  system.pause = [this](Duration time) {
    network_.Advance(std::max<Duration>(time, std::chrono::milliseconds(10)));
  };
  const auto adapters = std::make_shared<ib::AdapterSource>(system);
  for (const auto driver : {ud::Driver, dc::Driver, rc::Driver}) {
    if (!scenario_.has_rdma()) break;
    platform.drivers.insert(platform.drivers.begin(), driver(adapters));
  }
  if (scenario_.Has("shm")) platform.drivers.insert(platform.drivers.begin(), shm::Driver());
  WorkerOptions options = scenario_.workers[node];
  options.name = absl::StrFormat("n%d", node);
  options.log_sink = [this](LogLevel, std::string_view line) { Note("    %s", line); };
  return core::Handles::MakeWorker(options, platform);
}

void World::Kill(Node node) {
  network_.ResetAllOf(node);
  shared_memory_.DetachRings(node);
}

void World::Isolate(Node node, bool isolated) {
  isolations_[node] += isolated ? 1 : -1;
  network_.Isolate(node, isolations_[node] != 0);
  fabric_.Isolate(scenario_.devices[node].name, isolations_[node] != 0);
}

void World::StopThreads(Node node, bool stopped) {
  for (std::size_t index = 0; index < thread_owners_.size(); ++index) {
    if (thread_owners_[index] == node) fabric_.StopThread(index, stopped);
  }
}

}  // namespace towline::simulation
