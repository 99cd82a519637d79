#include "core/base/locked_memory.h"
#include "core/base/variables.h"
#include "core/handles/buffer_calls.h"
#include "core/handles/handles.h"
#include "core/worker/snapshot.h"

namespace towline {
namespace {

using core::Handles;
using core::WorkerCore;
using core::WorkerLock;

// Turns a user's handler into one that takes the core's object, or null if it is empty.
template <typename Argument, typename Public>
core::SharedHandler<Argument> Adapt(WorkerCore& worker, Callback<Public>&& handler,
                                    core::CallbackId id) {
  if (!handler || worker.retired()) return nullptr;
  Callback<Public> wrapped =
      WorkerLock(worker).Wrap(std::move(handler), id, core::Sharing::Calls::kMany);
  return std::make_shared<absl::AnyInvocable<void(Argument)>>(
      [&worker, wrapped = std::move(wrapped)](Argument argument) mutable {
        worker.CallApplication([&] { wrapped(Handles::Wrap(std::forward<Argument>(argument))); });
      });
}

template <typename Body>
auto WhileRunning(const core::Handle<WorkerCore>& worker, Body body) -> decltype(body()) {
  if (!worker) return core::EmptyHandle("Worker");
  const WorkerLock lock(*worker);
  if (!worker->status().ok()) return worker->status();
  return core::Guarded(*worker, body);
}

// The same for a call that returns a Request, and has the lock.
template <typename Body>
[[gnu::always_inline]] inline Request StartWhileRunning(WorkerCore& worker, Body body) {
  return Handles::StartLocked(worker, [&](Envelope& received) {
    return worker.status().ok() ? body(received)
                                : &core::Operation::Completed(worker, worker.status());
  });
}

[[gnu::always_inline]] inline Request ReceiveFromAny(WorkerCore& worker, TagMatch match,
                                                     MutableBytes buffer, const ReceiveOptions&) {
  return StartWhileRunning(worker, [&](Envelope& received) {
    return core::PostReceive(worker, nullptr, match, buffer, received);
  });
}

Request ReceiveListFromAny(WorkerCore& worker, TagMatch match,
                           std::span<const MutableBytes> buffers, const ReceiveOptions&) {
  return StartWhileRunning(
      worker, [&](Envelope&) { return &core::PostReceive(worker, nullptr, match, buffers); });
}

Request ReceiveListFromAnyOnGpu(WorkerCore& worker, TagMatch match,
                                std::span<const MutableBytes> buffers,
                                const ReceiveOptions& options) {
  if (!worker.status().ok()) return {};
  return core::StartOnGpu(worker, buffers, options, [&](core::GpuBuffers& gpu) -> auto& {
    return core::PostReceive(worker, nullptr, match, buffers, &gpu);
  });
}

[[gnu::noinline]] Request ReceiveFromAnyOnGpu(WorkerCore& worker, TagMatch match,
                                              MutableBytes buffer, const ReceiveOptions& options) {
  return ReceiveListFromAnyOnGpu(worker, match, {&buffer, 1}, options);
}

// It holds a reference, as the waits do, because a callback may destroy the Worker.
[[gnu::always_inline]] inline bool MakeProgress(WorkerCore& core) {
  const core::Ref worker(core);
  return worker->sharing != nullptr ? worker->sharing->waiters().Progress()
                                    : worker->engine().Progress();
}

template <typename Listen>
Result<Listener> StartListener(const core::Handle<WorkerCore>& worker,
                               Callback<ConnectionRequest>&& on_request, Listen listen) {
  return WhileRunning(worker, [&]() -> Result<Listener> {
    if (!on_request) return Status(Code::kInvalidArgument, "a listener needs a callback");
    Result<std::unique_ptr<core::ListenerCore>> listener = listen();
    if (!listener.ok()) return listener.status();
    (*listener)->SetHandler(Adapt<std::unique_ptr<core::IncomingConnection>>(
        *worker, std::move(on_request), {listener->get()}));
    return Handles::Wrap(*std::move(listener));
  });
}

Result<Region> WrapRegion(Result<std::unique_ptr<core::RegionCore>> region) {
  if (!region.ok()) return region.status();
  return Handles::Wrap(*std::move(region));
}

Result<Endpoint> WrapEndpoint(const Result<core::Ref<core::EndpointCore>>& endpoint) {
  if (!endpoint.ok()) return endpoint.status();
  return Handles::Wrap(**endpoint);
}

}  // namespace

Result<Worker> Worker::Create(const WorkerOptions& options) try {
  return Handles::MakeWorker(options, {});
} catch (const std::bad_alloc&) {
  return core::OutOfMemory();
}

Result<Listener> Worker::Listen(std::string_view host_port,
                                Callback<ConnectionRequest> on_request) {
  return StartListener(core_, std::move(on_request), [&] { return core_->Listen(host_port); });
}

Result<Listener> Worker::Listen(Callback<ConnectionRequest> on_request) {
  return StartListener(core_, std::move(on_request), [&] { return core_->ListenWithoutPort(); });
}

Result<Endpoint> Worker::Connect(std::string_view host_port, const ConnectOptions& options) {
  if (!core_) return core::EmptyHandle("Worker");
  // A name server may take seconds, in which other threads must be able to use the worker.
  const auto plan = [&]() -> Result<std::unique_ptr<core::Dialer::Plan>> {
    try {
      return core_->Resolve(host_port);
    } catch (const std::bad_alloc&) {
      core::Locked(*core_, [this] { core_->OnOutOfMemory(); });
      return core::OutOfMemory();
    }
  }();
  return WhileRunning(core_, [&]() -> Result<Endpoint> {
    if (!plan.ok()) return plan.status();
    return WrapEndpoint(core_->Connect(std::move(**plan), host_port, options));
  });
}

Result<Address> Worker::Advertise() {
  return WhileRunning(core_, [&]() -> Result<Address> {
    const Result<core::WorkerAddress> contents = core_->Advertise();
    if (!contents.ok()) return contents.status();
    return Handles::Wrap(*contents);
  });
}

Result<Endpoint> Worker::Connect(const Address& address, const ConnectOptions& options) {
  return WhileRunning(core_, [&]() -> Result<Endpoint> {
    const Result<core::WorkerAddress> contents = core::WorkerAddress::Decode(address.bytes());
    if (!contents.ok()) return contents.status();
    return WrapEndpoint(core_->Connect(*contents, options));
  });
}

void Worker::OnEndpoint(Callback<Endpoint> handler) {
  if (!core_) return;
  const WorkerLock lock(*core_);
  const core::Ref worker(*core_);
  const core::CallbackId id{&worker->endpoints()};
  core::Guarded(*worker, [&] {
    worker->endpoints().SetEndpointHandler(
        Adapt<core::EndpointCore&>(*worker, std::move(handler), id));
  });
  lock.AwaitReturnOf(id);
}

Result<Endpoint> Worker::FindEndpoint(EndpointId id) {
  return WhileRunning(core_, [&]() -> Result<Endpoint> {
    core::EndpointCore* endpoint = core_->endpoints().Find(id);
    if (endpoint == nullptr) {
      return Status(Code::kStaleHandle, core::Formatted("endpoint %d has ended or never existed",
                                                        static_cast<std::uint64_t>(id)));
    }
    endpoint->AddHandle();
    return Handles::Wrap(*endpoint);
  });
}

Result<std::vector<Endpoint>> Worker::Endpoints() {
  return WhileRunning(core_, [&]() -> Result<std::vector<Endpoint>> {
    std::vector<Endpoint> all;
    all.reserve(core_->endpoints().size());
    core_->endpoints().ForEach([&all](core::EndpointCore& endpoint) {
      endpoint.AddHandle();
      all.push_back(Handles::Wrap(endpoint));
    });
    return all;
  });
}

Request Worker::Receive(TagMatch match, MutableBytes buffer, const ReceiveOptions& options) {
  if (!core_) return {};
  return core::WithBuffers<ReceiveFromAny, ReceiveFromAnyOnGpu>::Call(*core_, match, buffer,
                                                                      options);
}

Request Worker::Receive(TagMatch match, std::span<const MutableBytes> buffers,
                        const ReceiveOptions& options) {
  if (!core_) return {};
  return core::WithBuffers<ReceiveListFromAny, ReceiveListFromAnyOnGpu>::Call(*core_, match,
                                                                              buffers, options);
}

Result<Envelope> Worker::Probe(TagMatch match) {
  return WhileRunning(core_, [&] { return core::ProbeEnvelope(*core_, nullptr, match); });
}

Request Worker::Claim(TagMatch match, Message& message) {
  message.Decline();
  if (!core_) return {};
  const WorkerLock lock(*core_);
  return StartWhileRunning(
      *core_, [&](Envelope&) { return &core::ClaimInto(message, *core_, nullptr, match); });
}

std::uint64_t Worker::Discard(TagMatch match) {
  return core_ ? core::DiscardMessages(*core_, nullptr, match) : 0;
}

void Worker::OnActiveMessage(HandlerId id, Callback<Message> handler) {
  if (!core_) return;
  const WorkerLock lock(*core_);
  const core::Ref worker(*core_);
  const core::CallbackId callback{&worker->active_messages, id};
  core::Guarded(*worker, [&] {
    worker->SetMessageHandler(
        id, Adapt<core::UnexpectedMessage&>(*worker, std::move(handler), callback));
  });
  lock.AwaitReturnOf(callback);
}

Result<Region> Worker::Register(MutableBytes memory, const RegionOptions& options) {
  return WhileRunning(core_, [&]() -> Result<Region> {
    return core::WithClassified(
        *core_, std::array{memory}, MemoryKind::kDetect, kNoStream,
        [&](core::GpuBuffers* gpu) {
          return WrapRegion(
              core::RegionCore::Register(core_->AsRegionOwner(), memory, options, gpu));
        },
        [](const Status& cause) { return Result<Region>(cause); });
  });
}

Result<Region> Worker::Allocate(std::size_t size, const RegionOptions& options) {
  return WhileRunning(core_, [&]() -> Result<Region> {
    return WrapRegion(core::RegionCore::Allocate(core_->AsRegionOwner(), size, options));
  });
}

bool Worker::Progress() {
  return core_ && core::WithLock<MakeProgress, core::Effect::kReads>::Call(*core_);
}

bool Worker::Wait(Timeout timeout) {
  if (!core_) return false;
  const WorkerLock lock(*core_);
  const core::Ref worker(*core_);
  if (!worker->status().ok()) timeout = {};
  if (worker->sharing != nullptr) [[unlikely]] {
    return worker->sharing->waiters().Wait({.woken = true}, timeout);
  }
  return worker->engine().Wait(timeout);
}

void Worker::Shutdown() {
  if (!core_) return;
  const WorkerLock lock(*core_);
  const core::Ref worker(*core_);
  worker->Shutdown();
  if (worker->sharing != nullptr) worker->sharing->waiters().OnNews();
}

int Worker::fd() const {
  if (!core_) return -1;
  return core_->sharing != nullptr ? core_->sharing->waiters().fd() : core_->engine().fd();
}

bool Worker::Arm() {
  if (!core_) return false;
  const WorkerLock lock(*core_, core::Effect::kReads);
  return core_->sharing != nullptr ? core_->sharing->waiters().Arm() : core_->engine().Arm();
}

Duration Worker::SpinTime() {
  if (!core_) return {};
  return core::Inspect(*core_, [this] { return core_->engine().GrantSpin(); });
}

void Worker::Post(Callback<> task) {
  if (core_) core::Post(*core_, std::move(task));
}

void Worker::Wake() {
  if (!core_) return;
  core_->sharing != nullptr ? core_->sharing->Wake() : core_->engine().mailbox().Wake();
}

bool Worker::has_secret() const {
  return core_ && core::Inspect(*core_, [this] { return !core_->keyring.empty(); });
}

Status Worker::SetSecret(std::string_view secret) {
  return WhileRunning(core_, [&] { return core_->keyring.Replace(secret); });
}

WorkerId Worker::id() const { return core_ ? core_->id() : WorkerId::kNone; }
WorkerCounters Worker::counters() const {
  return core_ ? core::Inspect(*core_, [this] { return core_->counters(); }) : WorkerCounters{};
}

std::string Worker::Snapshot(SnapshotFormat format) const {
  return core_ ? core::Inspect(*core_, [&] { return core::Snapshot(*core_, format); }) : "";
}

Status WorkerOptions::Set(std::string_view field, std::string_view value) {
  return core::SetOption(*this, field, value);
}

Result<HostInfo> InspectHost(const WorkerOptions& options) {
  const core::Platform platform;
  const Result<core::Settings> settings = core::ResolveSettings(options, platform);
  if (!settings.ok()) return settings.status();
  HostInfo info{.devices = core::ListDevices(*settings, platform),
                .settings = settings->report,
                .unknown_variables = core::UnknownVariables(*settings),
                .lockable_bytes = core::LockableBytes()};
  // Only opening a device shows whether the limits of this process let it work.
  for (HostInfo::Device& device : info.devices) {
    if (!device.problem.empty()) continue;
    WorkerOptions only_that = options;
    only_that.transports = device.transport;
    only_that.devices = device.name;
    only_that.log = LogLevel::kOff;
    only_that.progress_thread = false;
    const Result<Worker> trial = Worker::Create(only_that);
    device.problem = trial.status().message();
    if (trial.ok()) {
      device.variant = core::Handles::CoreOf(*trial).engine().data_transports()[0]->variant();
    }
  }
  return info;
}

std::string_view Version() { return TOWLINE_VERSION; }

}  // namespace towline
