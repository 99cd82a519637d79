#include "core/handles/waiters.h"

#include <sys/epoll.h>

#include <algorithm>
#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "core/handles/sharing.h"

namespace towline::core {
namespace {

// How long a progress thread stays away after the application has polled. One that took over
// between any two waits would cost each of them a wake-up.
constexpr Duration kBackgroundDelay = std::chrono::microseconds(200);
constexpr Duration kLongestBackgroundDelay = std::chrono::milliseconds(2);
// It also stays away once so many calls have had to share the lock with its idle rounds.
constexpr std::uint64_t kCallsInABurst = 32;
// Waits that follow each other within this leave no gap that is worth filling.
constexpr Duration kShortPause = std::chrono::microseconds(50);

}  // namespace

// Whether a thread that spins keeps another from the lock, or from news that it may sleep for.
inline bool Waiters::IsWantedElsewhere() const {
  return sharing_.contended() || completions_ != worker_.completed_operations;
}

// One wait of the application's.
class Waiters::Waiter final : public Engine::Poller {
 public:
  Waiter(Waiters& all, Until until, Instant deadline)
      : all_(all), until_(until), deadline_(deadline) {
    ++all_.present_;
  }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    --all_.present_;
    if (all_.leader_ == this) all_.StepDown();
  }

  std::thread::id thread() const { return thread_; }

  bool IsOver() const {
    if (all_.worker_.retired() || (until_.woken && all_.woken_.IsRaisedFor(thread_))) return true;
    return until_.done != nullptr ? until_.done->done()
                                  : all_.has_news_ || all_.news_.IsRaisedFor(thread_);
  }

  bool TryToLead() {
    if (all_.leader_ == nullptr) {
      all_.leader_ = this;
      all_.backgrounds_bell_.Ring();
    }
    return all_.leader_ == this;
  }

 private:
  bool AfterRound(bool progressed) override {
    if (progressed) all_.OnNews();
    if (IsOver()) return true;
    all_.Notify();
    Engine& engine = all_.worker_.engine();
    if (until_.done != nullptr && deadline_ - engine.now() >= Engine::kShortestWaitToSpin &&
        engine.SpinUntil(*until_.done, [this] { return all_.IsWantedElsewhere(); })) {
      return true;
    }
    all_.sharing_.Yield();
    return IsOver() || !TryToLead();
  }
  // A program for one thread may count on Request::Wait to run a whole round of callbacks.
  bool WantsToLeave() const override {
    return until_.done != nullptr && (until_.woken || all_.worker_.settings.shared) &&
           (IsOver() || all_.worker_.clock->Now() >= deadline_);
  }
  void SleepBy(Engine::Sleep sleep) override { all_.SleepOn(all_.leaders_bell_, sleep); }

  Waiters& all_;
  const Until until_;
  const Instant deadline_;
  const std::thread::id thread_ = std::this_thread::get_id();
};

class Waiters::Background final : public Engine::Poller {
 public:
  Background(Waiters& all, const bool& stop, Engine::Callbacks callbacks)
      : all_(all), stop_(stop), callbacks_(callbacks) {}

  // Zero if it is its turn. One that runs callbacks is what the application answers requests with,
  // so it stays away only while the application calls time after time.
  Duration TimeToStayAway() const {
    const bool is_prompt = callbacks_ == Engine::Callbacks::kRun && !all_.is_called_often_;
    if (all_.leader_ != nullptr) {
      return is_prompt || all_.leaders_bell_.armed() ? kForever : kBackgroundDelay;
    }
    if (is_prompt) return {};
    return std::max(all_.polled_at() + kBackgroundDelay - all_.worker_.clock->Now(), Duration());
  }

  void Poll() {
    slept_ = false;
    changes_at_progress_ = all_.changes_;
    all_.worker_.engine().Poll(*this, kForever, callbacks_);
  }

 private:
  // It starts over after each sleep, because a poll decides only once whether to spin.
  bool AfterRound(bool progressed) override {
    if (progressed) all_.OnNews();
    if (progressed) changes_at_progress_ = all_.changes_;
    if (all_.changes_ - changes_at_progress_ >= kCallsInABurst) {
      all_.NotePoll(all_.worker_.engine().now());
      all_.is_called_often_ = true;
    }
    all_.leaders_bell_.Ring();  // One may have come and gone to sleep while this thread woke.
    all_.sharing_.Yield();
    return stop_ || slept_ || TimeToStayAway() != Duration();
  }
  void SleepBy(Engine::Sleep sleep) override {
    slept_ = true;
    all_.SleepOn(all_.backgrounds_bell_, sleep);
  }

  Waiters& all_;
  const bool& stop_;
  const Engine::Callbacks callbacks_;
  bool slept_ = false;
  std::uint64_t changes_at_progress_ = 0;
};

Status Waiters::Open() {
  const auto watch = [this](int fd) {
    epoll_event readable{.events = EPOLLIN, .data = {}};
    return epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &readable) == 0;
  };
  epoll_ = UniqueFd::Open([] { return epoll_create1(EPOLL_CLOEXEC); });
  const bool opened = epoll_.valid() && leaders_bell_.Open() && backgrounds_bell_.Open() &&
                      foreign_bell_.Open() && watch(foreign_bell_.fd()) &&
                      watch(worker_.engine().fd());
  return opened ? Status()
                : SystemFailure("cannot make the descriptors that threads wake by", errno);
}

