#include "core/base/locked_memory.h"
#include "core/base/variables.h"
#include "core/handles/handles.h"
#include "core/worker/snapshot.h"

namespace towline {
namespace {

using core::Handles;
using core::WorkerCore;

// Turns a user's handler into one that takes the core's object, or null if it is empty.
template <typename Argument, typename Public>
core::SharedHandler<Argument> Adapt(core::Context& context, Callback<Public> handler) {
  if (!handler) return nullptr;
  return std::make_shared<absl::AnyInvocable<void(Argument)>>(
      [&context, handler = std::move(handler)](Argument argument) mutable {
        context.CallApplication([&] { handler(Handles::Wrap(std::forward<Argument>(argument))); });
      });
}

Status StatusOf(const core::Handle<WorkerCore>& worker) {
  return worker ? worker->status() : core::EmptyHandle("Worker");
}

template <typename Body>
auto WhileRunning(const core::Handle<WorkerCore>& worker, Body body) -> decltype(body()) {
  if (Status status = StatusOf(worker); !status.ok()) return status;
  return core::Guarded(*worker, body);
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
  return WhileRunning(core_, [&]() -> Result<Listener> {
    if (!on_request) return Status(Code::kInvalidArgument, "a listener needs a callback");
    auto listener = core_->Listen(
        host_port, Adapt<std::unique_ptr<core::IncomingConnection>>(*core_, std::move(on_request)));
    if (!listener.ok()) return listener.status();
    return Handles::Wrap(*std::move(listener));
  });
}

Result<Endpoint> Worker::Connect(std::string_view host_port, const ConnectOptions& options) {
  return WhileRunning(core_, [&]() -> Result<Endpoint> {
    return WrapEndpoint(core_->Connect(host_port, options));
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
  core::Guarded(*core_, [&] {
    core_->endpoints().SetEndpointHandler(Adapt<core::EndpointCore&>(*core_, std::move(handler)));
  });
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

Request Worker::Receive(TagMatch match, MutableBytes buffer) {
  if (!core_ || !core_->status().ok()) return Receive(match, std::span(&buffer, 1));
  return Handles::Start(*core_, [&](Envelope& received) {
    return core::PostReceive(*core_, nullptr, match, buffer, received);
  });
}

Request Worker::Receive(TagMatch match, std::span<const MutableBytes> buffers) {
  if (!core_) return {};
  return Handles::Start(*core_, [&] {
    return core_->status().ok() ? &core::PostReceive(*core_, nullptr, match, buffers)
                                : &core::Operation::Completed(*core_, core_->status());
  });
}

Result<Envelope> Worker::Probe(TagMatch match) {
  if (Status status = StatusOf(core_); !status.ok()) return status;
  return core::ProbeEnvelope(*core_, nullptr, match);
}

Request Worker::Claim(TagMatch match, Message& message) {
  message.Decline();
  if (!core_) return {};
  if (!core_->status().ok()) {
    return Handles::Start(*core_,
                          [&] { return &core::Operation::Completed(*core_, core_->status()); });
  }
  return core::ClaimMessage(*core_, nullptr, match, message);
}

std::uint64_t Worker::Discard(TagMatch match) {
  return core_ ? core::DiscardMessages(*core_, nullptr, match) : 0;
}

void Worker::OnActiveMessage(HandlerId id, Callback<Message> handler) {
  if (!core_) return;
  core::Guarded(*core_, [&] {
    core_->SetMessageHandler(id, Adapt<core::UnexpectedMessage&>(*core_, std::move(handler)));
  });
}

Result<Region> Worker::Register(MutableBytes memory, const RegionOptions& options) {
  return WhileRunning(core_, [&]() -> Result<Region> {
    return WrapRegion(core::RegionCore::Register(core_->AsRegionOwner(), memory, options));
  });
}

Result<Region> Worker::Allocate(std::size_t size, const RegionOptions& options) {
  return WhileRunning(core_, [&]() -> Result<Region> {
    return WrapRegion(core::RegionCore::Allocate(core_->AsRegionOwner(), size, options));
  });
}

// Each of these holds a reference, because a callback may destroy this Worker.
bool Worker::Progress() { return core_ && core::Ref(*core_)->engine().Progress(); }

bool Worker::Wait(Timeout timeout) {
  if (!core_) return false;
  return core::Ref(*core_)->engine().Wait(core_->status().ok() ? timeout : Timeout());
}

void Worker::Shutdown() {
  if (core_) core::Ref(*core_)->Shutdown();
}

int Worker::fd() const { return core_ ? core_->engine().fd() : -1; }
bool Worker::Arm() { return core_ && core_->engine().Arm(); }

void Worker::Post(Callback<> task) {
  if (core_) core_->engine().mailbox().Post(std::move(task));
}

void Worker::Wake() {
  if (core_) core_->engine().mailbox().Wake();
}

bool Worker::has_secret() const { return core_ && !core_->keyring.empty(); }

Status Worker::SetSecret(std::string_view secret) {
  return WhileRunning(core_, [&] { return core_->keyring.Replace(secret); });
}

WorkerId Worker::id() const { return core_ ? core_->id() : WorkerId::kNone; }
WorkerCounters Worker::counters() const { return core_ ? core_->counters() : WorkerCounters{}; }

std::string Worker::Snapshot(SnapshotFormat format) const {
  return core_ ? core::Snapshot(*core_, format) : "";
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
