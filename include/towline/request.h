#pragma once

#include <coroutine>

#include "towline/callback.h"
#include "towline/detail/handle.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline {

// How an operation ended.
struct [[nodiscard]] Completion {
  bool ok() const { return status.ok(); }

  Status status;
  // For a receive or claim, the message that it took. If a failed receive names a source here, that
  // message is gone: it was truncated or withdrawn, or its data can no longer come.
  Envelope envelope{};
  // For an atomic, the value before it.
  std::uint64_t fetched = 0;
};

// One operation, which completes exactly once. Poll it, wait for it, `co_await` it, or give it a
// callback. The operation's buffers belong to the library until it completes; from then on nothing
// touches them.
//
// Destroying or overwriting a pending Request cancels it, unless it has a callback. If that cuts
// short a send or a one-sided operation, its endpoint's later flushes and close fail too, and the
// peer sees no clean end; to give one up on purpose, Cancel it first. An empty Request counts as
// done, with Code::kStaleHandle.
class [[nodiscard]] Request {
 public:
  class Awaiter;

  Request() = default;

  explicit operator bool() const { return succeeded_on_ != nullptr || operation_ != nullptr; }

  // Makes no progress itself.
  bool done() const;

  // Drives the worker until the operation completes. Returns at once if it has. Inside a callback
  // it moves data but runs no other callback.
  Completion Wait() {
    return succeeded_on_ ? Completion{.status = {}, .envelope = envelope_, .fetched = fetched_}
                         : WaitForOperation();
  }

  // The same, but it also returns once `timeout` has passed or Worker::Wake is called, and the
  // operation carries on. Returns done().
  bool WaitFor(Timeout timeout);

  // Hands the operation over to the worker, which calls `callback` from Progress once it is
  // complete. The Request may then be dropped, or kept for Cancel. While one callback or coroutine
  // waits for it, another is told Code::kInvalidArgument. If the Request is empty or its worker is
  // gone, `callback` runs at once.
  // An empty callback takes back the earlier one, uncalled: Cancel first, if that owns a buffer.
  void OnComplete(Callback<const Completion&> callback);

  // Completes a pending operation now, without waiting for the peer: with Code::kCancelled, or
  // with success if it turns out to have finished. A receive's message stays for the next one.
  void Cancel();

  // Cancels only what has not begun: a receive that has matched no message, or a send that
  // has not begun to leave. Any other operation carries on. Returns whether it cancelled.
  bool TryCancel();

  // Has the operation cancelled with Code::kDeadline once `timeout` has passed from now. Replaces
  // an earlier timeout.
  void SetTimeout(Timeout timeout);
  Request WithTimeout(Timeout timeout) &&;

  // Yields the Completion, at once if it is done and otherwise from Progress. Destroying a
  // suspended coroutine is safe, and drops its Request like any other.
  Awaiter operator co_await();

 private:
  friend core::Handles;

  Completion WaitForOperation();
  bool TrySetCallback(Callback<const Completion&>& callback);

  // A call that succeeds at once makes no operation, until it is given a callback. Its Request has
  // the worker and the result.
  core::Handle<core::Operation> operation_;
  core::Handle<core::Context> succeeded_on_;
  Envelope envelope_;
  std::uint64_t fetched_ = 0;
};

// Only for the compiler.
class Request::Awaiter {
 public:
  explicit Awaiter(Request& request);

  bool await_ready() const;
  void await_suspend(std::coroutine_handle<> coroutine);
  Completion await_resume();

  Awaiter(const Awaiter&) = delete;
  Awaiter& operator=(const Awaiter&) = delete;
  ~Awaiter();

 private:
  Request request_;  // A second handle, so that the first may be moved or destroyed meanwhile.
  bool suspended_ = false;
};

inline Request::Awaiter Request::operator co_await() { return Awaiter(*this); }

}  // namespace towline
