#include "core/base/event_loop.h"

#include <poll.h>
#include <sys/timerfd.h>

#include <cerrno>

namespace towline::core {
namespace {

timespec ToTimespec(Duration duration) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(duration);
  return {.tv_sec = seconds.count(), .tv_nsec = (duration - seconds).count()};
}

template <typename Handle>
uv_handle_t* AsHandle(Handle& handle) {
  return reinterpret_cast<uv_handle_t*>(&handle);
}

}  // namespace

// Outlives its FdWatcher, until libuv lets go of the handle.
struct FdWatcher::State {
  static void OnReady(uv_poll_t* poll, int status, int events) {
    State& state = *static_cast<State*>(poll->data);
    state.loop.handled_ = true;
    if (status < 0) {
      // libuv stops the handle on POLLERR, but unread data may precede the error.
      uv_poll_start(poll, state.events, OnReady);
      events = UV_READABLE | UV_WRITABLE;
    }
    state.handler(
        {.readable = (events & UV_READABLE) != 0, .writable = (events & UV_WRITABLE) != 0});
  }

  EventLoop& loop;
  Handler handler;
  uv_poll_t poll{};
  int events = 0;
};

Result<FdWatcher> FdWatcher::Create(EventLoop& loop, int fd, Handler handler) {
  auto state = std::make_unique<State>(State{loop, std::move(handler)});
  if (const int error = uv_poll_init(&loop.loop_, &state->poll, fd); error < 0) {
    return Status(Code::kUnavailable, "cannot watch a descriptor", -error);
  }
  state->poll.data = state.get();
  FdWatcher watcher;
  watcher.state_.reset(state.release());
  return watcher;
}

void FdWatcher::Watch(Ready interest) {
  const int events = (interest.readable ? UV_READABLE : 0) | (interest.writable ? UV_WRITABLE : 0);
  // Each change costs two system calls.
  if (std::exchange(state_->events, events) != events) {
    uv_poll_start(&state_->poll, events, State::OnReady);
  }
}

void FdWatcher::Closer::operator()(State* state) const {
  uv_close(AsHandle(state->poll),
           [](uv_handle_t* handle) { delete static_cast<State*>(handle->data); });
}

Result<std::unique_ptr<EventLoop>> EventLoop::Create() {
  std::unique_ptr<EventLoop> loop(new EventLoop);
  if (Status status = loop->Open(); !status.ok()) return status;
  return loop;
}

Status EventLoop::Open() {
  const auto failure = [](int error) {
    return Status(Code::kUnavailable, "cannot make an event loop", error);
  };
  alarm_ = UniqueFd(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!alarm_.valid()) return failure(errno);
  if (const int error = uv_loop_init(&loop_); error < 0) return failure(-error);
  open_ = true;

  loop_.data = this;
  // Cannot fail: the loop has made the eventfd that its async handles share.
  uv_async_init(&loop_, &interrupt_, [](uv_async_t* async) {
    static_cast<EventLoop*>(async->loop->data)->handled_ = true;
  });

  Result<FdWatcher> watcher =
      FdWatcher::Create(*this, alarm_.get(), [this](FdWatcher::Ready) { SetAlarm(kNever, {}); });
  if (!watcher.ok()) return watcher.status();
  alarm_watcher_ = *std::move(watcher);
  alarm_watcher_.Watch({.readable = true, .writable = false});
  return {};
}

EventLoop::~EventLoop() {
  if (!open_) return;
  alarm_watcher_ = {};
  uv_close(AsHandle(interrupt_), nullptr);
  uv_run(&loop_, UV_RUN_NOWAIT);  // Runs the close callbacks.
  uv_loop_close(&loop_);
}

bool EventLoop::Poll() {
  handled_ = false;
  uv_run(&loop_, UV_RUN_NOWAIT);
  return handled_;
}

void EventLoop::SetAlarm(Instant when, Instant now) {
  if (std::exchange(alarm_time_, when) == when) return;
  // Setting a timerfd also clears its readiness. Zero disarms it.
  itimerspec setting{};
  if (when != kNever) setting.it_value = ToTimespec(std::max(when - now, Duration(1)));
  timerfd_settime(alarm_.get(), 0, &setting, nullptr);
}

void EventLoop::Sleep(Duration timeout) const {
  pollfd backend{.fd = fd(), .events = POLLIN, .revents = 0};
  const timespec limit = ToTimespec(timeout);
  ppoll(&backend, 1, timeout == kForever ? nullptr : &limit, nullptr);
}

}  // namespace towline::core
