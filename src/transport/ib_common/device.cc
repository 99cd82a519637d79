#include "transport/ib_common/device.h"

#include <cerrno>

namespace towline::ib {
namespace {

std::optional<Device::Event> Interpret(const ibv_async_event& event, int port) {
  using Kind = Device::Event::Kind;
  const char* description = Verbs().ibv_event_type_str(event.event_type);
  switch (event.event_type) {
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
      if (event.element.port_num != port) return std::nullopt;
      return Device::Event{event.event_type == IBV_EVENT_PORT_ERR ? Kind::kPortDown : Kind::kPortUp,
                           description};
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR: return Device::Event{Kind::kFatal, description};
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return Device::Event{Kind::kQueueFailed, description, event.element.qp->qp_num};
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return Device::Event{Kind::kQueueDrained, description, event.element.qp->qp_num};
    default: return std::nullopt;  // Completions tell of the rest.
  }
}

}  // namespace

Result<std::unique_ptr<Device>> Device::Open(const core::Settings& settings) {
  auto device = std::make_unique<Device>();
  device->port_ = ListPorts(settings).front();
  device->peer_timeout_ = settings.peer_timeout;
  const Port& port = device->port_;
  if (!port.problem.ok() && !settings.RankOfDevice(port.name()) && !port.device.empty()) {
    return Status(Code::kUnavailable, "TOWLINE_DEVICES names no RDMA port", ENODEV);
  }
  if (!port.problem.ok()) return port.problem;

  Result<ContextPtr> context = OpenDevice(port.device);
  if (!context.ok()) return context.status();
  device->context_ = *std::move(context);
  if (const int error = Verbs().ibv_query_device(device->context(), &device->limits_)) {
    return VerbsFailure("query the device", error);
  }
  device->domain_.reset(Verbs().ibv_alloc_pd(device->context()));
  if (device->domain_ == nullptr) return VerbsFailure("make a protection domain", errno);
  return device;
}

std::optional<Device::Event> Device::NextEvent() const {
  ibv_async_event raw{};
  while (Verbs().ibv_get_async_event(context(), &raw) == 0) {
    const std::optional<Event> event = Interpret(raw, port_.number);
    Verbs().ibv_ack_async_event(&raw);
    if (event) return event;
  }
  return std::nullopt;
}

}  // namespace towline::ib
