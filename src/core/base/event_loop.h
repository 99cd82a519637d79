#pragma once

#include <uv.h>

#include <memory>

#include "absl/functional/any_invocable.h"
#include "core/base/clock.h"
#include "core/base/unique_fd.h"
#include "towline/status.h"

namespace towline::core {

class EventLoop;

// Reports a descriptor's readiness while its loop is polled. Destroy it before closing the
// descriptor; that is allowed from within the handler.
class FdWatcher {
 public:
  struct Ready {
    bool readable;
    bool writable;
  };
  // An error on the descriptor makes it both readable and writable: the next call on it tells why.
  using Handler = absl::AnyInvocable<void(Ready)>;

  FdWatcher() = default;
  static Result<FdWatcher> Create(EventLoop& loop, int fd, Handler handler);

  void Watch(Ready interest);

 private:
  struct State;
  struct Closer {
    void operator()(State* state) const;
  };

  std::unique_ptr<State, Closer> state_;
};

// A worker's libuv loop: one descriptor that is readable when a watcher is ready, the alarm rings
// or another thread calls. Nothing here uses libuv's thread pool.
class EventLoop {
 public:
  static Result<std::unique_ptr<EventLoop>> Create();

  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  // All watchers must be gone.
  ~EventLoop();

  int fd() const { return uv_backend_fd(&loop_); }

  // Runs the handlers of what is ready, without blocking. Returns whether there were any. Changes
  // to watchers reach fd() only here.
  bool Poll();

  // Makes fd() readable at `when`. libuv's own timers cannot do that.
  void SetAlarm(Instant when, Instant now);

  // Makes fd() readable. For any thread.
  void Interrupt() { uv_async_send(&interrupt_); }

 private:
  friend FdWatcher;

  EventLoop() = default;
  Status Open();

  uv_loop_t loop_{};
  uv_async_t interrupt_{};
  bool open_ = false;
  bool handled_ = false;
  bool out_of_memory_ = false;  // In a handler.
  int highest_fd_ = 0;
  UniqueFd alarm_;
  FdWatcher alarm_watcher_;
  Instant alarm_time_ = kNever;
};

// Blocks until either is readable, a signal arrives or `timeout` passes. `other` may be -1.
void AwaitReadable(int fd, int other, Duration timeout);

}  // namespace towline::core
