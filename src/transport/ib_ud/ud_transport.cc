#include "transport/ib_ud/ud_transport.h"

#include "transport/ib_ud/hub.h"

namespace towline::ud {
namespace {

class UdAcceptor final : public core::Acceptor {
 public:
  UdAcceptor(Hub& hub, ib::Service service)
      : hub_(hub), destination_{hub.sentry().address(), service} {}
  ~UdAcceptor() override { hub_.services().Close(destination_.service); }

  std::vector<core::Contact> contacts() const override {
    if (!hub_.health().status().ok()) return {};
    return {destination_.ToContact(core::TransportId::kUd)};
  }
  std::string address() const override { return destination_.setup.port.ToString(); }
  std::uint16_t port() const override { return 0; }

 private:
  Hub& hub_;
  const ib::Destination destination_;
};

class UdTransport final : public core::Transport {
 public:
  explicit UdTransport(std::unique_ptr<Hub> hub) : hub_(std::move(hub)) {}

  core::TransportId id() const override { return core::TransportId::kUd; }
  std::string_view name() const override { return "ud"; }

  Result<std::vector<core::Contact>> Resolve(std::string_view) override { return NoScheme(); }
  Result<std::unique_ptr<core::Acceptor>> Listen(std::string_view,
                                                 core::Acceptor::Handler) override {
    return NoScheme();
  }

  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) override {
    const Result<ib::Service> service = hub_->services().Open(std::move(handler));
    if (!service.ok()) return service.status();
    return std::unique_ptr<core::Acceptor>(std::make_unique<UdAcceptor>(*hub_, *service));
  }

  Result<core::LanePtr> Dial(const core::Contact& contact) override {
    if (!hub_->health().status().ok()) return hub_->health().status();
    const auto to = ib::Destination::FromContact(contact.bytes);
    if (!to) return Status(Code::kInvalidArgument, "bad worker address: a contact is malformed");
    UdLane& lane = hub_->AddLane(*to);
    lane.Locate();
    return core::LanePtr(&lane);
  }

  Polled Poll(core::Instant now) override { return hub_->Poll(now); }
  void Flush() override { hub_->ServiceDue(); }
  bool Arm() override { return hub_->Arm(); }

 private:
  static Status NoScheme() {
    return {Code::kInvalidArgument,
            "there is no ud:// scheme; write host:port, and the two sides move to UD"};
  }

  const std::unique_ptr<Hub> hub_;
};

}  // namespace

core::TransportDriver Driver(ib::Threading threading) {
  const auto inspect = [](const core::Settings& settings) {
    return ib::InspectPorts(settings, "ud");
  };
  auto open = [threading = std::move(threading)](
                  core::Runtime& runtime,
                  core::EventLoop& loop) -> Result<std::unique_ptr<core::Transport>> {
    Result<std::unique_ptr<Hub>> hub = Hub::Create(runtime, loop, threading);
    if (!hub.ok()) return hub.status();
    return std::unique_ptr<core::Transport>(std::make_unique<UdTransport>(*std::move(hub)));
  };
  return {.name = "ud", .only_if_named = true, .inspect = inspect, .open = std::move(open)};
}

}  // namespace towline::ud