void Waiters::Close() {
  OnNews();
  OnChange();
  while (sleepers_ != 0) sharing_.Unlocked(std::this_thread::yield);
  leaders_bell_ = {};
  backgrounds_bell_ = {};
  foreign_bell_ = {};
  epoll_ = {};
}

void Waiters::Poll(const Waiter* waiter) {
  if (worker_.retired()) return;
  Engine& engine = worker_.engine();
  if (waiter != nullptr ? engine.Progress(*waiter) : engine.Progress()) OnNews();
  NotePoll(worker_.engine().now());
  OnChange();
}

bool Waiters::Progress() {
  sharing_.Yield();
  Poll(nullptr);
  Notify();
  return news_.Take();
}

bool Waiters::Wait(Until until, Duration timeout) {
  Engine& engine = worker_.engine();
  const absl::Cleanup note_poll = [&] { NotePoll(engine.now()); };
  Notify();
  if (until.done != nullptr &&
      engine.FinishesSoon(*until.done, [this] { return IsWantedElsewhere(); })) {
    return true;
  }

  Notify();
  const Instant start = worker_.clock->Now();
  const Instant deadline = After(start, timeout);
  Waiter waiter(*this, until, deadline);
  is_called_often_ = start - polled_at() < kShortPause;
  do {
    const Duration left = deadline == kNever ? kForever : deadline - worker_.clock->Now();
    if (worker_.retired()) break;
    if (waiter.TryToLead()) {
      engine.Poll(waiter, left, Engine::Callbacks::kRun);
    } else {
      Poll(&waiter);  // Its own sends may wait for no more than this.
      if (!waiter.IsOver()) Follow(waiter, left);
    }
  } while (!waiter.IsOver() && worker_.clock->Now() < deadline);

  Notify();
  const bool over = waiter.IsOver() && !worker_.retired();
  if (until.done == nullptr) news_.Take();
  if (until.woken && (until.done == nullptr || !until.done->done())) woken_.Take();
  return over;
}

void Waiters::Follow(const Waiter& waiter, Duration timeout) {
  Follower follower(waiter);
  followers_.PushBack(follower);
  sharing_.Unlocked([&] { follower.semaphore.Sleep(timeout); });
  if (successor_ == &follower) successor_ = nullptr;
}

void Waiters::SleepOn(EventFd& bell, Engine::Sleep sleep) {
  bell.Arm();
  ++sleepers_;
  sharing_.Unlocked([sleep, fd = bell.fd()] { sleep(fd); });
  --sleepers_;
  bell.Disarm();
}

void Waiters::Wake() {
  woken_.Raise();
  OnChange();
  WakeSatisfied();
}

bool Waiters::Arm() {
  if (worker_.retired()) return false;
  Notify();
  const bool has_missed = news_.Take();
  if (woken_.Take() || has_missed || !worker_.engine().Arm()) {
    OnChange();
    return false;
  }
  foreign_bell_.Arm();
  return true;
}

void Waiters::PollInBackground(const bool& stop, Engine::Callbacks callbacks) {
  Background background(*this, stop, callbacks);
  ++present_;
  const absl::Cleanup leave = [this] { --present_; };
  while (!stop) {
    const Duration away = background.TimeToStayAway();
    if (away == Duration()) {
      background.Poll();
      continue;
    }
    background_awaits_vacancy_ = away == kForever;
    sharing_.Unlocked([&] { StandBy(away); });
    background_awaits_vacancy_ = false;
  }
}

// Without the lock, whose bias each look would revoke. The longer the application has kept polling,
// the less often this looks whether it still does.
void Waiters::StandBy(Duration time) {
  const Instant start = worker_.clock->Now();
  for (Instant seen = polled_at(); !background_.Sleep(time);) {
    const Instant now = worker_.clock->Now();
    if (std::exchange(seen, polled_at()) == polled_at() || now - seen >= kBackgroundDelay) return;
    time = std::min(std::max((now - start) / 64, seen + kBackgroundDelay - now),
                    kLongestBackgroundDelay);
  }
}

void Waiters::InterruptBackground() {
  backgrounds_bell_.Ring();
  background_.Wake();
}

void Waiters::StepDown() {
  if (leader_ == nullptr || leader_->thread() != std::this_thread::get_id()) return;
  leader_ = nullptr;
  NotePoll(worker_.engine().now());
}

void Waiters::Announce() {
  has_news_ = false;
  completions_ = worker_.completed_operations;
  news_.Raise();
  foreign_bell_.Ring();
  if (leaders_bell_.armed() && leader_->IsOver()) leaders_bell_.Ring();
  WakeSatisfied();
}

void Waiters::WakeSatisfied() {
  for (Follower& follower : followers_) {
    if (follower.waiter.IsOver()) follower.Wake();
  }
}

// The place stays open until the successor runs. Whoever comes to wait before that takes it.
void Waiters::FindLeader() {
  if (successor_ != nullptr) return;
  if (Follower* follower = followers_.front()) {
    successor_ = follower;
    follower->Wake();
  } else {
    background_awaits_vacancy_ = false;
    background_.Wake();
  }
}

}  // namespace towline::core
