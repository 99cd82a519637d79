// The way of the public calls that take buffers, which may be on a GPU.
#pragma once

#include <span>

#include "core/handles/handles.h"
#include "core/memory/gpu_buffers.h"

namespace towline::core {

// Returns what `start` does, given the buffers' GpuBuffers, or null if they are plain. If they
// cannot be looked up, it returns what `fail` does with the cause.
template <typename Pieces, typename Start, typename Fail>
auto WithClassified(Context& context, Pieces&& pieces, MemoryKind kind, void* stream, Start start,
                    Fail fail) {
  const bool is_plain = kind == MemoryKind::kHost && (stream == nullptr || stream == kNoStream);
  GpuDriver* const driver = is_plain ? nullptr : WorkerCore::Of(context).gpu_driver();
  if (driver == nullptr) return start(nullptr);
  Result<GpuBuffers> buffers = GpuBuffers::Classify(*driver, pieces, kind, stream);
  if (!buffers.ok()) return fail(buffers.status());
  return start(buffers->is_plain() ? nullptr : &*buffers);
}

// The same for a call that has the lock. `start` returns the Operation of GpuBuffers that are not
// plain. For plain ones this returns an empty Request.
template <typename Pieces, typename Options, typename Start>
Request StartOnGpu(Context& context, Pieces&& pieces, const Options& options, Start start) {
  constexpr Delivery kRefused =
      std::is_same_v<Options, ReceiveOptions> ? Delivery::kNotApplicable : Delivery::kNotDelivered;
  bool is_plain = false;
  Request request = Handles::StartLocked(context, [&] {
    return WithClassified(
        context, pieces, options.memory, options.stream,
        [&](GpuBuffers* gpu) -> Operation* {
          is_plain = gpu == nullptr;
          return is_plain ? nullptr : &start(*gpu);
        },
        [&](const Status& cause) {
          return &Operation::Completed(context, cause.WithDelivery(kRefused));
        });
  });
  return is_plain ? Request() : std::move(request);
}

// As WithLock, for a call on a message's path. kOnHost is for plain buffers. kOnGpu takes the same
// arguments, and returns an empty Request if they turn out to be plain. In a process with no GPU,
// this costs a worker with one thread a single branch, and the thread that has the bias of a shared
// worker's lock no further call.
template <auto kOnHost, auto kOnGpu>
struct WithBuffers;

template <typename Core, typename... Args, Request (*kOnHost)(Core&, Args...),
          Request (*kOnGpu)(Core&, Args...)>
struct WithBuffers<kOnHost, kOnGpu> {
  [[gnu::always_inline]] static Request Call(Core& core, Args... args) {
    WorkerCore& worker = WorkerCore::Of(ContextOf(core));
    // No hint here: GCC would optimise the rest for size.
    if (!kChecksThreads && !worker.has_threads_or_gpus()) return kOnHost(core, args...);
    if (worker.sharing == nullptr || !worker.sharing->TryLockOnHost()) [[unlikely]] {
      return CallLocked(core, args...);
    }
    const Unlocker unlocker{*worker.sharing};
    return kOnHost(core, args...);
  }

 private:
  struct Unlocker {
    [[gnu::always_inline]] ~Unlocker() { sharing.Unlock(Effect::kChanges); }

    Sharing& sharing;
  };

  [[gnu::noinline]] static Request CallLocked(Core& core, Args... args) {
    const WorkerLock lock(ContextOf(core));
    if (WorkerCore::Of(ContextOf(core)).may_have_gpus()) [[unlikely]] {
      if (Request request = kOnGpu(core, args...)) return request;
    }
    return kOnHost(core, args...);
  }
};

}  // namespace towline::core
