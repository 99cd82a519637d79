#pragma once

#include <pthread.h>

#include <optional>

#include "absl/functional/any_invocable.h"
#include "towline/status.h"

namespace towline::core {

// A thread of the library's own. It takes none of the application's signals (G8).
class Thread {
 public:
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { Join(); }

  // Not while it is started. `name` has up to 15 characters. A `cpu` that it cannot run on is
  // EINVAL.
  Status Start(const char* name, absl::AnyInvocable<void()> body, std::optional<int> cpu = {});
  bool started() const { return thread_.has_value(); }
  // Does nothing unless it has started.
  void Join();
  // It goes on by itself, and may then destroy this.
  void Detach();

 private:
  absl::AnyInvocable<void()> body_;
  std::optional<pthread_t> thread_;
};

}  // namespace towline::core
