#pragma once

#include "core/handles/sharing.h"

namespace towline::core {

#ifdef NDEBUG
inline constexpr bool kChecksThreads = false;
#else
inline constexpr bool kChecksThreads = true;
#endif

// Held for each public call. It does nothing for a worker that has one thread, except that a debug
// build ends the process, saying why, if two threads are in such a worker at once.
class WorkerLock {
 public:
  explicit WorkerLock(Context& context, Effect effect = Effect::kChanges)
      : worker_(WorkerCore::Of(context)), sharing_(worker_.sharing), effect_(effect) {
    if (sharing_ != nullptr) {
      sharing_->Lock();
    } else if (kChecksThreads) {
      EnterAlone();
    }
  }
  WorkerLock(const WorkerLock&) = delete;
  WorkerLock& operator=(const WorkerLock&) = delete;
  ~WorkerLock() {
    if (sharing_ != nullptr) {
      sharing_->Unlock(effect_);
    } else if (kChecksThreads) {
      LeaveAlone();
    }
  }

  // As Sharing's, for any worker.
  template <typename... Args>
  Callback<Args...> Wrap(Callback<Args...>&& callback, CallbackId id, Sharing::Calls calls) const {
    return sharing_ != nullptr ? sharing_->Wrap(std::move(callback), id, calls)
                               : std::move(callback);
  }
  void AwaitReturnOf(CallbackId id) const {
    if (sharing_ != nullptr) sharing_->AwaitReturnOf(id);
  }

 private:
  void EnterAlone();
  void LeaveAlone();

  WorkerCore& worker_;
  Sharing* const sharing_;
  const Effect effect_;
  bool is_outermost_ = false;  // For LeaveAlone.
};

inline bool NeedsLock(Context& context) {
  return kChecksThreads || WorkerCore::Of(context).sharing != nullptr;
}

template <typename Body>
[[gnu::noinline]] auto RunLocked(Context& context, Effect effect, Body body) {
  const WorkerLock lock(context, effect);
  return body();
}

// As a WorkerLock around `body`, for the calls on a message's path. It costs a worker with one
// thread a single branch, provided that `body` captures by value and so stays in registers.
template <typename Body>
[[gnu::always_inline]] inline auto WithLock(Context& context, Effect effect, Body body) {
  if (NeedsLock(context)) [[unlikely]] {
    return RunLocked(context, effect, body);
  }
  return body();
}

}  // namespace towline::core
