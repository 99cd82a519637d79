#pragma once

#include <cstdint>
#include <memory>
#include <thread>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/base/thread.h"
#include "core/handles/deferred_log.h"
#include "core/handles/waiters.h"
#include "core/handles/yielding_mutex.h"

namespace towline::core {

// Whether a call may make work due, so that a thread which sleeps on the worker must look again.
enum class Effect : std::uint8_t { kReads, kChanges };

// What a callback is set on, so that taking it back can wait for it alone.
struct CallbackId {
  bool operator==(const CallbackId&) const = default;

  const void* object = nullptr;
  HandlerId handler = 0;
};

// What a worker has if more than one thread uses it, counting its progress thread: one lock over
// all of the core, which knows nothing of threads.
//
// None of the application's code runs under that lock, neither a callback, nor its destructor, nor
// the log's sink. Such code takes locks of its own, which other threads hold as they call us.
class Sharing {
 public:
  // It becomes the worker's `sharing`, even if this fails, and goes with the worker's last handle.
  static Status Attach(WorkerCore& worker);

  [[gnu::always_inline]] void Lock() { mutex_.Lock(); }
  // As YieldingMutex::TryLockIf, for a call that need not look for GPUs.
  [[gnu::always_inline]] bool TryLockOnHost() {
    return mutex_.TryLockIf([this] { return !worker_.may_have_gpus(); });
  }
  [[gnu::always_inline]] void Unlock(Effect effect) {
    if (waiters_.any() || has_deferred() || worker_.references() == 1) [[unlikely]] {
      return FinishAndUnlock(effect);
    }
    mutex_.Unlock();
  }
  // A short way for a handle that has nothing else to let go of. Returns false if it did nothing.
  [[gnu::always_inline]] bool TryRelease() {
    return mutex_.TryBriefly([this] {
      if (worker_.references() <= 2) return false;
      worker_.Release();
      return true;
    });
  }

  // These two take the lock by themselves. They may come from a thread that is not the worker's.
  void Post(Callback<> task);
  void Wake();

  // All of the following need the lock. Those that release it need a reference to the worker.
  Waiters& waiters() { return waiters_; }

  bool contended() const { return mutex_.contended(); }
  // Between two rounds of polling: lets other threads have their turn.
  void Yield();
  template <typename Body>
  void Unlocked(Body body) {
    waiters_.Notify();
    mutex_.Unlock();
    const absl::Cleanup lock = [this] { mutex_.Lock(); };
    body();
  }

  // Returns a callback for the core, which runs and destroys `callback` without the lock.
  enum class Calls : std::uint8_t { kOnce, kMany };
  template <typename... Args>
  Callback<Args...> Wrap(Callback<Args...>&& callback, CallbackId id, Calls calls);
  // If that callback is running on another thread, returns once it has.
  void AwaitReturnOf(CallbackId id);

  Status StartProgressThread();
  void StopProgressThread();
  // After WorkerCore::Retire. Once this returns, none of the application's code is called.
  void Close();

 private:
  // One of the application's callbacks, in the worker's pool.
  struct Box : ListLink<Box> {
    virtual void Empty() = 0;
    virtual void Free(BlockPool& pool) = 0;

   protected:
    ~Box() = default;
  };
  template <typename... Args>
  struct BoxOf final : Box {
    explicit BoxOf(Callback<Args...>&& callback) : callback(std::move(callback)) {}

    void Empty() override { callback = {}; }
    void Free(BlockPool& pool) override { pool.Delete(*this); }

    Callback<Args...> callback;
  };
  struct DeferFree {
    template <typename... Args>
    void operator()(BoxOf<Args...>* box) const {
      box->callback ? sharing->discarded_.PushBack(*box) : box->Free(sharing->worker_.pool);
    }

    Sharing* sharing;
  };
  struct Watcher : ListLink<Watcher> {
    Semaphore semaphore;
  };

  explicit Sharing(WorkerCore& worker) : reference_(worker), worker_(worker) {}
  ~Sharing() = default;

  bool has_deferred() const { return !discarded_.empty() || log_.has_lines(); }
  void FinishAndUnlock(Effect effect);
  void RunDeferred();
  void RunCallback(CallbackId id, absl::FunctionRef<void()> callback);
  void RunApplication(absl::FunctionRef<void()> code);
  void AwaitApplication();
  bool IsCallingBackElsewhere() const;
  void RunProgressThread();

  const Ref<WorkerCore> reference_;
  WorkerCore& worker_;
  YieldingMutex mutex_;
  Waiters waiters_{*this, worker_};
  IntrusiveList<Box, Box> discarded_;
  DeferredLog log_;

  // The callback that is running, if any, and those who wait for the application's code to return.
  std::uint64_t calls_ = 0;
  CallbackId running_;
  std::thread::id running_on_;
  IntrusiveList<Watcher, Watcher> watchers_;

  Thread progress_thread_;
  std::thread::id progress_thread_id_;
  bool stop_progress_thread_ = false;
};

template <typename... Args>
Callback<Args...> Sharing::Wrap(Callback<Args...>&& callback, CallbackId id, Calls calls) {
  if (!callback) return {};
  std::unique_ptr<BoxOf<Args...>, DeferFree> box(
      &worker_.pool.New<BoxOf<Args...>>(std::move(callback)), {this});
  return [box = std::move(box), id, calls](Args... args) {
    // A reference would be to the core's, which other threads may change.
    std::tuple<std::decay_t<Args>...> copies(std::forward<Args>(args)...);
    box.get_deleter().sharing->RunCallback(id, [&] {
      std::apply(box->callback, std::move(copies));
      if (calls == Calls::kOnce) box->Empty();
    });
  };
}

}  // namespace towline::core
