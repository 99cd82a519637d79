#include "transport/ib_common/adapter.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "core/base/format.h"
#include "core/base/system_failure.h"
#include "transport/ib_common/port_ranking.h"
#include "transport/ib_common/transport.h"

namespace towline::ib {
namespace {

// Long enough for a device to repeat a lost packet once.
constexpr Duration kLongestLinger = std::chrono::milliseconds(550);

// A region counts against the limit on locked memory once for each port that it is used on. With
// less than this to spare, that would soon cost the application's later regions their first.
constexpr std::uint64_t kLockableForAnotherPort = std::uint64_t{256} << 20;

// Only its address counts.
constexpr char kShortage = 0;

}  // namespace

AdapterSource::Opened AdapterSource::OpenTransport(
    core::Runtime& runtime, core::EventLoop& loop,
    absl::FunctionRef<Opened(std::shared_ptr<Adapter>)> open) {
  if (const auto adapter = adapter_.lock(); adapter != nullptr && &adapter->runtime() == &runtime) {
    return open(adapter);
  }
  std::vector<Port> ports = RankPorts(runtime.settings);
  if (const Port& best = ports.front(); !best.problem.ok()) {
    if (best.device.empty() || runtime.settings.RankOfDevice(best.name())) return best.problem;
    return Status(Code::kUnavailable, "TOWLINE_DEVICES names no RDMA port", ENODEV);
  }
  const bool has_others = std::ranges::count_if(ports, [&runtime](const Port& port) {
                            return runtime.settings.RankOfDevice(port.name()).has_value();
                          }) > 1;
  for (std::span rest(ports);; rest = rest.subspan(1)) {
    Adapter::Place place{.claim = ClaimPort(rest, runtime.settings), .has_others = has_others};
    for (const Port& other : rest.subspan(1)) {
      if (other.problem.ok()) place.others.push_back(other.source.address);
    }
    const auto adapter = Adapter::Open(runtime, loop, system_, rest.front(), std::move(place));
    adapter_ = *adapter;
    Opened opened = adapter.ok() ? open(*adapter) : adapter.status();
    if (opened.ok() || rest.size() == 1 || !rest[1].problem.ok()) return opened;
    runtime.log(opened.status().system_error() == ENODEV ? LogLevel::kInfo : LogLevel::kWarning,
                "op=start passes over %s: %s", rest.front().name(), opened.status().ToString());
  }
}

Result<std::shared_ptr<Adapter>> Adapter::Open(core::Runtime& runtime, core::EventLoop& loop,
                                               const System& system, const Port& port,
                                               Place place) {
  Result<std::unique_ptr<Device>> device = Device::Open(port, runtime.settings, system.lockable());
  if (!device.ok()) return device.status();
  auto adapter =
      std::make_shared<Adapter>(runtime, loop, system, *std::move(device), std::move(place));
  if (Status status = adapter->Start(); !status.ok()) return status;
  return adapter;
}

std::vector<std::shared_ptr<Adapter>> Adapter::OpenOthers() {
  std::vector<Port> ports = RankPorts(runtime_.settings);
  // In an order on which two like hosts agree, wherever their ranks run.
  std::ranges::sort(ports, {}, &Port::name);
  std::vector<std::shared_ptr<Adapter>> open;
  for (const Port& port : ports) {
    if (!port.problem.ok() || port.name() == device_->port().name()) continue;
    auto other = std::ranges::find(others_, port.name(), &decltype(others_)::value_type::first);
    if (other == others_.end()) {
      if (others_.size() + 1 == core::kMaxPorts) continue;
      other = others_.insert(other, {port.name(), {}});
    }
    Result<std::shared_ptr<Adapter>> adapter = other->second.lock();
    if (*adapter == nullptr) {
      const auto number = static_cast<std::uint8_t>(1 + (other - others_.begin()));
      adapter = system_.lockable().value_or(UINT64_MAX) < kLockableForAnotherPort
                    ? Status(Code::kLimit, "too little memory can be locked; raise `ulimit -l`")
                    : Open(runtime_, loop_, system_, port, {number, shared_from_this()});
    }
    if (adapter.ok()) {
      other->second = open.emplace_back(*std::move(adapter));
    } else {
      runtime_.log(LogLevel::kInfo, "op=lane passes over port %s: %s", port.name(),
                   adapter.status().ToString());
    }
  }
  return open;
}

Adapter::Adapter(core::Runtime& runtime, core::EventLoop& loop, System system,
                 std::unique_ptr<Device> device, Place place)
    : runtime_(runtime),
      loop_(loop),
      system_(std::move(system)),
      place_(std::move(place)),
      device_(std::move(device)) {
  device_->OnFailure([this](const char* why) { Report(why); });
}

Status Adapter::Start() {
  const Status status =
      WatchInput(watcher_, loop_, device_->event_fd(), [this](auto) { TakeDeviceEvents(); });
  return status.ok() ? connector_.thread().Start() : status;
}

void Adapter::Add(Transport& transport) {
  transports_.PushBack(transport);
  connector_.Serve(transport);
}

void Adapter::Shutdown() {
  if (!connector_.thread().running()) return;
  Attempt([this] {
    Linger();
    connector_.thread().Stop();
    if (status_.ok() && MayPoll()) connector_.ResetAll();
  });
}

void Adapter::Linger() {
  const core::Instant deadline = runtime_.clock->Now() + kLongestLinger;
  for (core::Instant now = runtime_.clock->Now(); now < deadline; now = runtime_.clock->Now()) {
    bool lingering = false;
    bool progressed = false;
    for (Transport& transport : transports_) {
      if (!transport.lingering()) continue;
      lingering = true;
      progressed |= transport.Poll(now);
    }
    if (!lingering) return;
    runtime_.timers.Fire(now);  // They repeat what was lost.
    if (!progressed) system_.pause(std::chrono::microseconds(100));
  }
}

void Adapter::Halt() noexcept {
  halted_ = true;
  if (status_.ok()) status_ = core::OutOfMemory();
  watcher_ = {};
  connector_.thread().Stop();
  for (Transport& transport : transports_) transport.OnHalt();
  report_ = nullptr;  // Only now can the control thread report no more.
}

void Adapter::ReportOutOfMemory() noexcept { Report(&kShortage); }

// A shortage comes before any other report, since it fails the whole worker.
void Adapter::Report(const char* failure) noexcept {
  const char* none = nullptr;
  if (failure == &kShortage) report_ = failure;
  report_.compare_exchange_strong(none, failure);
  loop_.Interrupt();
}

void Adapter::TakeReport() {
  const char* failure = report_;
  if (failure == &kShortage) throw std::bad_alloc();
  TakeDeviceEvents();  // They may tell the cause.
  if (status_.ok()) FailDevice(failure);
  report_.compare_exchange_strong(failure, nullptr);
}

Status Adapter::Explain(const Status& failure) const {
  if (!port_down_) return failure;
  return {failure.code(),
          core::Formatted("%s; our port %s is down", failure.message(), device_->port().name()),
          failure.system_error()};
}

Status Adapter::CauseOfFlush(std::uint32_t queue_pair) {
  TakeDeviceEvents();
  if (!status_.ok()) return status_;
  const auto event = std::ranges::find(queue_failures_, queue_pair, &Device::Event::qp);
  if (event == queue_failures_.end()) return WorkFailure("its work", IBV_WC_WR_FLUSH_ERR);
  Status cause(Code::kDevice,
               core::Formatted("the device has stopped the queue pair: %s", event->description));
  queue_failures_.erase(event);
  return cause;
}

bool Adapter::IsPortDown() {
  TakeDeviceEvents();
  return port_down_ && status_.ok();
}

std::uint32_t Adapter::CountOutages() {
  TakeDeviceEvents();
  return outages_;
}

void Adapter::TakeDeviceEvents() {
  if (!status_.ok()) return;
  using Kind = Device::Event::Kind;
  while (const std::optional<Device::Event> event = device_->NextEvent()) {
    if (event->kind == Kind::kQueueDrained) {
      for (Transport& transport : transports_) transport.OnQueueDrained(event->qp);
    } else if (event->kind == Kind::kQueueFailed) {
      if (queue_failures_.size() == kRememberedFailures) queue_failures_.pop_back();
      queue_failures_.push_front(*event);
    } else if (event->kind == Kind::kFatal) {
      return FailDevice(event->description);
    } else {
      OnPortEvent(event->kind);
    }
  }
}

// Lanes outlast a short outage, and fail by themselves in a long one.
void Adapter::OnPortEvent(Device::Event::Kind kind) {
  using enum Device::Event::Kind;
  const std::string port = device_->port().name();
  if (kind == kPortDown || (kind == kPortUp && port_down_)) {
    port_down_ = kind == kPortDown;
    outages_ += port_down_ ? 1 : 0;
    runtime_.log(LogLevel::kWarning, "op=device port %s is %s", port, port_down_ ? "down" : "up");
    for (Transport& transport : transports_) transport.OnPortChanged();
  }
  if (port_down_) return;
  device_->RenewSource();
  const std::uint32_t changes = device_->changes();
  if (std::exchange(changes_seen_, changes) == changes) return;
  const Source source = device_->source();
  runtime_.log(LogLevel::kWarning,
               "op=device port %s is now at %s (GID index %d, partition key 0x%04x)", port,
               source.address.ToString(), source.gid_index, source.partition_key);
  for (Transport& transport : transports_) transport.FollowPartition();
  ControlThread& thread = connector_.thread();
  thread.Command([&thread] { thread.channel().FollowPartition(); });
}

void Adapter::FailDevice(const char* why) {
  status_ = {Code::kDevice, core::Formatted("%s has failed: %s", device_->port().name(), why)};
  runtime_.log(LogLevel::kWarning, "op=device %s", status_.message());
  connector_.thread().Stop();
  for (Transport& transport : transports_) transport.OnDeviceFailed(status_);
  watcher_ = {};  // Its descriptors stay ready from now on.
}

}  // namespace towline::ib
