#include "core/base/event_loop.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/timerfd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <new>
#include <optional>

#include "core/base/descriptors.h"
#include "core/base/system_failure.h"

namespace towline::core {
namespace {

template <typename Handle>
uv_handle_t* AsHandle(Handle& handle) {
  return reinterpret_cast<uv_handle_t*>(&handle);
}

// libuv aborts if it cannot make the pipe that its loops share, or grow its table of watchers. So
// these two first see whether there is room.
int CheckForLoopDescriptors(int any_fd) {
  std::array<UniqueFd, 6> trial;  // That pipe, and a loop's own pipe, epoll and eventfd.
  for (UniqueFd& fd : trial) {
    fd = UniqueFd(fcntl(any_fd, F_DUPFD_CLOEXEC, 0));
    if (!fd.valid()) return errno;
  }
  return 0;
}

void CheckForWatcherMemory(int highest_fd) {
  // A pointer for each descriptor. It is twice that while it moves.
  const std::size_t entries = std::bit_ceil(static_cast<std::size_t>(highest_fd) + 8);
  void* volatile trial = ::operator new(2 * entries * sizeof(void*));
  ::operator delete(trial);
}

// libuv has a fork handler of its own, which makes that pipe anew in the child. It must not land on
// a standard descriptor there either, so one handler of ours runs before it and one after.
int InitLoopBetweenForkHandlers(uv_loop_t& loop) {
  static constinit std::optional<StandardDescriptorGuard> guard_in_child;
  static constinit bool first = true;
  if (first) pthread_atfork(nullptr, nullptr, [] { guard_in_child.emplace(); });
  const int error = uv_loop_init(&loop);
  if (first) pthread_atfork(nullptr, nullptr, [] { guard_in_child.reset(); });
  first = false;
  return -error;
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
    if (state.loop.out_of_memory_) return;
    // An exception must not unwind through libuv.
    try {
      state.handler(
          {.readable = (events & UV_READABLE) != 0, .writable = (events & UV_WRITABLE) != 0});
    } catch (const std::bad_alloc&) {
      state.loop.out_of_memory_ = true;
    }
  }

  EventLoop& loop;
  Handler handler;
  uv_poll_t poll{};
  int events = 0;
};

Result<FdWatcher> FdWatcher::Create(EventLoop& loop, int fd, Handler handler) {
  auto state = std::make_unique<State>(State{loop, std::move(handler)});
  if (fd > loop.highest_fd_) CheckForWatcherMemory(loop.highest_fd_ = fd);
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
  const auto failure = [](int error) { return SystemFailure("cannot make an event loop", error); };
  alarm_ =
      UniqueFd::Open([] { return timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC); });
  if (!alarm_.valid()) return failure(errno);
  CheckForWatcherMemory(alarm_.get());
  {
    const ForkLock lock;
    const StandardDescriptorGuard guard;
    if (const int error = CheckForLoopDescriptors(alarm_.get())) return failure(error);
    if (const int error = InitLoopBetweenForkHandlers(loop_)) return failure(error);
  }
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
  if (std::exchange(out_of_memory_, false)) throw std::bad_alloc();
  return handled_;
}

void EventLoop::SetAlarm(Instant when, Instant now) {
  if (std::exchange(alarm_time_, when) == when) return;
  // Setting a timerfd also clears its readiness. Zero disarms it.
  itimerspec setting{};
  if (when != kNever) setting.it_value = ToTimespec(std::max(when - now, Duration(1)));
  timerfd_settime(alarm_.get(), 0, &setting, nullptr);
}

void AwaitReadable(int fd, int other, Duration timeout) {
  std::array<pollfd, 2> fds{{{fd, POLLIN, 0}, {other, POLLIN, 0}}};
  const timespec limit = ToTimespec(timeout);
  ppoll(fds.data(), fds.size(), timeout == kForever ? nullptr : &limit, nullptr);
}

}  // namespace towline::core
