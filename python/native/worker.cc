#include "worker.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "operations.h"

namespace towline::python {
namespace {

using Settings = std::map<std::string, std::string>;

// So that an event loop's other work gets its turn.
constexpr int kRoundsPerPump = 8;

// Under the interpreter's lock.
std::vector<std::weak_ptr<WorkerState>>& AllWorkers() {
  static std::vector<std::weak_ptr<WorkerState>> workers;
  return workers;
}

WorkerOptions OptionsOf(const Settings& settings) {
  WorkerOptions options;
  for (const auto& [name, value] : settings) Check(options.Set(name, value));
  options.shared = true;  // The garbage collector runs on any thread.
  return options;
}

WorkerHandle Create(const Settings& settings) {
  const WorkerOptions options = OptionsOf(settings);
  auto worker = std::make_shared<Worker>(Unwrap(Blocking([&] { return Worker::Create(options); })));
  return {WorkerState::Make(std::move(worker), nullptr)};
}

WorkerHandle Join(const Settings& settings, nb::handle rank, nb::handle size,
                  std::optional<std::string> root, nb::handle timeout) {
  JobOptions options{.root = std::move(root), .worker = OptionsOf(settings)};
  if (!rank.is_none()) options.rank = Unsigned(rank, "rank");
  if (!size.is_none()) options.size = Unsigned(size, "size");
  if (!timeout.is_none()) options.timeout = TimeoutOf(timeout);
  const auto job = std::make_shared<Job>(Unwrap(Blocking([&] { return Job::Join(options); })));
  return {WorkerState::Make({job, &job->worker()}, job)};
}

std::shared_ptr<Job> JobOf(const WorkerHandle& self) {
  const std::shared_ptr<Worker> keep_alive = self.worker->Get();
  return self.worker->job.lock();
}

Owned<Peer> Keep(const WorkerPtr& worker, Result<Endpoint> endpoint) {
  return {worker, worker->peers->Keep(Unwrap(std::move(endpoint)))};
}

ConnectOptions ConnectOptionsOf(Pins& pins, nb::handle private_data, nb::handle timeout) {
  ConnectOptions options{.private_data = pins.Add(private_data, Use::kReadNow)};
  if (!timeout.is_none()) options.timeout = TimeoutOf(timeout);
  return options;
}

// For an event loop. Returns the tokens that are ready, and whether it may sleep on the descriptor.
nb::tuple Pump(const WorkerHandle& self, bool arms) {
  const std::shared_ptr<Worker> worker = self.worker->Get();
  const bool armed = Blocking([&] {
    for (int round = 0; round < kRoundsPerPump; ++round) {
      worker->Progress();
      if (!self.worker->peers->ready->empty()) return false;
      if (arms && worker->Arm()) return true;
    }
    return false;
  });
  NeedsGil::DeletePending();
  return nb::make_tuple(self.worker->peers->ready->Take(), armed);
}

void BindJob(nb::class_<WorkerHandle>& bound) {
  using Self = const WorkerHandle&;
  const auto any = nb::arg().none();
  bound.def_static("join", &Join, any, any, any, any, any)
      .def("job_rank", [](Self self) { return JobOf(self)->rank(); })
      .def("job_hosts",
           [](Self self) {
             const std::shared_ptr<Job> job = JobOf(self);
             std::vector<std::string> hosts(job->size());
             for (std::size_t rank = 0; rank < hosts.size(); ++rank) hosts[rank] = job->host(rank);
             return hosts;
           })
      .def("job_rank_of",
           [](Self self, nb::handle id) {
             return JobOf(self)->RankOf(WorkerId{Unsigned(id, "worker")});
           })
      .def("job_connect", [](Self self, nb::handle rank) {
        return Keep(self.worker, JobOf(self)->Connect(Unsigned(rank, "rank")));
      });
}

}  // namespace

std::shared_ptr<Peer> Peers::Keep(Endpoint endpoint, std::string private_data) {
  const EndpointId id = endpoint.id();
  std::shared_ptr<Peer> peer(
      new Peer{std::move(endpoint), std::move(private_data), Inbox<std::monostate>(ready)});
  {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = open_.try_emplace(id, peer);
    if (!is_new) return entry->second;
  }
  peer->endpoint.OnEnd([weak = weak_from_this(), id](const Status&) {
    if (const auto peers = weak.lock()) peers->OnEnd(id);
  });
  return peer;
}

void Peers::OnEnd(EndpointId id) {
  std::unique_lock lock(mutex_);
  const auto entry = open_.extract(id);
  lock.unlock();
  if (entry) entry.mapped()->end.Latch();
}

WorkerPtr WorkerState::Make(std::shared_ptr<Worker> worker, const std::shared_ptr<Job>& job) {
  auto state = std::make_shared<WorkerState>(std::move(worker), job);
  std::erase_if(AllWorkers(), [](const auto& weak) { return weak.expired(); });
  AllWorkers().push_back(state);
  return state;
}

void WorkerState::DestroyAll() {
  BeginExit();
  for (const auto& weak : std::exchange(AllWorkers(), {})) {
    if (const WorkerPtr state = weak.lock()) Blocking([&] { state->Destroy(); });
  }
  NeedsGil::DeletePending();
}

void WorkerState::CheckProcess() const {
  if (inherited())
    Raise({Code::kStaleHandle, "this belongs to the process that forked us; make a new worker"});
}

std::shared_ptr<Worker> WorkerState::Find() {
  const std::lock_guard lock(mutex_);
  return worker_;
}

std::shared_ptr<Worker> WorkerState::Get() {
  CheckProcess();
  std::shared_ptr<Worker> worker = Find();
  if (worker == nullptr) Raise(WorkerClosed());
  return worker;
}

void WorkerState::Destroy() {
  if (inherited()) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Worker> worker = std::move(worker_);
  lock.unlock();
  if (worker == nullptr) return;
  worker->Shutdown();
  while (worker->Progress()) {
  }
}

void BindWorker(nb::module_& module) {
  using Self = const WorkerHandle&;
  const auto any = nb::arg().none();
  nb::class_<WorkerHandle> bound(module, "Worker");
  BindReceives(bound, [](Self self) { return self.worker->Get(); });
  BindJob(bound);
  bound.def_static("create", &Create)
      .def("destroy",
           [](Self self) {
             Blocking([&] { self.worker->Destroy(); });
             NeedsGil::DeletePending();
           })
      .def("is_usable",
           [](Self self) { return !self.worker->inherited() && self.worker->Find() != nullptr; })
      .def(
          "connect",
          [](Self self, std::string_view host_port, nb::handle private_data, nb::handle timeout) {
            const std::shared_ptr<Worker> worker = self.worker->Get();
            Pins pins;
            const ConnectOptions options = ConnectOptionsOf(pins, private_data, timeout);
            return Keep(self.worker, Blocking([&] { return worker->Connect(host_port, options); }));
          },
          any, any, any)
      .def(
          "connect_address",
          [](Self self, const Address& address, nb::handle private_data, nb::handle timeout) {
            Pins pins;
            return Keep(self.worker, self.worker->Get()->Connect(
                                         address, ConnectOptionsOf(pins, private_data, timeout)));
          },
          any, any, any)
      .def("advertise", [](Self self) { return Unwrap(self.worker->Get()->Advertise()); })
      .def("find_endpoint",
           [](Self self, nb::handle id) {
             return Keep(self.worker,
                         self.worker->Get()->FindEndpoint(EndpointId{Unsigned(id, "source")}));
           })
      .def("endpoints",
           [](Self self) {
             std::vector<Owned<Peer>> all;
             for (Endpoint& endpoint : Unwrap(self.worker->Get()->Endpoints()))
               all.push_back(Keep(self.worker, std::move(endpoint)));
             return all;
           })
      .def("progress",
           [](Self self) {
             return Blocking([worker = self.worker->Get()] { return worker->Progress(); });
           })
      .def("fd", [](Self self) { return self.worker->Get()->fd(); })
      .def("pump", &Pump)
      .def("spin_time",
           [](Self self) {
             const std::shared_ptr<Worker> worker = self.worker->Find();
             return std::chrono::duration<double>(worker ? worker->SpinTime() : Duration()).count();
           })
      .def("set_secret",
           [](Self self, std::string_view secret) { Check(self.worker->Get()->SetSecret(secret)); })
      .def("id", [](Self self) { return static_cast<std::uint64_t>(self.worker->Get()->id()); })
      .def("snapshot", [](Self self, bool json) {
        return Text(
            self.worker->Get()->Snapshot(json ? SnapshotFormat::kJson : SnapshotFormat::kText));
      });
  module.def("destroy_all", &WorkerState::DestroyAll);
}

}  // namespace towline::python
