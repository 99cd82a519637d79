#include "transport/ib_common/device_watch.h"

#include "absl/strings/str_format.h"

namespace towline::ib {

Status DeviceWatch::Start(core::EventLoop& loop, std::initializer_list<CompletionQueue*> queues) {
  const auto watch = [&](int fd, auto on_ready) {
    Result<core::FdWatcher> watcher = core::FdWatcher::Create(loop, fd, on_ready);
    if (!watcher.ok()) return watcher.status();
    watchers_.emplace_back(*std::move(watcher)).Watch({.readable = true, .writable = false});
    return Status();
  };
  Status status = watch(device_.event_fd(), [this](auto) { OnEvents(); });
  for (CompletionQueue* cq : queues) {
    if (status.ok()) status = watch(cq->fd(), [cq](auto) { cq->TakeEvents(); });
  }
  return status;
}

Status DeviceWatch::Explain(const Status& failure) const {
  if (!port_down_) return failure;
  return {failure.code(),
          absl::StrFormat("%s; our port %s is down", failure.message(), device_.port().name()),
          failure.system_error()};
}

void DeviceWatch::OnEvents() {
  using Kind = Device::Event::Kind;
  const std::string port = device_.port().name();
  while (const std::optional<Device::Event> event = device_.NextEvent()) {
    if (event->kind == Kind::kQueueDrained) {
      observer_.OnQueueDrained(event->qp);
    } else if (event->kind == Kind::kFatal) {
      status_ = {Code::kDevice, absl::StrFormat("%s has failed: %s", port, event->description)};
      log_(LogLevel::kWarning, "op=device %s", status_.message());
      observer_.OnDeviceFailed(status_);
      // Its descriptors stay ready from now on.
      watchers_.clear();
      return;
    } else {
      // Lanes outlast a short outage, and fail by themselves in a long one.
      port_down_ = event->kind == Kind::kPortDown;
      log_(LogLevel::kWarning, "op=device port %s is %s", port, port_down_ ? "down" : "up");
    }
  }
}

}  // namespace towline::ib
