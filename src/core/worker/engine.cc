#include "core/worker/engine.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "core/base/text.h"
#include "core/worker/platform.h"

namespace towline::core {
namespace {

// While busy lanes are read directly, the quiet ones are looked at this often.
constexpr Duration kLoopInterval = std::chrono::microseconds(30);
// With no quiet lanes, the loop tells only of new connections, hang-ups and devices' events.
constexpr Duration kIdleLoopInterval = std::chrono::milliseconds(1);

// How many queues of one transport a wait polls between two rounds of Progress. Other busy
// transports wait for these, well under a microsecond.
constexpr int kSpinsBesideOthers = 64;
// With no other transport busy, only timers and new connections wait, for some microseconds.
constexpr int kSpinsAlone = 2048;

Status CannotUse(std::string_view transport, const Status& why) {
  return {why.code(), Formatted("cannot use %s: %s", transport, why.message()), why.system_error()};
}

// Marks where this round stops in the task queue.
struct EndOfRound final : Task {
  void Run() override {}
  void Discard() override {}
};

}  // namespace

Status Engine::Start(std::span<const TransportDriver> drivers) {
  Result<std::unique_ptr<EventLoop>> loop = EventLoop::Create();
  if (!loop.ok()) return loop.status();
  loop_ = *std::move(loop);
  mailbox_.Attach(loop_.get());

  const bool automatic = context_.settings.transports.empty();
  for (const TransportDriver& driver : drivers) {
    const Status excluded = WhyExcluded(driver);
    const bool needed = excluded.ok() || driver.bootstraps;
    const Result<Transport*> opened = needed ? Open(driver) : excluded;
    if (const Status& failure = opened.status(); needed && !failure.ok()) {
      if (driver.bootstraps || !automatic) return CannotUse(driver.name, failure);
      context_.log(failure.system_error() == ENODEV ? LogLevel::kInfo : LogLevel::kWarning,
                   "op=start goes on without %s: %s", driver.name, failure.ToString());
    }
    if (excluded.ok() && opened.ok()) data_transports_.push_back(*opened);
    candidates_.push_back({driver.name, excluded.ok() ? opened : excluded});
  }
  for (Transport* transport : data_transports_) {
    if (transport->has_other_ports()) other_ports_.emplace_back(*transport);
  }
  // They may be opened from an upcall, while a loop runs over this.
  transports_.reserve(transports_.size() + (other_ports_.size() * kMaxPorts));
  return {};
}

// OK if it may carry data.
Status Engine::WhyExcluded(const TransportDriver& driver) const {
  if (const std::string_view why = WhyForbidden(context_.settings, driver); !why.empty()) {
    return {Code::kUnavailable, Formatted("it is %s", why)};
  }
  if (context_.settings.transports.empty() &&
      std::ranges::count(data_transports_, driver.stands_in_for, &Transport::name) != 0) {
    return {Code::kUnavailable, Formatted("%s takes its place", driver.stands_in_for)};
  }
  return {};
}

Result<Transport*> Engine::Open(const TransportDriver& driver) {
  Result<std::unique_ptr<Transport>> opened = driver.open(context_, *loop_);
  if (!opened.ok()) return opened.status();
  Transport* transport = transports_.emplace_back(*std::move(opened)).get();
  if (driver.bootstraps) bootstrap_ = transport;
  return transport;
}

Result<const Candidate*> Engine::FindDataTransport(std::string_view name) const {
  const auto found = std::ranges::find(candidates_, name, &Candidate::name);
  if (found == candidates_.end()) {
    return Status(Code::kInvalidArgument,
                  Formatted("the address has an unknown scheme, %s; write host:port", Quote(name)));
  }
  if (!found->transport.ok()) return CannotUse(name, found->transport.status());
  return &*found;
}

bool Engine::HasOtherPorts(std::string_view name) const {
  return std::ranges::count(other_ports_, name, &OtherPorts::name) != 0;
}

std::span<Transport* const> Engine::OpenOtherPorts(std::string_view name) {
  const auto ports = std::ranges::find(other_ports_, name, &OtherPorts::name);
  if (ports == other_ports_.end()) return {};
  return ports->Open(context_.clock->Now(), transports_);
}

void Engine::Stop() {
  mailbox_.Attach(nullptr);
  spins_left_ = 0;
  candidates_.clear();
  data_transports_.clear();
  other_ports_.clear();
  transports_.clear();
  loop_.reset();
  context_.tasks.PushBack(mailbox_);
  while (Task* task = context_.tasks.PopFront()) task->Discard();
}

void Engine::DropUnseenLanes() {
  unreported_progress_ |= Guard(false, [this] {
    bool progressed = false;
    for (const auto& transport : transports_) progressed |= transport->Poll(context_.clock->Now());
    return progressed;
  });
}

bool Engine::Progress() {
  return Guard(true, [this] { return ProgressOnce(); });
}

bool Engine::Progress(const Poller& poller) {
  poller_ = &poller;
  const absl::Cleanup forget = [this] { poller_ = nullptr; };
  return Progress();
}

inline bool Engine::ProgressOnce() {
  now_ = context_.clock->Now();
  bool progressed = std::exchange(unreported_progress_, false);
  progressed |= PollTransports();
  if (context_.timers.next_expiry() <= now_) {
    context_.timers.Fire(now_);
    // It is a timer that polls for the end of a GPU's copies.
    if (context_.copy_engine != nullptr) spins_left_ = std::min(spins_left_, kSpinsBesideOthers);
    progressed = true;
  }
  // A callback may compute for long, and peers must not wait that out for their answers.
  if (progressed) FlushTransports();
  if (!RunTasks()) return progressed;
  FlushTransports();
  return true;
}

void Engine::FlushTransports() {
  for (const auto& transport : transports_) transport->Flush();
}

[[gnu::always_inline]] inline bool Engine::PollTransports() {
  bool progressed = false;
  bool bypass_loop = false;
  Duration interval = kIdleLoopInterval;
  int busy_transports = 0;
  std::uint32_t queues = 0;
  for (const auto& transport : transports_) {
    progressed |= transport->Poll(now_);
    const Transport::Activity activity = transport->TakeActivity();
    bypass_loop |= activity.bypasses_loop;
    if (activity.has_lanes_in_loop) interval = kLoopInterval;
    loop_is_ready_ |= activity.loop_is_ready;
    busy_transports += activity.bypasses_loop || activity.has_lanes_in_loop ? 1 : 0;
    if (queues != 0 || activity.queues_to_spin_on == 0) continue;
    queues = activity.queues_to_spin_on;
    spun_on_ = transport.get();
  }
  const int spins = busy_transports > 1 || spin_.backing_off() ? kSpinsBesideOthers : kSpinsAlone;
  spins_left_ = queues == 0 ? 0 : spins >> std::bit_width(queues - 1);  // Cheaper than dividing.
  // The loop prefers an idle round, to stay out of a message's way. But no timeout may fire while
  // the answer that it waits for lies unread.
  const Instant due = loop_polled_ + (progressed ? 2 * interval : interval);
  if (bypass_loop && !loop_is_ready_ && now_ < std::min(due, context_.timers.next_expiry())) {
    return progressed;
  }
  loop_is_ready_ = false;
  const bool loop_was_busy = loop_->Poll();
  loop_polled_ = loop_was_busy ? now_ - interval : now_;
  return progressed || loop_was_busy;
}

[[gnu::always_inline]] inline bool Engine::RunTasks() {
  if (in_callback_) return false;
  TaskQueue& tasks = context_.tasks;
  if (mailbox_.has_mail()) tasks.PushBack(mailbox_);
  if (tasks.empty()) return false;

  in_callback_ = true;
  const absl::Cleanup leave = [this] { in_callback_ = false; };
  // What these tasks queue waits for the next round, so that they cannot starve I/O.
  EndOfRound end;
  tasks.PushBack(end);
  const Poller* const poller = std::exchange(poller_, nullptr);
  do {
    tasks.PopFront()->Run();
  } while (TaskQueue::Linked(end) && (poller == nullptr || !poller->WantsToLeave()));
  return true;
}

bool Engine::PrepareToSleep() {
  if (unreported_progress_) return false;
  if (!in_callback_ && (mailbox_.has_mail() || !context_.tasks.empty())) return false;
  loop_is_ready_ = true;  // Or it will be, by the next Progress.
  return Guard(false, [this] {
    for (const auto& transport : transports_) {
      if (!transport->Arm()) return false;
    }
    unreported_progress_ = loop_->Poll();
    return !unreported_progress_;
  });
}

bool Engine::Arm() {
  if (!PrepareToSleep() || mailbox_.TakeWake()) return false;
  const Instant now = context_.clock->Now();
  const Instant alarm = context_.timers.next_expiry();
  if (alarm <= now) return false;
  loop_->SetAlarm(alarm, now);
  if (std::exchange(granted_spin_, false)) spin_.OnSpunInVain(SpinPolicy::IsCpuContended());
  return true;
}

// Once for each wait.
Duration Engine::SpinTime() {
  if (!spin_.ShouldSpin()) return Duration::zero();
  const Settings& settings = context_.settings;
  return settings.spin_is_default ? std::max(settings.spin, spin_.least_spin()) : settings.spin;
}

Duration Engine::GrantSpin() {
  const Duration spin = SpinTime();
  granted_spin_ |= spin != Duration::zero();
  return spin;
}

// Leaving the callbacks is what a wait within one does too.
template <typename Step>
bool Engine::With(Callbacks callbacks, Step step) {
  if (callbacks == Callbacks::kRun) return step();
  const absl::Cleanup restore = [this, was = std::exchange(in_callback_, true)] {
    in_callback_ = was;
  };
  return step();
}

bool Engine::Poll(Poller& poller, Duration timeout, Callbacks callbacks) {
  const Instant start = context_.clock->Now();
  const Instant deadline = After(start, timeout);
  const Duration spin = SpinTime();
  Instant sleep_after = After(start, spin);
  bool has_slept = false;
  while (!stopped()) {
    const bool progressed = With(callbacks, [&] { return Progress(poller); });
    if (poller.AfterRound(progressed) || stopped()) break;
    if (now_ >= deadline) return false;
    if (progressed) {
      sleep_after = After(context_.clock->Now(), spin);
    } else if (now_ >= sleep_after) {
      const Instant preparing = context_.clock->Now();
      if (!With(callbacks, [this] { return PrepareToSleep(); })) continue;
      spin_.OnPreparedToSleep(context_.clock->Now() - preparing);
      SleepUntil(deadline, poller, !std::exchange(has_slept, true) && spin != Duration::zero());
    }
  }
  return true;
}

void Engine::SleepUntil(Instant deadline, Poller& poller, bool spun_in_vain) {
  const Instant wake = std::min(deadline, context_.timers.next_expiry());
  bool contended = false;
  poller.SleepBy([&, loop = fd()](int other) {
    contended = spun_in_vain && SpinPolicy::IsCpuContended();
    AwaitReadable(loop, other,
                  wake == kNever ? kForever : std::max(wake - context_.clock->Now(), Duration(0)));
  });
  if (spun_in_vain) spin_.OnSpunInVain(contended);
}

template <typename Done>
bool Engine::ProgressUntil(Duration timeout, Done done, absl::FunctionRef<bool()> wants_to_leave) {
  struct OnlyThread final : Poller {
    OnlyThread(Done& done, absl::FunctionRef<bool()> leave) : done(done), leave(leave) {}
    bool WantsToLeave() const override { return leave(); }
    bool AfterRound(bool progressed) override { return done(progressed); }

    Done& done;
    absl::FunctionRef<bool()> leave;
  } poller(done, wants_to_leave);
  return Poll(poller, timeout, Callbacks::kRun);
}

[[gnu::always_inline]] inline bool Engine::SpinAndRunTasks() {
  return Guard(true, [this]() __attribute__((always_inline)) {
    // What comes after an empty poll has only just arrived, and is most likely alone. A look for
    // more would delay its callback by a cache miss.
    static constexpr bool kAnyWillDo = true;
    if (!Spin(nullptr, &kAnyWillDo, Never())) return false;
    if (RunTasks()) FlushTransports();
    return true;
  });
}

bool Engine::Wait(Duration timeout) {
  const bool may_spin = timeout >= kShortestWaitToSpin;
  if (may_spin && !unreported_progress_ && context_.tasks.empty() && MayGoOnSpinning() &&
      SpinAndRunTasks()) {
    mailbox_.TakeWake();
    return true;
  }
  return ProgressUntil(
      timeout,
      [this, may_spin](bool progressed) {
        return mailbox_.TakeWake() || progressed || (may_spin && SpinAndRunTasks());
      },
      Never());
}

// A send may wait only for its batch to be written. Soon after a round of Progress, the system
// calls that look for input can then be saved.
bool Engine::CompletesByFlushing(const Operation& operation) {
  if (!operation.in_batch() || context_.clock->Now() - now_ > kLoopInterval) return false;
  Guard(false, [this] {
    FlushTransports();
    return true;
  });
  unreported_progress_ = true;
  return operation.done() && context_.tasks.empty();
}

void Engine::ProgressUntilDone(const Operation& operation) {
  if (stopped() || CompletesByFlushing(operation)) return;
  ProgressUntil(
      kForever,
      [&](bool) { return operation.done() || stopped() || SpinUntil(operation, Never()); },
      Never());
}

void Engine::WaitFor(const Operation& operation, Duration timeout) {
  if (FinishesSoon(operation, Never())) return;
  const Instant deadline = After(context_.clock->Now(), timeout);
  ProgressUntil(
      timeout,
      [&](bool) {
        return operation.done() || stopped() || mailbox_.TakeWake() ||
               (timeout >= kShortestWaitToSpin && SpinUntil(operation, Never()));
      },
      [&] { return operation.done() || mailbox_.woken() || context_.clock->Now() >= deadline; });
}

}  // namespace towline::core
