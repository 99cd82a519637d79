#include "support/testbed.h"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>
#include <thread>
#include <utility>

#include "core/base/text.h"
#include "core/handles/handles.h"
#include "support/cuda.h"
#include "support/failing_allocations.h"
#include "support/random.h"
#include "support/sleeping_peer.h"
#include "transport/ib_dc/dc_transport.h"
#include "transport/ib_rc/rc_transport.h"
#include "transport/ib_ud/ud_transport.h"
#include "transport/shm/shm_transport.h"

namespace towline::test {
namespace {

// Long enough for a loaded machine under a sanitizer or an emulator. No test depends on being
// faster.
constexpr Duration kRealPatience = 180s;
constexpr Duration kVirtualPatience = 24h;
constexpr Duration kQuietTime = 10ms;

}  // namespace

std::vector<std::string> RdmaDevices() {
  const char* list = std::getenv("TOWLINE_TEST_DEVICES");  // NOLINT(*-mt-unsafe)
  return core::SplitList(list == nullptr ? "" : list);
}

std::vector<std::string_view> ProcessTransports() {
  std::vector<std::string_view> transports = {"tcp",        "shm",        "shm_mixed", "tcp_shared",
                                              "shm_shared", "tcp_thread", "shm_thread"};
  if (!RdmaDevices().empty()) {
    transports.insert(transports.end(), {"rc", "ud", "dc", "dc_lean", "ud_mixed", "rc_thread",
                                         "ud_thread", "dc_thread"});
  }
  return transports;
}

std::vector<std::string_view> Transports() {
  std::vector<std::string_view> transports = ProcessTransports();
  transports.insert(transports.end(),
                    {"memory", "rc_model", "ud_model", "ud_rough_model", "dc_model",
                     "dc_mlx5_model", "dc_lean_rough_model", "dc_lean_mlx5_model", "rc_mixed_model",
                     "dc_mixed_mlx5_model", "rc_shared_model"});
  transports.insert(transports.end(), {"tcp_cuda", "shm_cuda", "tcp_varied_cuda", "shm_varied_cuda",
                                       "shm_thread_cuda", "ud_rough_model_cuda", "rc_model_cuda",
                                       "rc_model_peermem_cuda", "rc_model_dmabuf_varied_cuda",
                                       "dc_mlx5_model_dmabuf_cuda"});
  std::ranges::copy(ProfileTransports(), std::back_inserter(transports));
  return transports;
}

// On each adapter, the two transports that a worker chooses by default.
std::vector<std::string_view> ProfileTransports() {
  return {"rc_mlx5ib_model",         "dc_mlx5ib_model",       "rc_striped_mlx5roce_model",
          "dc_mlx5roce_model",       "rc_mlx5vf_model",       "dc_mlx5vf_model",
          "rc_bnxt_model",           "ud_bnxt_model",         "rc_irdma_model",
          "ud_irdma_model",          "rc_hfi1_model",         "ud_hfi1_model",
          "rc_tight_mlx5ib_model",   "dc_tight_mlx5ib_model", "rc_tight_bnxt_model",
          "rc_tight_irdma_model",    "ud_tight_hfi1_model",   "rc_tight_hfi1_model",
          "dc_tight_mlx5roce_model", "rc_tight_mlx5vf_model"};
}

std::vector<std::string_view> TransportsOf(std::string_view kind) {
  std::vector<std::string_view> transports = Transports();
  std::erase_if(transports, [kind](std::string_view name) { return !name.starts_with(kind); });
  return transports;
}

std::function<model::Fate(Bytes)> RoughNetwork(std::uint64_t random_stream) {
  return [random = Random(random_stream)](Bytes) mutable -> model::Fate {
    if (random.OneIn(20)) return {.copies = 0};
    return {.copies = random.OneIn(20) ? 2 : 1,
            .delay = random.OneIn(20) ? Duration(random.Skewed(3'000'000)) : Duration()};
  };
}

Testbed::Testbed(std::string_view transport, std::uint64_t random_stream,
                 std::vector<model::DeviceSpec> model_devices)
    : transport_(transport) {
  const bool modelled = Has("model");
  if (Has("cuda"))
    placed::SetPlacement(Has("varied") ? placed::Placement::kVaried : placed::Placement::kGpu);
  if (transport.starts_with("memory") || modelled) network_.emplace(random_stream);
  if (!network_ && !transport.starts_with("tcp") && !transport.starts_with("shm")) {
    rdma_devices_ = RdmaDevices();
  }
  if (modelled) BuildFabric(std::move(model_devices), random_stream);
  idle_since_ = now();
}

void Testbed::BuildFabric(std::vector<model::DeviceSpec> model_devices,
                          std::uint64_t random_stream) {
  fabric_.emplace(network_->platform().clock, random_stream);
  if (Has("rough")) {
    fabric_->faults().datagram = RoughNetwork(random_stream);
    model_devices.back().mtu = IBV_MTU_1024;
  }
  if (Has("peermem"))
    fabric_->faults().peer_memory = TOWLINE_CUDA_FUNCTION(cuda_model_peer_address);
  fabric_->faults().takes_dma_bufs = Has("dmabuf");
  if (Has("tight")) fabric_->faults().memlock_bytes_each = 8 * kMiB;
  for (model::DeviceSpec& device : model_devices) {
    for (const std::string_view profile : model::Profiles()) {
      if (Has(profile)) model::ApplyProfile(profile, device);
    }
    device.soft = Has("soft");
    if (Has("mlx5")) device.dc = model::Dc::kWorks;
    rdma_devices_.push_back(device.name);
    fabric_->AddDevice(std::move(device));
  }
}

std::string_view Testbed::transport() const {
  return std::string_view(transport_).substr(0, transport_.find('_'));
}

bool Testbed::lossy() {
  return std::getenv("TOWLINE_TEST_LOSSY") != nullptr;  // NOLINT(*-mt-unsafe)
}

Worker& Testbed::AddWorker(WorkerOptions options, std::optional<core::HostId> host) {
  Worker& worker = workers_.emplace_back(Must(TryWorker(std::move(options), host)));
  if (Has("thread")) StopProgressThread(worker);
  return worker;
}

Result<Worker> Testbed::TryWorker(WorkerOptions options, std::optional<core::HostId> host) {
  const bool may_fail = allocations_may_fail;
  const SpareAllocations harness;
  core::Platform platform =
      network_ ? network_->platform(static_cast<std::size_t>(host.value_or(core::HostId{})))
               : core::Platform();
  if (Has("mixed")) PlaceInMixture(options, platform);
  platform.host = host.value_or(platform.host);
  if (!options.transports) options.transports = transport();
  if (!options.devices) {
    // Only libibverbs knows the model's devices, and a worker without RDMA does not ask it.
    options.devices = rdma_devices_.empty() || options.transports == "memory"
                          ? "lo"
                          : "lo," + rdma_devices_[workers_.size() % rdma_devices_.size()];
  }
  options.log_sink = [this](LogLevel, std::string_view line) {
    log_.append(line).push_back('\n');
    if (!quiet_) std::cout << line << '\n';
  };
  ApplyWords(options);
  if (!network_ && !Has("lean") && !Has("mixed")) {
    allocations_may_fail = may_fail;
    return Worker::Create(options);
  }
  ib::System system;
  if (fabric_) {
    system = fabric_->system();
    system.pause = [this](Duration time) { Stall(std::max<Duration>(time, 1ms)); };
    const auto adapters = std::make_shared<ib::AdapterSource>(system);
    for (const auto driver : {ud::Driver, dc::Driver, rc::Driver}) {
      platform.drivers.insert(platform.drivers.begin(), driver(adapters));
    }
    if (Has("mixed")) platform.drivers.insert(platform.drivers.begin(), shm::Driver());
  }
  for (core::TransportDriver& driver : platform.drivers) {
    if (Has("lean") && driver.name == "dc") driver = WithSleepingPeer(std::move(driver), system);
  }
  allocations_may_fail = may_fail;
  return core::Handles::MakeWorker(options, platform);
}

void Testbed::ApplyWords(WorkerOptions& options) const {
  if (Has("shared")) options.shared = true;
  if (Has("thread")) options.progress_thread = true;
  if (Has("lean")) options.dc_initiators = 1;
  if (Has("striped") && !options.rc_queue_pairs) options.rc_queue_pairs = 3;
  if (fabric_ && !options.dc_back_end) {
    options.dc_back_end = Has("mlx5") ? DcBackEnd::kMlx5 : DcBackEnd::kAuto;
  }
}

// Workers take turns between two hosts. Of every five, one has only the transport of last resort,
// and one takes no peer on RC.
void Testbed::PlaceInMixture(WorkerOptions& options, core::Platform& platform) const {
  const std::size_t index = workers_.size() % 5;
  // Between hosts, TCP would have to leave loopback.
  const char* real_last_resort = transport() == "shm" ? "tcp" : "ud";
  const char* last_resort = network_ ? "memory" : real_last_resort;
  if (!options.transports) options.transports = index < 4 ? "all" : last_resort;
  if (transport() == "shm") return;
  if (index != 4) platform.host = core::HostId{1 + (index % 2)};
  if (!options.rc_peers && index == (transport() == "rc" ? 3 : 1)) options.rc_peers = 0;
}

std::string Testbed::any_port() const { return network_ ? "memory:0" : "127.0.0.1:0"; }

Testbed::Link Testbed::Connect(Worker& client, Worker& server) {
  Link link;
  const Listener listener = Must(server.Listen(
      any_port(), [&link](ConnectionRequest request) { link.server = request.Accept(); }));
  link.client = Must(client.Connect(listener.host_port()));
  const Completion up = Await(link.client.Flush());
  if (!up.ok()) throw std::runtime_error(up.status.ToString());
  return link;
}

void Testbed::ExpectTraffic(Endpoint& from, Endpoint& to, std::size_t size) {
  const placed::Buffer data = placed::Pattern(size);
  placed::Buffer buffer(size);
  Request send = from.Send(1, data);
  EXPECT_OK(Await(to.Receive(1, buffer)));
  EXPECT_OK(Await(send));
  EXPECT_TRUE(SameBytes(buffer, data));
}

bool Testbed::Step() {
  bool progressed = false;
  // A callback may add a worker.
  for (std::size_t i = 0, count = workers_.size(); i < count; ++i) {  // NOLINT(*-loop-convert)
    if (on_turn_) on_turn_(workers_[i]);
    if (!paused_.contains(&workers_[i])) progressed |= workers_[i].Progress();
  }
  if (fabric_) progressed |= fabric_->TakeActivity();
  if (progressed) {
    idle_since_ = now();
  } else if (network_) {
    // So that a timer fires at most 1 ms or 1% late, yet hours pass in a few steps.
    const Duration arrival = fabric_ ? fabric_->next_arrival().time_since_epoch() : kForever;
    Stall(std::min(arrival - now(), std::max<Duration>(1ms, (now() - idle_since_) / 100)));
  } else if (now() - idle_since_ > 1ms) {
    Stall(100us);
  }
  return progressed;
}

bool Testbed::uses_real_ipc() const { return uses_ipc() && cuda::IsReal(); }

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
  if (Has("thread") && !request.done()) AwaitBesideThreads(request, caller);
  RunUntil([&request] { return request.done(); }, caller);
  return request.Wait();
}

