#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/event_loop.h"
#include "core/endpoint/transport_selector.h"
#include "core/lane/transport.h"
#include "core/protocol/operation.h"
#include "core/worker/mailbox.h"
#include "core/worker/other_ports.h"
#include "core/worker/spin_policy.h"

namespace towline::core {

// A worker's progress loop: I/O, then timers, then the application's callbacks.
class Engine {
 public:
  // Blocks until the event loop has work or it is time, or until the argument is readable.
  using Sleep = absl::FunctionRef<void(int fd)>;

  // One who drives the loop, and may let others use the worker within either of these calls.
  class Poller {
   public:
    // Returns whether to stop.
    virtual bool AfterRound(bool progressed) = 0;
    // Between two callbacks: whether to leave the rest of a backlog for later.
    virtual bool WantsToLeave() const { return false; }
    // `sleep` touches nothing of the worker's.
    virtual void SleepBy(Sleep sleep) { sleep(-1); }

   protected:
    ~Poller() = default;
  };
  enum class Callbacks : std::uint8_t { kRun, kLeave };

  // A shorter one would overrun its timeout by too much.
  static constexpr Duration kShortestWaitToSpin = std::chrono::milliseconds(1);

  explicit Engine(Context& context) : context_(context) {}

  Status Start(std::span<const TransportDriver> drivers);
  // Frees the transports and the loop, and discards the queued tasks. No lane may be left.
  void Stop();
  // As Transport::Halt.
  void HaltTransports() noexcept {
    for (const auto& transport : transports_) transport->Halt();
  }
  // Once all lanes and acceptors are closed. A transport may have accepted more that it has not
  // handed up yet, and their dialers must not wait for a Progress that may never come.
  void DropUnseenLanes();
  bool stopped() const { return loop_ == nullptr; }

  // Those that may carry data, best first. Never empty while running.
  const std::vector<Transport*>& data_transports() const { return data_transports_; }
  // The one that a plain "host:port" names. It need not be one that may carry data.
  Transport& bootstrap() const { return *bootstrap_; }
  // One for each driver.
  std::span<const Candidate> candidates() const { return candidates_; }
  // Fails unless it may carry data, with the reason.
  Result<const Candidate*> FindDataTransport(std::string_view name) const;
  // As LocalNetwork's.
  bool HasOtherPorts(std::string_view name) const;
  std::span<Transport* const> OpenOtherPorts(std::string_view name);
  Mailbox& mailbox() { return mailbox_; }
  int fd() const { return loop_->fd(); }

  // A callback may call Stop, after which these return.
  bool Progress();
  bool Progress(const Poller& poller);
  bool Wait(Duration timeout);
  [[gnu::always_inline]] void WaitFor(const Operation& operation) {
    if (!MayGoOnSpinning() || !SpinUntil(operation, Never())) ProgressUntilDone(operation);
  }
  void WaitFor(const Operation& operation, Duration timeout);  // Or until Mailbox::Wake.
  bool Arm();
  // As Worker::SpinTime.
  Duration GrantSpin();

  // The parts of those waits. Poll returns false if the timeout has passed. The other two never
  // sleep or run a callback, and return whether the operation is done with no callback waiting.
  // They give up as soon as `must_yield` says so.
  bool Poll(Poller& poller, Duration timeout, Callbacks callbacks);
  template <typename MustYield>
  bool FinishesSoon(const Operation& operation, MustYield must_yield) {
    return (MayGoOnSpinning() && SpinUntil(operation, must_yield)) ||
           CompletesByFlushing(operation);
  }
  template <typename MustYield>
  [[gnu::always_inline]] bool SpinUntil(const Operation& operation, MustYield must_yield) {
    if (!context_.tasks.empty() && !in_callback_) return false;  // They must not wait out a spin.
    return Guard(false, [&]() __attribute__((always_inline)) {
      do {
        if (!Spin(&operation.done(), &operation.done(), must_yield)) break;
        if (context_.tasks.empty() && operation.done()) return true;
        unreported_progress_ = true;
      } while (context_.tasks.empty() && context_.timers.next_expiry() > now_ && !must_yield());
      return false;
    });
  }
  Instant now() const { return now_; }

 private:
  // A poll that finds work counts for this many.
  static constexpr int kWeightOfWork = 64;

  struct Never {
    bool operator()() const { return false; }
  };

  // Runs `step`. If memory runs out there, it fails the worker and returns `if_out_of_memory`.
  template <typename Step>
  [[gnu::always_inline]] bool Guard(bool if_out_of_memory, Step step) {
    try {
      return step();
    } catch (const std::bad_alloc&) {
      context_.awaited_done = nullptr;
      if (std::exchange(context_.callback_threw, false)) throw;
      context_.OnOutOfMemory();
      return if_out_of_memory;
    }
  }

  // After a pause, hang-ups, timers and other transports are due, however little was spun.
  bool MayGoOnSpinning() const { return spins_left_ > 0 && context_.clock->CoarseNow() <= now_; }

  // Between two rounds of Progress, a wait polls only the best transport that is busy, and leaves
  // out the clock. Returns true once that has found work, and false when the next round is due.
  // The pointers are Context::awaited_done, for the first poll and the later ones.
  template <typename MustYield>
  [[gnu::always_inline]] bool Spin(const bool* first, const bool* later, MustYield must_yield) {
    for (context_.awaited_done = first; spins_left_ > 0; context_.awaited_done = later) {
      --spins_left_;
      if (spun_on_->Poll(now_)) {
        context_.awaited_done = nullptr;
        spun_on_->Flush();
        spins_left_ -= kWeightOfWork;
        return true;
      }
      if (must_yield()) break;
    }
    context_.awaited_done = nullptr;
    return false;
  }
  bool SpinAndRunTasks();
  bool CompletesByFlushing(const Operation& operation);
  void ProgressUntilDone(const Operation& operation);
  template <typename Done>
  bool ProgressUntil(Duration timeout, Done done, absl::FunctionRef<bool()> wants_to_leave);
  template <typename Step>
  bool With(Callbacks callbacks, Step step);
  Status WhyExcluded(const TransportDriver& driver) const;
  Result<Transport*> Open(const TransportDriver& driver);
  bool ProgressOnce();
  bool PollTransports();
  void FlushTransports();
  bool RunTasks();
  Duration SpinTime();
  bool PrepareToSleep();
  void SleepUntil(Instant deadline, Poller& poller, bool spun_in_vain);

  Context& context_;
  std::unique_ptr<EventLoop> loop_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<Transport*> data_transports_;
  std::vector<OtherPorts> other_ports_;
  Transport* bootstrap_ = nullptr;
  std::vector<Candidate> candidates_;
  Mailbox mailbox_{context_};
  SpinPolicy spin_;
  Instant now_{};  // When the latest Progress began.
  Instant loop_polled_{};
  bool loop_is_ready_ = false;
  Transport* spun_on_ = nullptr;
  int spins_left_ = 0;  // Until the next Progress.
  bool unreported_progress_ = false;
  bool granted_spin_ = false;  // Since the last Arm that succeeded.
  bool in_callback_ = false;
  const Poller* poller_ = nullptr;  // Of the round that has begun, until its callbacks do.
};

}  // namespace towline::core
