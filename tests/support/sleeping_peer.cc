#include "support/sleeping_peer.h"

#include <gtest/gtest.h>

#include <array>
#include <chrono>

#include "support/buffers.h"
#include "support/checks.h"
#include "transport/ib_dc/dc_transport.h"

namespace towline::test {
namespace {

struct RawEnd final : core::LaneEvents, core::SendToken {
  void Take(Result<core::LanePtr> taken) {
    lane = Must(std::move(taken));
    lane->Bind(*this);
  }
  void Send(Bytes payload) {
    const std::array<std::byte, 1> header{};
    lane->SendByReference(header, core::Gather(payload), *this);
    lane->Reclaim(*this);
  }

  void OnSent() override {}
  void OnReadable() override {
    for (; lane->PeekFrame(); lane->ConsumeFrame()) heard = true;
  }
  void OnPayloadEnd() override {}
  void OnWritable() override {}
  void OnLaneFailed(const Status& cause) override {
    ADD_FAILURE() << "the sleeping peer was taken for dead: " << cause;
    lane.reset();
  }

  core::LanePtr lane;
  bool heard = false;
};

class SleeperBeside final : public core::Transport, private core::WorkToken {
 public:
  SleeperBeside(std::unique_ptr<Transport> own, std::unique_ptr<Transport> sleeper)
      : own_(std::move(own)), sleeper_(std::move(sleeper)) {}

  void Meet(core::Runtime& runtime, const ib::System& system) {
    const auto run_until = [&](const auto& done) {
      while (!done()) {
        const core::Instant now = runtime.clock->Now();
        runtime.timers.Fire(now);
        const bool progressed = own_->Poll(now);
        if (!sleeper_->Poll(now) && !progressed) system.pause(std::chrono::microseconds(100));
      }
    };
    const auto acceptor = Must(
        sleeper_->Advertise([this](Result<core::LanePtr> lane) { theirs_.Take(std::move(lane)); }));
    ours_.Take(own_->Dial(acceptor->contacts().front()));
    run_until([this] { return theirs_.lane != nullptr; });
    theirs_.Send({});
    run_until([this] { return ours_.heard; });
    region_ = Must(sleeper_->registrar()->Register(memory_, {.get = true},
                                                   core::Registrar::Lifetime::kOperation, nullptr));
    ours_.Send(Buffer(64 * kKiB));  // More than it has credit for.
  }

  core::TransportId id() const override { return own_->id(); }
  std::string_view name() const override { return own_->name(); }
  core::Registrar* registrar() override { return own_->registrar(); }
  Scope scope() const override { return own_->scope(); }
  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) override {
    return own_->Advertise(std::move(handler));
  }
  Result<core::LanePtr> Dial(const core::Contact& contact) override { return own_->Dial(contact); }
  void Flush() override { own_->Flush(); }
  bool Arm() override { return own_->Arm(); }

  Activity TakeActivity() override { return own_->TakeActivity(); }

  bool Poll(core::Instant now) override {
    const bool polled = own_->Poll(now);
    if (!polled || reading_ || ours_.lane == nullptr) return polled;
    if (++busy_polls_ < kBusyPollsBetweenReads) return polled;
    core::RemoteAccess& access = *ours_.lane->device().access;
    reading_ = access.Post({.kind = core::Work::Kind::kGet,
                            .device = region_.key(),
                            .local = copy_.data(),
                            .size = copy_.size()},
                           *this) != 0;
    access.Commit();
    return polled;
  }

 private:
  // More than a read causes itself, so that all comes to rest.
  static constexpr int kBusyPollsBetweenReads = 16;

  void OnWorkDone(const Status& status, std::size_t, std::uint64_t) override {
    EXPECT_OK(status);
    EXPECT_TRUE(SameBytes(copy_, memory_));
    reading_ = false;
    busy_polls_ = 0;
  }

  Buffer memory_ = Pattern(8);
  Buffer copy_ = Buffer(8);
  const std::unique_ptr<Transport> own_;
  const std::unique_ptr<Transport> sleeper_;
  core::Registration region_;
  RawEnd ours_;
  RawEnd theirs_;
  int busy_polls_ = 0;
  bool reading_ = false;
};

}  // namespace

core::TransportDriver WithSleepingPeer(core::TransportDriver driver, const ib::System& system) {
  driver.open = [open = std::move(driver.open), system](
                    core::Runtime& runtime,
                    core::EventLoop& loop) -> Result<std::unique_ptr<core::Transport>> {
    // With an adapter of its own, as another process would have.
    const core::TransportDriver other = dc::Driver(std::make_shared<ib::AdapterSource>(system));
    auto both =
        std::make_unique<SleeperBeside>(Must(open(runtime, loop)), Must(other.open(runtime, loop)));
    both->Meet(runtime, system);
    return std::unique_ptr<core::Transport>(std::move(both));
  };
  return driver;
}

}  // namespace towline::test
