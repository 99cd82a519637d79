#include "transport/ib_ud/ud_transport.h"

#include "transport/ib_common/agent_transport.h"
#include "transport/ib_ud/hub.h"

namespace towline::ud {

core::TransportDriver Driver(ib::Threading threading) {
  const auto inspect = [](const core::Settings& settings) {
    return ib::InspectPorts(settings, "ud");
  };
  auto open = [threading = std::move(threading)](
                  core::Runtime& runtime,
                  core::EventLoop& loop) -> Result<std::unique_ptr<core::Transport>> {
    Result<std::unique_ptr<Hub>> hub = Hub::Create(runtime, loop, threading);
    if (!hub.ok()) return hub.status();
    return std::unique_ptr<core::Transport>(
        std::make_unique<ib::AgentTransport<Hub>>(core::TransportId::kUd, "ud", *std::move(hub)));
  };
  return {.name = "ud", .stands_in_for = "dc", .inspect = inspect, .open = std::move(open)};
}

}  // namespace towline::ud
