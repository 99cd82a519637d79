#include "absl/cleanup/cleanup.h"
#include "core/handles/handles.h"

namespace towline {

using core::WorkerCore;
using core::WorkerLock;

namespace {

[[gnu::noinline]] Completion EmptyRequest() {
  return {.status = {Code::kStaleHandle, "the Request is empty, or came from an empty handle"}};
}

// The first waiter may own the operation's buffers, so it must stay.
Request RefuseSecondWaiter(const core::Operation& operation) {
  return core::Handles::Wrap(core::Operation::Completed(
      operation.context(),
      {Code::kInvalidArgument, "a callback or coroutine already waits for this Request"}));
}

// Returns what `wait` does. Meanwhile a callback may destroy the Request, and the Worker too.
template <typename Wait>
[[gnu::always_inline]] inline auto Holding(core::Operation& operation, Wait wait) {
  const core::Ref worker(WorkerCore::Of(operation.context()));
  operation.AddHandle();
  const absl::Cleanup release = [&operation] {
    core::Guarded(operation.context(), [&operation] { operation.DropHandle(); });
  };
  return wait(*worker);
}

[[gnu::noinline]] void WaitAmongThreads(WorkerCore& worker, core::Waiters::Until until,
                                        Duration timeout) {
  const absl::Cleanup on_change = [&worker] { worker.sharing->waiters().OnChange(); };
  worker.sharing->waiters().Wait(until, timeout);
}

[[gnu::always_inline]] inline Completion WaitUntilDone(core::Operation& operation) {
  if (operation.done()) return operation.completion();
  return Holding(operation, [&](WorkerCore& worker) __attribute__((always_inline)) {
    if (worker.sharing != nullptr) {
      WaitAmongThreads(worker, {.done = &operation}, kForever);
    } else {
      worker.engine().WaitFor(operation);
    }
    return operation.completion();
  });
}

bool IsDone(core::Operation& operation) { return operation.done(); }

}  // namespace

bool Request::done() const {
  if (succeeded_on_ || !operation_) return true;
  return core::WithLock<IsDone, core::Effect::kReads>::Call(*operation_);
}

Completion Request::WaitForOperation() {
  if (!operation_) [[unlikely]] {
    return EmptyRequest();
  }
  return core::WithLock<WaitUntilDone, core::Effect::kReads>::Call(*operation_);
}

bool Request::WaitFor(Timeout timeout) {
  if (succeeded_on_ || !operation_) return true;
  core::Operation& operation = *operation_;
  const WorkerLock lock(operation.context(), core::Effect::kReads);
  return operation.done() || Holding(operation, [&](WorkerCore& worker) {
           if (worker.sharing != nullptr) {
             WaitAmongThreads(worker, {.done = &operation, .woken = true}, timeout);
           } else {
             worker.engine().WaitFor(operation, timeout);
           }
           return operation.done();
         });
}

void Request::OnComplete(Callback<const Completion&> callback) {
  if (!*this || !TrySetCallback(callback)) callback(Wait());
}

// Once the lock is released, the callback may run on another thread and destroy this Request.
bool Request::TrySetCallback(Callback<const Completion&>& callback) {
  WorkerCore& worker = WorkerCore::Of(succeeded_on_ ? *succeeded_on_ : operation_->context());
  const WorkerLock lock(worker);
  if (worker.retired()) return false;
  // A callback needs an operation of its own to wait in the queue of tasks.
  if (!operation_ || operation_.get() == &worker.out_of_memory()) {
    operation_ =
        core::Handles::Wrap(worker.pool.New<core::CompletedOperation>(worker, Wait())).operation_;
  }
  const core::Ref keep_alive(worker);  // The old callback may own this Request.
  const bool takes_back = !callback;
  const Request refusal =
      !takes_back && operation_->has_callback() ? RefuseSecondWaiter(*operation_) : Request();
  core::Operation& operation = refusal ? *refusal.operation_ : *operation_;
  try {
    operation.SetCallback(
        lock.Wrap(std::move(callback), {&operation}, core::Sharing::Calls::kOnce));
  } catch (const std::bad_alloc&) {
    worker.OnOutOfMemory();  // The callback is about to go, and may own the buffers.
    throw;
  }
  if (takes_back) lock.AwaitReturnOf({&operation});
  return true;
}

void Request::Cancel() {
  if (succeeded_on_ || !operation_) return;
  core::Locked(operation_->context(), [this] { operation_->Cancel(Code::kCancelled); });
}

bool Request::TryCancel() {
  if (succeeded_on_ || !operation_) return false;
  const WorkerLock lock(operation_->context());
  if (operation_->done() || operation_->has_begun()) return false;
  Cancel();
  return true;
}

void Request::SetTimeout(Timeout timeout) {
  if (succeeded_on_ || !operation_) return;
  core::Locked(operation_->context(), [&] { operation_->SetTimeout(timeout); });
}

Request Request::WithTimeout(Timeout timeout) && {
  SetTimeout(timeout);
  return std::move(*this);
}

Request::Awaiter::Awaiter(Request& request) {
  if (request.succeeded_on_) {
    request_ =
        core::Handles::Start(*request.succeeded_on_, []() -> core::Operation* { return nullptr; });
    request_.envelope_ = request.envelope_;
    request_.fetched_ = request.fetched_;
    return;
  }
  if (!request.operation_) return;
  const WorkerLock lock(request.operation_->context(), core::Effect::kReads);
  if (!request.operation_->done() && request.operation_->has_callback()) {
    request_ = RefuseSecondWaiter(*request.operation_);
    return;
  }
  request.operation_->AddHandle();
  request_ = core::Handles::Wrap(*request.operation_);
}

Request::Awaiter::~Awaiter() {
  if (!suspended_) return;
  const WorkerLock lock(request_.operation_->context());
  request_.operation_->SetCallback({});
}

bool Request::Awaiter::await_ready() const { return request_.done(); }

void Request::Awaiter::await_suspend(std::coroutine_handle<> coroutine) {
  suspended_ = true;
  request_.OnComplete([this, coroutine](const Completion&) {
    suspended_ = false;
    coroutine.resume();
  });
}

Completion Request::Awaiter::await_resume() { return request_.Wait(); }

}  // namespace towline
