#include "gpu/cuda/blocking_calls.h"

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>

#include "core/base/library_watch.h"
#include "core/base/thread.h"

namespace towline::cuda {

struct BlockingCalls::State {
  using Clock = std::chrono::steady_clock;

  void Run() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [this] { return ending || !calls.empty(); });
      if (calls.empty()) return;
      absl::AnyInvocable<void()>& call = calls.front();
      lock.unlock();
      call();
      lock.lock();
      calls.pop_front();
      first_since = Clock::now();
      changed.notify_all();
    }
  }

  std::shared_ptr<const void> kept;
  std::mutex mutex;
  std::condition_variable changed;
  std::list<absl::AnyInvocable<void()>> calls;  // The first stays while it is being made.
  Clock::time_point first_since;
  bool ending = false;
  core::Thread thread;
};

BlockingCalls::BlockingCalls(std::shared_ptr<const void> kept) : state_(std::make_shared<State>()) {
  state_->kept = std::move(kept);
}

BlockingCalls::~BlockingCalls() {
  if (!Await()) {
    core::KeepThisLibraryLoaded();
    state_->thread.Detach();
  }
  {
    const std::lock_guard lock(state_->mutex);
    state_->ending = true;
  }
  state_->changed.notify_all();
  state_->thread.Join();
}

bool BlockingCalls::TryPost(absl::AnyInvocable<void()> call) {
  State& state = *state_;
  const auto run = [shared = state_] { shared->Run(); };
  if (!state.thread.started() && !state.thread.Start("towline-cuda", run).ok()) return false;
  const std::lock_guard lock(state.mutex);
  if (state.calls.empty()) state.first_since = State::Clock::now();
  state.calls.push_back(std::move(call));
  state.changed.notify_all();
  return true;
}

bool BlockingCalls::Await() {
  constexpr std::chrono::seconds kPatience(1);
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  while (!state.calls.empty() && State::Clock::now() < state.first_since + kPatience) {
    state.changed.wait_until(lock, state.first_since + kPatience);
  }
  return state.calls.empty();
}

}  // namespace towline::cuda
