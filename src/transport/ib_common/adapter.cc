#include "transport/ib_common/adapter.h"

#include <algorithm>
#include <chrono>

#include "core/base/format.h"
#include "core/base/system_failure.h"
#include "transport/ib_common/transport.h"

namespace towline::ib {
namespace {

// Long enough for a device to repeat a lost packet once.
constexpr Duration kLongestLinger = std::chrono::milliseconds(550);

}  // namespace

Result<std::shared_ptr<Adapter>> AdapterSource::Get(core::Runtime& runtime, core::EventLoop& loop) {
  std::shared_ptr<Adapter> adapter = adapter_.lock();
  if (adapter != nullptr && &adapter->runtime() == &runtime) return adapter;
  Result<std::unique_ptr<Device>> device = Device::Open(runtime.settings);
  if (!device.ok()) return device.status();
  adapter = std::make_shared<Adapter>(runtime, loop, threading_, *std::move(device));
  if (Status status = adapter->Start(); !status.ok()) return status;
  adapter_ = adapter;
  return adapter;
}

Adapter::Adapter(core::Runtime& runtime, core::EventLoop& loop, Threading threading,
                 std::unique_ptr<Device> device)
    : runtime_(runtime),
      loop_(loop),
      threading_(std::move(threading)),
      device_(std::move(device)) {}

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
    if (!progressed) threading_.pause(std::chrono::microseconds(100));
  }
}

void Adapter::Halt() noexcept {
  halted_ = true;
  if (status_.ok()) status_ = core::OutOfMemory();
  watcher_ = {};
  connector_.thread().Stop();
  for (Transport& transport : transports_) transport.OnHalt();
  shortage_reported_ = false;  // Only now can the control thread report no more.
}

void Adapter::ReportOutOfMemory() noexcept {
  shortage_reported_ = true;
  loop_.Interrupt();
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
  const std::string port = device_->port().name();
  while (const std::optional<Device::Event> event = device_->NextEvent()) {
    if (event->kind == Kind::kQueueDrained) {
      for (Transport& transport : transports_) transport.OnQueueDrained(event->qp);
    } else if (event->kind == Kind::kQueueFailed) {
      if (queue_failures_.size() == kRememberedFailures) queue_failures_.pop_back();
      queue_failures_.push_front(*event);
    } else if (event->kind == Kind::kFatal) {
      status_ = {Code::kDevice, core::Formatted("%s has failed: %s", port, event->description)};
      runtime_.log(LogLevel::kWarning, "op=device %s", status_.message());
      connector_.thread().Stop();
      for (Transport& transport : transports_) transport.OnDeviceFailed(status_);
      // Its descriptors stay ready from now on.
      watcher_ = {};
      return;
    } else {
      // Lanes outlast a short outage, and fail by themselves in a long one.
      port_down_ = event->kind == Kind::kPortDown;
      outages_ += port_down_ ? 1 : 0;
      runtime_.log(LogLevel::kWarning, "op=device port %s is %s", port, port_down_ ? "down" : "up");
    }
  }
}

}  // namespace towline::ib
