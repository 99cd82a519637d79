// ping_pong TRANSPORT tagged|posted|active COUNT: passes an 8-byte message to and fro between two
// workers on one thread, for bench/instructions to count what each side does. RDMA runs on the
// model. A `tagged` message is sent before its receive is posted, and a `posted` one after.
#include <array>
#include <iostream>
#include <string>

#include "core/handles/handles.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

constexpr HandlerId kHandler = 1;

// bench/instructions counts all that happens within these.
[[gnu::noinline]] bool CountedSendTagged(Endpoint& to, Bytes word) {
  return to.Send(1, word).Wait().ok();
}
[[gnu::noinline]] Request CountedReceivePost(Endpoint& from, MutableBytes word) {
  return from.Receive(1, word);
}
[[gnu::noinline]] bool CountedReceiveWait(Request& receive) {
  const bool ok = receive.Wait().ok();
  std::destroy_at(&receive);
  return ok;
}
[[gnu::noinline]] bool CountedSendActive(Endpoint& to, Bytes word) {
  return to.SendActiveMessage(kHandler, {}, {&word, 1}).Wait().ok();
}
// The handler receives the message.
[[gnu::noinline]] bool CountedReceiveActive(Worker& worker) { return worker.Progress(); }

// Callgrind slows a program fiftyfold, which would charge each message with fifty times its share
// of the work that runs on timers. So this clock costs what the real one does, but can be stopped.
struct StoppableClock final : core::Clock {
  core::Instant Now() const override { return std::min(Clock::Now(), stopped_at); }
  core::Instant CoarseNow() const override { return std::min(Clock::CoarseNow(), stopped_at); }

  core::Instant stopped_at = core::kNever;
};

struct Side {
  Worker* worker = nullptr;
  Endpoint endpoint;
};

class PingPong {
 public:
  explicit PingPong(const std::string& transport)
      : bed_(transport == "shm" ? transport : transport + "_model") {
    for (Side& side : sides_) {
      side.worker = &bed_.AddWorker();
      if (transport != "shm") continue;
      *side.worker = Must(
          core::Handles::MakeWorker({.transports = "shm", .devices = "lo"}, {.clock = clock_}));
    }
    Testbed::Link link = bed_.Connect(*sides_[0].worker, *sides_[1].worker);
    sides_[0].endpoint = std::move(link.client);
    sides_[1].endpoint = std::move(link.server);
    for (Side& side : sides_) {
      side.worker->OnActiveMessage(
          kHandler, [this](Message message) { handled_ = message.Receive(word_).Wait().ok(); });
    }
    if (transport != "shm") idle_ = &bed_.AddWorker();
    clock_->stopped_at = clock_->Now();
  }

  // Each returns whether the message arrived.
  bool PassTagged(bool post_first) {
    auto& [from, to] = Turn();
    alignas(Request) std::array<std::byte, sizeof(Request)> room;
    const auto post = [&, &source = to.endpoint] {
      return new (room.data()) Request(CountedReceivePost(source, word_));
    };
    Request* receive = post_first ? post() : nullptr;
    const bool sent = CountedSendTagged(from.endpoint, word_);
    RunDevices();
    return sent && CountedReceiveWait(post_first ? *receive : *post());
  }
  bool PassActive() {
    auto& [from, to] = Turn();
    const bool sent = CountedSendActive(from.endpoint, word_);
    RunDevices();
    return sent && CountedReceiveActive(*to.worker) && std::exchange(handled_, false);
  }

 private:
  std::array<Side, 2>& Turn() {
    std::swap(sides_[0], sides_[1]);
    return sides_;
  }
  // Any worker's Progress moves the modelled devices.
  void RunDevices() {
    while (idle_ != nullptr && (idle_->Progress() || bed_.fabric().TakeActivity())) {
    }
  }

  const std::shared_ptr<StoppableClock> clock_ = std::make_shared<StoppableClock>();
  Testbed bed_;
  std::array<Side, 2> sides_;
  Worker* idle_ = nullptr;
  std::array<std::byte, 8> word_{};
  bool handled_ = false;
};

}  // namespace
}  // namespace towline::test

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  towline::test::PingPong ping_pong(arguments.at(0));
  const std::string& kind = arguments.at(1);
  for (int left = std::stoi(arguments.at(2)); left > 0; --left) {
    const bool passed =
        kind == "active" ? ping_pong.PassActive() : ping_pong.PassTagged(kind == "posted");
    if (!passed) throw std::runtime_error("a message was not delivered");
  }
} catch (const std::exception& error) {
  std::cerr << "ping_pong: " << error.what() << '\n';
  return 1;
}
