#pragma once

#include <memory>

#include "transport/ib_common/services.h"

namespace towline::ib {

// A transport with no meeting of its own: a contact names a worker's agent and one of its services.
//
// The Hub has services(), adapter(), address(), Dial(const Destination&), and as a Transport has,
// Poll, Arm and (for Flush) ServiceDue.
template <typename Hub>
class AgentTransport : public core::Transport {
 public:
  AgentTransport(core::TransportId id, std::string_view name, std::unique_ptr<Hub> hub)
      : id_(id), name_(name), hub_(std::move(hub)) {}

  core::TransportId id() const final { return id_; }
  std::string_view name() const final { return name_; }
  Scope scope() const final { return Scope::kCrowds; }

  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) final {
    const Result<Service> service = hub_->services().Open(std::move(handler));
    if (!service.ok()) return service.status();
    return std::unique_ptr<core::Acceptor>(std::make_unique<ServiceAcceptor>(*this, *service));
  }

  Result<core::LanePtr> Dial(const core::Contact& contact) final {
    if (!hub_->adapter().status().ok()) return hub_->adapter().status();
    const auto to = Destination::FromContact(contact.bytes);
    if (!to) return MalformedContact();
    return hub_->Dial(*to);
  }

  Activity TakeActivity() override {
    return {.bypasses_loop = hub_->adapter().MayPoll() && hub_->has_lanes()};
  }
  bool Poll(core::Instant now) final { return hub_->adapter().MayPoll() && hub_->Poll(now); }
  void Flush() final {
    if (!hub_->adapter().halted()) hub_->ServiceDue();
  }
  bool Arm() final { return !hub_->adapter().MayPoll() || hub_->Arm(); }
  void Halt() noexcept final { hub_->adapter().Halt(); }

 protected:
  Hub& hub() const { return *hub_; }

 private:
  class ServiceAcceptor final : public core::Acceptor {
   public:
    ServiceAcceptor(const AgentTransport& transport, Service service)
        : transport_(transport), destination_{transport.hub().address(), service} {}
    ~ServiceAcceptor() override { transport_.hub().services().Close(destination_.service); }

    std::vector<core::Contact> contacts() const override {
      if (!transport_.hub().adapter().status().ok()) return {};
      return {destination_.ToContact(transport_.id())};
    }
    std::string address() const override { return destination_.setup.port.ToString(); }
    std::uint16_t port() const override { return 0; }

   private:
    const AgentTransport& transport_;
    const Destination destination_;
  };

  const core::TransportId id_;
  const std::string_view name_;
  const std::unique_ptr<Hub> hub_;
};

}  // namespace towline::ib
