#pragma once

#include <memory>

#include "absl/functional/any_invocable.h"
#include "core/base/intrusive_list.h"

namespace towline::core {

// Something that calls the application. The library never does so directly: it queues a task, and
// Progress runs it when no library code is on the stack. That is why a callback may call anything.
class Task : public ListLink<Task> {
 public:
  // Exactly one of these follows each time the task is queued, unless it leaves the queue.
  virtual void Run() = 0;
  // The worker is being destroyed: let go of everything, and call nobody.
  virtual void Discard() = 0;

 protected:
  ~Task() = default;
};

using TaskQueue = IntrusiveList<Task, Task>;

// A handler that is called many times. Copy it before each call: it may remove itself.
template <typename Argument>
using SharedHandler = std::shared_ptr<absl::AnyInvocable<void(Argument)>>;

}  // namespace towline::core
