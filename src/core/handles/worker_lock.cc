#include "core/handles/worker_lock.h"

#include <cstdio>
#include <cstdlib>

namespace towline::core {

// The order is relaxed, so that this hides no race from ThreadSanitizer.
void WorkerLock::EnterAlone() {
  const std::thread::id self = std::this_thread::get_id();
  std::thread::id inside;
  is_outermost_ = worker_.caller.compare_exchange_strong(inside, self, std::memory_order_relaxed);
  if (!is_outermost_ && inside != self) {
    std::fprintf(stderr,
                 "towline: two threads are using worker %s or its handles at once. Create it with "
                 "WorkerOptions::shared, or leave the call to its own thread with Worker::Post.\n",
                 worker_.log.worker_name().c_str());
    std::abort();
  }
  worker_.Retain();
}

void WorkerLock::LeaveAlone() {
  if (is_outermost_) worker_.caller.store({}, std::memory_order_relaxed);
  worker_.Release();
}

}  // namespace towline::core
