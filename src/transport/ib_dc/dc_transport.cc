#include "transport/ib_dc/dc_transport.h"

#include "transport/ib_common/agent_transport.h"
#include "transport/ib_dc/hub.h"

namespace towline::dc {
namespace {

class DcTransport final : public ib::AgentTransport<Hub> {
 public:
  explicit DcTransport(std::unique_ptr<Hub> hub)
      : AgentTransport(core::TransportId::kDc, "dc", std::move(hub)) {}

  std::string variant() const override { return hub().variant(); }
  core::Registrar* registrar() override { return hub().resources().memory; }
};

}  // namespace

core::TransportDriver Driver(ib::Threading threading) {
  const auto inspect = [](const core::Settings& settings) {
    return ib::InspectPorts(settings, "dc");
  };
  auto open = [threading = std::move(threading)](
                  core::Runtime& runtime,
                  core::EventLoop& loop) -> Result<std::unique_ptr<core::Transport>> {
    Result<std::unique_ptr<Hub>> hub = Hub::Create(runtime, loop, threading);
    if (!hub.ok()) return hub.status();
    return std::unique_ptr<core::Transport>(std::make_unique<DcTransport>(*std::move(hub)));
  };
  return {.name = "dc", .inspect = inspect, .open = std::move(open)};
}

}  // namespace towline::dc
