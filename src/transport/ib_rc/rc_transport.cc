#include "transport/ib_rc/rc_transport.h"

#include "core/base/random.h"
#include "transport/ib_rc/hub.h"

namespace towline::rc {
namespace {

class RcAcceptor final : public core::Acceptor {
 public:
  RcAcceptor(Hub& hub, ib::Service service)
      : hub_(hub), destination_{hub.connector().address(), service} {}
  ~RcAcceptor() override { hub_.services().Close(destination_.service); }

  // Tells its contact to those who ask at the first of `addresses` that can be bound.
  Status Announce(std::span<const ip::SocketAddress> addresses) {
    Status first_failure;
    for (const ip::SocketAddress& address : addresses) {
      auto meeting = ib::CmMeeting::Listen(hub_.loop(), address, contact().bytes);
      if (meeting.ok()) {
        meeting_ = *std::move(meeting);
        WarnOfAnotherDevice();
        return {};
      }
      if (first_failure.ok()) first_failure = meeting.status();
    }
    return first_failure;
  }

  std::vector<core::Contact> contacts() const override {
    if (!hub_.adapter().status().ok()) return {};
    return {contact()};
  }
  std::string address() const override {
    return meeting_ ? meeting_->local_address().ToString() : destination_.setup.port.ToString();
  }
  std::uint16_t port() const override { return meeting_ ? meeting_->local_address().port() : 0; }

 private:
  core::Contact contact() const { return destination_.ToContact(core::TransportId::kRc); }

  void WarnOfAnotherDevice() const {
    const std::string& ours = hub_.resources().device->port().device;
    if (const std::string met_on = meeting_->device(); !met_on.empty() && met_on != ours) {
      hub_.runtime().log(LogLevel::kWarning,
                         "op=listen meets callers on %s, but their data will travel over %s; set "
                         "TOWLINE_DEVICES=%s to change that",
                         met_on, ours, met_on);
    }
  }

  Hub& hub_;
  const ib::Destination destination_;
  std::unique_ptr<ib::CmMeeting> meeting_;
};

class RcTransport final : public core::Transport {
 public:
  explicit RcTransport(std::unique_ptr<Hub> hub) : hub_(std::move(hub)) {}

  core::TransportId id() const override { return core::TransportId::kRc; }
  std::string_view name() const override { return "rc"; }
  core::Registrar* registrar() override { return hub_->resources().memory; }
  std::ptrdiff_t vacancies() const override { return hub_->vacancies(); }

  // These contacts are IP addresses, which are shorter than a Destination.
  Result<std::vector<core::Contact>> Resolve(std::string_view host_port) override {
    return ip::ResolveContacts(host_port, id());
  }

  Result<std::unique_ptr<core::Acceptor>> Listen(std::string_view host_port,
                                                 core::Acceptor::Handler handler) override {
    const auto addresses = ip::ResolveHostPort(host_port, ip::Purpose::kListen);
    if (!addresses.ok()) return addresses.status();
    Result<std::unique_ptr<core::Acceptor>> acceptor = Advertise(std::move(handler));
    if (!acceptor.ok()) return acceptor;
    const Status status = static_cast<RcAcceptor&>(**acceptor).Announce(*addresses);
    if (!status.ok()) return status;
    return acceptor;
  }

  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) override {
    const Result<ib::Service> service = hub_->services().Open(std::move(handler));
    if (!service.ok()) return service.status();
    return std::unique_ptr<core::Acceptor>(std::make_unique<RcAcceptor>(*hub_, *service));
  }

  Result<core::LanePtr> Dial(const core::Contact& contact) override {
    if (!hub_->adapter().status().ok()) return hub_->adapter().status();
    if (const auto to = ib::Destination::FromContact(contact.bytes)) {
      RcLane& lane = hub_->AddLane(core::DrawRandom(), to->setup.port.ToString());
      lane.Dial(*to);
      return core::LanePtr(&lane);
    }
    const std::optional<ip::SocketAddress> listener = ip::SocketAddress::FromContact(contact);
    if (!listener) return MalformedContact();
    RcLane& lane = hub_->AddLane(core::DrawRandom(), "rc://" + listener->ToString());
    core::LanePtr owner(&lane);
    if (const Status status = lane.Meet(*listener); !status.ok()) {
      return status.WithPeer(lane.peer_name(), name());
    }
    return owner;
  }

  Activity TakeActivity() override {
    return {.bypasses_loop = hub_->adapter().MayPoll() && hub_->has_lanes()};
  }
  bool Poll(core::Instant) override { return hub_->adapter().MayPoll() && hub_->Poll(); }
  void Flush() override {
    if (!hub_->adapter().halted()) hub_->ServiceDue();
  }
  bool Arm() override { return !hub_->adapter().MayPoll() || hub_->Arm(); }
  void Halt() noexcept override { hub_->adapter().Halt(); }

 private:
  const std::unique_ptr<Hub> hub_;
};

}  // namespace

core::TransportDriver Driver(ib::Threading threading) {
  auto open = [threading = std::move(threading)](
                  core::Runtime& runtime,
                  core::EventLoop& loop) -> Result<std::unique_ptr<core::Transport>> {
    Result<std::unique_ptr<Hub>> hub = Hub::Create(runtime, loop, threading);
    if (!hub.ok()) return hub.status();
    return std::unique_ptr<core::Transport>(std::make_unique<RcTransport>(*std::move(hub)));
  };
  const auto inspect = [](const core::Settings& settings) {
    return ib::InspectPorts(settings, "rc");
  };
  return {.name = "rc", .inspect = inspect, .open = std::move(open)};
}

}  // namespace towline::rc