void Testbed::AwaitBesideThreads(const Request& request, std::source_location caller) {
  const auto for_each_running = [this](auto action) {
    for (const Worker& worker : workers_) {
      if (worker && !paused_.contains(&worker) &&
          core::Handles::CoreOf(worker).settings.progress_thread) {
        action(worker);
      }
    }
  };
  // A step runs the callbacks, which may pause workers or add some.
  RunUntil(
      [&] {
        for_each_running(StartProgressThread);
        for (const Duration end = now() + 5ms; !request.done() && now() < end;) Stall(20us);
        for_each_running(StopProgressThread);
        return request.done();
      },
      caller);
  Step();
}

void Testbed::StartProgressThread(const Worker& worker) {
  core::WorkerCore& core = core::Handles::CoreOf(worker);
  const core::WorkerLock lock(core);
  ASSERT_OK(core.sharing->StartProgressThread());
}

void Testbed::StopProgressThread(const Worker& worker) {
  core::WorkerCore& core = core::Handles::CoreOf(worker);
  const core::WorkerLock lock(core);
  core.sharing->StopProgressThread();
}

void Testbed::RunFor(Duration time) {
  RunUntil([this, end = now() + time] { return now() >= end; });
}

// Time in which this process was kept off its CPU shows nothing, since no worker ran in it.
void Testbed::RunUntilQuiet() {
  Duration quiet{};
  RunUntil([&, last = now()]() mutable {
    const Duration before = std::exchange(last, now());
    quiet = idle_since_ > before ? 0s : quiet + std::min<Duration>(last - before, 1ms);
    return network_ ? last - idle_since_ >= kQuietTime : quiet >= kQuietTime;
  });
}

// An atomic in software needs no credit, and its frames keep their order with all others.
void Testbed::RunUntilOutOfCredit(Endpoint& to, Worker& receiver) {
  RunUntil([&to] { return to.counters().credit_waits != 0; });
  std::uint64_t word = 0;
  const Region region = Must(receiver.Register(std::as_writable_bytes(std::span(&word, 1))));
  for (int still = 0; still < 2;) {
    const std::uint64_t sent = to.counters().messages_sent;
    ASSERT_OK(Await(to.Atomic64(region.key(), 0, AtomicOp::kAdd, 1)));
    still = to.counters().messages_sent == sent ? still + 1 : 0;
  }
}

void Testbed::Stall(Duration time) {
  if (network_) return network_->Advance(time);
  std::this_thread::sleep_for(time);
}

Duration Testbed::now() const {
  return network_ ? network_->now() : std::chrono::steady_clock::now().time_since_epoch();
}

}  // namespace towline::test
