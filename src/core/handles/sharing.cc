#include "core/handles/sharing.h"

namespace towline::core {

Status Sharing::Attach(WorkerCore& worker) {
  Sharing& sharing = *(worker.sharing = new Sharing(worker));
  sharing.Lock();
  const absl::Cleanup unlock = [&sharing] { sharing.Unlock(Effect::kReads); };
  sharing.log_.Intercept(worker.log);
  if (Status status = sharing.waiters_.Open(); !status.ok()) return status;
  return worker.settings.progress_thread ? sharing.StartProgressThread() : Status();
}

[[gnu::noinline]] void Sharing::FinishAndUnlock(Effect effect) {
  if (effect == Effect::kChanges) waiters_.OnChange();
  if (mutex_.nested()) return mutex_.Unlock();
  if (has_deferred()) RunDeferred();
  waiters_.Notify();
  const bool is_last = worker_.references() == 1;
  mutex_.Unlock();
  if (is_last) delete this;
}

// Unlock would run what is deferred, which on a worker that is not shared is for its own thread.
void Sharing::Post(Callback<> task) {
  mutex_.Lock();
  const absl::Cleanup unlock = [this] { mutex_.Unlock(); };
  if (worker_.retired()) return;
  worker_.engine().mailbox().Post(Wrap(std::move(task), {}, Calls::kOnce));
  waiters_.OnChange();
}

void Sharing::Wake() {
  mutex_.Lock();
  waiters_.Wake();
  mutex_.Unlock();
}

void Sharing::Yield() {
  if (has_deferred()) RunDeferred();
  waiters_.Notify();
  if (mutex_.contended()) mutex_.Yield();
}

void Sharing::RunDeferred() {
  if (std::this_thread::get_id() == progress_thread_id_ &&
      !worker_.settings.progress_thread_calls_back) {
    return;
  }
  const Ref keep_alive(worker_);  // The callbacks may own its last handles.
  while (has_deferred()) {
    // All are taken at once, so that a call has destroyed what it discarded by its return.
    IntrusiveList<Box, Box> boxes(std::move(discarded_));
    const DeferredLog::Batch lines = log_.TakeBatch();
    RunApplication([&] {
      for (Box& box : boxes) box.Empty();
      lines.Write();
    });
    while (Box* box = boxes.PopFront()) box->Free(worker_.pool);
  }
}

void Sharing::RunCallback(CallbackId id, absl::FunctionRef<void()> callback) {
  ++calls_;
  running_ = id;
  running_on_ = std::this_thread::get_id();
  const absl::Cleanup on_return = [this] {
    running_on_ = {};
    waiters_.OnNews();
  };
  RunApplication(callback);
}

void Sharing::RunApplication(absl::FunctionRef<void()> code) {
  waiters_.StepDown();
  waiters_.OnChange();
  const absl::Cleanup on_return = [this] {
    while (Watcher* watcher = watchers_.PopFront()) watcher->semaphore.Wake();
  };
  Unlocked(code);
}

void Sharing::AwaitApplication() {
  Watcher watcher;
  watchers_.PushBack(watcher);
  waiters_.OnChange();
  Unlocked([&watcher] { watcher.semaphore.Sleep(kForever); });
}

bool Sharing::IsCallingBackElsewhere() const {
  return running_on_ != std::thread::id() && running_on_ != std::this_thread::get_id();
}

void Sharing::AwaitReturnOf(CallbackId id) {
  // The next call of a handler that has been replaced could follow at once, and so on for ever.
  for (const std::uint64_t call = calls_;
       IsCallingBackElsewhere() && running_ == id && calls_ == call;) {
    AwaitApplication();
  }
}

Status Sharing::StartProgressThread() {
  stop_progress_thread_ = false;
  const int cpu = worker_.settings.progress_cpu;
  Status status = progress_thread_.Start(
      "towline-poll", [this] { RunProgressThread(); },
      cpu == Settings::kAutomatic ? std::nullopt : std::optional(cpu));
  if (status.system_error() == EINVAL) {
    return {Code::kInvalidArgument,
            Formatted("TOWLINE_PROGRESS_CPU is %d, which this process cannot run on", cpu)};
  }
  return status;
}

void Sharing::RunProgressThread() {
  Lock();
  const absl::Cleanup unlock = [this] { Unlock(Effect::kChanges); };
  const Ref keep_alive(worker_);  // A callback may destroy the Worker.
  progress_thread_id_ = std::this_thread::get_id();
  waiters_.PollInBackground(stop_progress_thread_, worker_.settings.progress_thread_calls_back
                                                       ? Engine::Callbacks::kRun
                                                       : Engine::Callbacks::kLeave);
}

void Sharing::StopProgressThread() {
  if (!progress_thread_.started()) return;
  stop_progress_thread_ = true;
  if (std::this_thread::get_id() == progress_thread_id_) return progress_thread_.Detach();
  waiters_.InterruptBackground();
  Unlocked([this] { progress_thread_.Join(); });
  progress_thread_id_ = {};
}

void Sharing::Close() {
  stop_progress_thread_ = true;
  waiters_.Close();
  StopProgressThread();
  while (IsCallingBackElsewhere() || log_.is_writing_elsewhere()) AwaitApplication();
  RunDeferred();
  Log::Sink sink = log_.TakeSink();
  RunApplication([&sink] { sink = nullptr; });
}

}  // namespace towline::core
