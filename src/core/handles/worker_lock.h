#pragma once

#include <type_traits>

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
  [[gnu::always_inline]] explicit WorkerLock(Context& context, Effect effect = Effect::kChanges)
      : worker_(WorkerCore::Of(context)), sharing_(worker_.sharing), effect_(effect) {
    if (sharing_ != nullptr) {
      sharing_->Lock();
    } else if (kChecksThreads) {
      EnterAlone();
    }
  }
  WorkerLock(const WorkerLock&) = delete;
  WorkerLock& operator=(const WorkerLock&) = delete;
  [[gnu::always_inline]] ~WorkerLock() {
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

template <typename Core>
Context& ContextOf(Core& core) {
  if constexpr (std::is_base_of_v<Context, Core>) {
    return core;
  } else if constexpr (std::is_same_v<Core, UnexpectedMessage>) {
    return core.receiver.context();
  } else {
    return core.context();
  }
}

inline bool NeedsLock(Context& context) {
  return kChecksThreads || WorkerCore::Of(context).sharing != nullptr;
}

// Runs the function kBody under a WorkerLock, for the calls on a message's path. This costs a
// worker with one thread a single branch, where a WorkerLock or a closure would also take registers
// from the body. Its first argument is a context, or has one.
template <auto kBody, Effect kEffect = Effect::kChanges>
struct WithLock;

template <typename Result, typename Core, typename... Args, Result (*kBody)(Core&, Args...),
          Effect kEffect>
struct WithLock<kBody, kEffect> {
  [[gnu::always_inline]] static Result Call(Core& core, Args... args) {
    if (NeedsLock(ContextOf(core))) [[unlikely]] {
      return CallLocked(core, args...);
    }
    return kBody(core, args...);
  }

 private:
  [[gnu::noinline]] static Result CallLocked(Core& core, Args... args) {
    const WorkerLock lock(ContextOf(core), kEffect);
    return kBody(core, args...);
  }
};

}  // namespace towline::core
