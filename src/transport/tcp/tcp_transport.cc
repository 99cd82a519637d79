#include "transport/tcp/tcp_transport.h"

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/base/format.h"
#include "transport/tcp/interfaces.h"
#include "transport/tcp/tcp_acceptor.h"
#include "transport/tcp/tcp_lane.h"

namespace towline::tcp {
namespace {

constexpr std::size_t kMaxAdvertised = 16;

class TcpTransport final : public core::Transport {
 public:
  TcpTransport(core::Runtime& runtime, core::EventLoop& loop) : lanes_(runtime, loop) {}

  // Later, its failure would show only as callers that are dropped.
  Status Start() {
    return lanes_.runtime().settings.wants_encryption() ? lanes_.tls().status() : Status();
  }

  core::TransportId id() const override { return core::TransportId::kTcp; }
  std::string_view name() const override { return "tcp"; }

  Result<std::vector<core::Contact>> Resolve(std::string_view host_port) override {
    return ip::ResolveContacts(host_port, id());
  }

  Result<std::unique_ptr<core::Acceptor>> Listen(std::string_view host_port,
                                                 core::Acceptor::Handler handler) override {
    const auto addresses = ip::ResolveHostPort(host_port, ip::Purpose::kListen);
    if (!addresses.ok()) return addresses.status();
    return TcpAcceptor::Open(lanes_, *addresses, TcpAcceptor::Ports::kShared, std::move(handler));
  }

  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) override {
    const auto addresses = OwnAddresses();
    if (!addresses.ok()) return addresses.status();
    return TcpAcceptor::Open(lanes_, *addresses, TcpAcceptor::Ports::kSeparate, std::move(handler));
  }

  Result<std::unique_ptr<core::Acceptor>> AcceptJoins(core::Acceptor::Handler handler,
                                                      bool same_host) override {
    // A worker whose peers are all on its own host opens no port to the network for them (G9).
    // And the ports of the settings are counted out to those who ask for one.
    if (!same_host && lanes_.runtime().settings.tcp_ports.any())
      return std::unique_ptr<core::Acceptor>();
    const auto addresses =
        same_host ? ip::ResolveHostPort("127.0.0.1:0", ip::Purpose::kListen) : OwnAddresses();
    if (!addresses.ok()) return addresses.status();
    return TcpAcceptor::Open(lanes_, *addresses, TcpAcceptor::Ports::kUnlisted, std::move(handler));
  }

  // The other half of the descriptors is for new peers, for failovers and for the application.
  bool can_spare_lane() const override {
    rlimit descriptors{};
    return getrlimit(RLIMIT_NOFILE, &descriptors) == 0 && lanes_.size() < descriptors.rlim_cur / 2;
  }

  // Many hosts have the same address on a bridge for their guests. From here, that leads to us.
  std::optional<core::Link> LinkTo(const core::Contact& contact) override {
    const std::optional<ip::SocketAddress> peer = ip::SocketAddress::FromContact(contact);
    if (!peer || peer->loopback() != contact.host_only) return std::nullopt;
    const auto egress = lanes_.links().EgressTo(*peer);
    const bool usable =
        egress && !egress->is_local &&
        (egress->interface.empty() || lanes_.runtime().settings.RankOfDevice(egress->interface));
    return usable ? std::optional(egress->link) : std::nullopt;
  }

  Result<core::LanePtr> Dial(const core::Contact& contact) override {
    const std::optional<ip::SocketAddress> peer = ip::SocketAddress::FromContact(contact);
    if (!peer) return MalformedContact();
    return TcpLane::Dial(lanes_, *peer);
  }

  bool can_attach() const override { return true; }
  Result<core::LanePtr> AttachLane(core::DetachedLane& lane) override {
    return TcpLane::Attach(lanes_, lane);
  }

  bool Poll(core::Instant now) override { return lanes_.Poll(now); }
  Activity TakeActivity() override { return lanes_.activity(); }
  void Flush() override { lanes_.Flush(); }
  bool Arm() override { return lanes_.Arm(); }

 private:
  // The addresses come from the interfaces, never from the host's name, which may resolve to
  // loopback or not at all.
  Result<std::vector<ip::SocketAddress>> OwnAddresses() const {
    const auto interfaces = ListInterfaces(lanes_.runtime().settings);
    if (!interfaces.ok()) return interfaces.status();
    std::vector<ip::SocketAddress> addresses;
    for (const Interface& interface : *interfaces) {
      if (interface.problem.empty() && addresses.size() < kMaxAdvertised) {
        addresses.push_back(interface.address);
      }
    }
    if (addresses.empty()) {
      return Status(Code::kUnavailable, "no network interface is up and in TOWLINE_DEVICES",
                    ENODEV);
    }
    return addresses;
  }

  LaneSet lanes_;
};

std::vector<HostInfo::Device> Inspect(const core::Settings& settings) {
  const auto interfaces = ListInterfaces(settings);
  if (const Status& failure = interfaces.status(); !failure.ok()) {
    return {{"tcp", "", "",
             core::Formatted("%s: %s", failure.message(),
                             std::generic_category().message(failure.system_error()))}};
  }
  std::vector<HostInfo::Device> devices;
  for (const auto& [name, address, problem] : *interfaces) {
    devices.push_back({"tcp", name, address.host(), problem});
  }
  return devices;
}

Result<std::unique_ptr<core::Transport>> Open(core::Runtime& runtime, core::EventLoop& loop) {
  auto transport = std::make_unique<TcpTransport>(runtime, loop);
  if (Status status = transport->Start(); !status.ok()) return status;
  return std::unique_ptr<core::Transport>(std::move(transport));
}

}  // namespace

core::TransportDriver Driver() {
  return {.name = "tcp", .bootstraps = true, .inspect = Inspect, .open = Open};
}

}  // namespace towline::tcp
