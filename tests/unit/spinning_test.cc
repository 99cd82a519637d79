// What a wait puts off while it spins on one transport, counted in that transport's polls.
#include "core/handles/handles.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

struct Tally {
  std::uint32_t queues = 1;
  std::uint64_t polls = 0;
  std::uint64_t rounds = 0;  // Of Progress.
};

// It is always worth spinning on, and never has anything.
class BusyTransport final : public core::Transport {
 public:
  explicit BusyTransport(Tally& tally) : tally_(tally) {}

  core::TransportId id() const override { return core::TransportId::kShm; }
  std::string_view name() const override { return "busy"; }
  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler) override {
    return Status(Code::kUnavailable);
  }
  Result<core::LanePtr> Dial(const core::Contact&) override { return Status(Code::kUnavailable); }
  bool Poll(core::Instant) override {
    ++tally_.polls;
    return false;
  }
  Activity TakeActivity() override {
    ++tally_.rounds;
    return {.bypasses_loop = true, .queues_to_spin_on = tally_.queues};
  }
  void Flush() override {}
  bool Arm() override { return true; }

 private:
  Tally& tally_;
};

class Spinning : public testing::Test {
 protected:
  Spinning() {
    core::Platform platform;
    platform.drivers.clear();
    platform.drivers.push_back(
        {.name = "busy",
         .bootstraps = true,
         .inspect = [](const core::Settings&) { return std::vector<HostInfo::Device>(); },
         .open =
             [this](core::Runtime&, core::EventLoop&) {
               return std::unique_ptr<core::Transport>(std::make_unique<BusyTransport>(tally));
             }});
    worker = Must(core::Handles::MakeWorker({.transports = "busy", .devices = "all"}, platform));
  }

  Request Cancelled() {
    Request receive = worker.Receive(2);
    receive.Cancel();
    return receive;
  }

  Tally tally;
  Worker worker;
};

// A quiet lane that has been woken, like a timer, waits for the next round.
TEST_F(Spinning, ARoundComesAfterAboutAsMuchWorkWithAnyNumberOfQueues) {
  for (const std::uint32_t queues : {1U, 200U, 5000U}) {
    tally = {.queues = queues};
    worker.Progress();
    Request receive = worker.Receive(1).WithTimeout(2ms);
    EXPECT_FAILS(receive.Wait(), Code::kDeadline);
    EXPECT_LE((tally.polls - tally.rounds) * queues, 2048 * tally.rounds) << queues;
  }
}

TEST_F(Spinning, ACallbackThatAnotherHasQueuedDoesNotWaitForIt) {
  Request receive = worker.Receive(1);
  Tally before;
  Cancelled().OnComplete([&](const Completion&) {
    before = tally;
    Cancelled().OnComplete([&](const Completion&) {
      EXPECT_EQ(tally.polls, before.polls + 1);
      receive.Cancel();
    });
  });
  EXPECT_FAILS(receive.Wait(), Code::kCancelled);
}

}  // namespace
}  // namespace towline::test
