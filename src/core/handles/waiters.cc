#include "core/handles/waiters.h"

#include <sys/epoll.h>

#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "core/handles/sharing.h"

namespace towline::core {
namespace {

// How long a progress thread that only moves data stays away after the application has polled. One
// that took over between any two waits would cost each of them a wake-up.
constexpr Duration kBackgroundDelay = std::chrono::microseconds(200);

}  // namespace

// One wait of the application's.
class Waiters::Waiter final : public Engine::Poller {
 public:
  Waiter(Waiters& all, Until until) : all_(all), until_(until) { ++all_.present_; }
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
    if (until_.done != nullptr && all_.worker_.engine().SpinUntil(*until_.done)) return true;
    all_.sharing_.Yield();
    return IsOver() || !TryToLead();
  }
  void SleepBy(Engine::Sleep sleep) override { all_.SleepOn(all_.leaders_bell_, sleep); }

  Waiters& all_;
  const Until until_;
  const std::thread::id thread_ = std::this_thread::get_id();
};

class Waiters::Background final : public Engine::Poller {
 public:
  Background(Waiters& all, const bool& stop, Engine::Callbacks callbacks)
      : all_(all), stop_(stop), callbacks_(callbacks) {}

  // Zero if it is its turn. One that runs callbacks is what the application answers requests with,
  // so it never stays away while nobody else polls.
  Duration TimeToStayAway() const {
    const bool is_prompt = callbacks_ == Engine::Callbacks::kRun;
    if (all_.leader_ != nullptr) {
      return is_prompt || all_.leaders_bell_.armed() ? kForever : kBackgroundDelay;
    }
    if (is_prompt) return {};
    return std::max(all_.polled_at_ + kBackgroundDelay - all_.worker_.clock->Now(), Duration());
  }

  void Poll() {
    slept_ = false;
    all_.worker_.engine().Poll(*this, kForever, callbacks_);
  }

 private:
  // It starts over after each sleep, because a poll decides only once whether to spin.
  bool AfterRound(bool progressed) override {
    if (progressed) all_.OnNews();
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

void Waiters::Poll() {
  if (worker_.retired()) return;
  if (worker_.engine().Progress()) OnNews();
  polled_at_ = worker_.engine().now();
  OnChange();
}

bool Waiters::Progress() {
  sharing_.Yield();
  Poll();
  Notify();
  return news_.Take();
}

bool Waiters::Wait(Until until, Duration timeout) {
  Engine& engine = worker_.engine();
  const absl::Cleanup note_poll = [&] { polled_at_ = engine.now(); };
  if (until.done != nullptr && engine.FinishesSoon(*until.done)) return true;

  Notify();
  Waiter waiter(*this, until);
  const Instant deadline = After(worker_.clock->Now(), timeout);
  do {
    const Duration left = deadline == kNever ? kForever : deadline - worker_.clock->Now();
    if (worker_.retired()) break;
    if (waiter.TryToLead()) {
      engine.Poll(waiter, left, Engine::Callbacks::kRun);
    } else {
      Poll();  // Its own sends may wait for no more than this.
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
    sharing_.Unlocked([&] { background_.Sleep(away); });
    background_awaits_vacancy_ = false;
  }
}

void Waiters::InterruptBackground() {
  backgrounds_bell_.Ring();
  background_.Wake();
}

void Waiters::StepDown() {
  if (leader_ == nullptr || leader_->thread() != std::this_thread::get_id()) return;
  leader_ = nullptr;
  polled_at_ = worker_.engine().now();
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
