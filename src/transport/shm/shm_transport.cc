#include "transport/shm/shm_transport.h"

#include "core/base/random.h"
#include "transport/shm/lane_set.h"
#include "transport/shm/life_sign.h"
#include "transport/sockets/accept_loop.h"

namespace towline::shm {
namespace {

class ShmAcceptor final : public core::Acceptor {
 public:
  ShmAcceptor(LaneSet& lanes, const SocketName& name, core::UniqueFd listening, Handler handler)
      : lanes_(lanes),
        name_(name),
        handler_(std::move(handler)),
        loop_(lanes.runtime(), std::move(listening), "shared memory",
              [this](core::UniqueFd socket, const sockaddr*) { Adopt(std::move(socket)); }) {}

  Status Start() { return loop_.Start(lanes_.loop()); }

  std::vector<core::Contact> contacts() const override {
    return {{core::TransportId::kShm, /*host_only=*/true, {name_.begin(), name_.end()}}};
  }
  std::string address() const override { return "this host"; }
  std::uint16_t port() const override { return 0; }

 private:
  void Adopt(core::UniqueFd socket) {
    handler_(lanes_.AddLane(Doorbell::Adopt(std::move(socket)), /*accepted=*/true));
  }

  LaneSet& lanes_;
  const SocketName name_;
  Handler handler_;
  sockets::AcceptLoop loop_;
};

class ShmTransport final : public core::Transport {
 public:
  ShmTransport(core::Runtime& runtime, core::EventLoop& loop, std::shared_ptr<Arena> arena)
      : lanes_(runtime, loop, std::move(arena)) {}

  core::TransportId id() const override { return core::TransportId::kShm; }
  std::string_view name() const override { return "shm"; }
  Scope scope() const override { return Scope::kThisHost; }
  std::unique_ptr<core::SharedPages> AllocateShared(std::size_t size) override {
    life_sign_.Begin();
    return lanes_.arena().Allocate(size);
  }

  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) override {
    SocketName name;
    if (Status status = core::DrawSecret(name); !status.ok()) return status;
    Result<core::UniqueFd> listening = ListenAt(name);
    if (!listening.ok()) return listening.status();
    auto acceptor =
        std::make_unique<ShmAcceptor>(lanes_, name, *std::move(listening), std::move(handler));
    if (Status status = acceptor->Start(); !status.ok()) return status;
    return std::unique_ptr<core::Acceptor>(std::move(acceptor));
  }

  Result<core::LanePtr> Dial(const core::Contact& contact) override {
    SocketName name;
    if (contact.bytes.size() != name.size()) {
      return MalformedContact();
    }
    std::ranges::copy(contact.bytes, name.begin());
    Result<core::LanePtr> lane = lanes_.AddLane(Doorbell::Connect(name), /*accepted=*/false);
    if (!lane.ok()) return lane.status().WithPeer("this host", "shm");
    return lane;
  }

  bool Poll(core::Instant) override { return lanes_.Poll(); }
  Activity TakeActivity() override { return lanes_.TakeActivity(); }
  void Flush() override {}
  bool Arm() override { return lanes_.Arm(); }

 private:
  LaneSet lanes_;
  LifeSign life_sign_{lanes_.arena().header().life_sign};
};

}  // namespace

core::TransportDriver Driver() {
  const auto inspect = [](const core::Settings&) {
    return std::vector<HostInfo::Device>{{"shm", "", "this host", ""}};
  };
  const auto open = [](core::Runtime& runtime,
                       core::EventLoop& loop) -> Result<std::unique_ptr<core::Transport>> {
    // Sandboxes forbid these.
    if (Status status = sockets::OpenStream(AF_UNIX).status(); !status.ok()) return status;
    Result<std::shared_ptr<Arena>> arena = Arena::Create();
    if (!arena.ok()) return arena.status();
    return std::unique_ptr<core::Transport>(
        std::make_unique<ShmTransport>(runtime, loop, *std::move(arena)));
  };
  return {.name = "shm", .inspect = inspect, .open = open};
}

}  // namespace towline::shm
