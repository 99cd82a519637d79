#pragma once

#include <memory>
#include <new>

#include "absl/functional/any_invocable.h"

namespace towline::cuda {

// Unmapping, unpinning and loading code wait, as cudaFree does, for all work that the application
// has queued on the GPU. In a worker that would stall every endpoint, and for good if a kernel
// waits for one of them. So such calls are made here, in order, by a thread that starts with the
// first.
class BlockingCalls {
 public:
  // `kept` lasts until the last call has returned.
  explicit BlockingCalls(std::shared_ptr<const void> kept);
  BlockingCalls(const BlockingCalls&) = delete;
  BlockingCalls& operator=(const BlockingCalls&) = delete;
  // If Await fails, the thread finishes by itself.
  ~BlockingCalls();

  // With no memory or thread to be had, it makes the call itself.
  template <typename Call>
  void Post(const Call& call) noexcept {
    try {
      if (TryPost(call)) return;
    } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch)
    }
    call();
  }

  // Waits for the calls so far. Returns false once one of them has taken a second.
  bool Await();

 private:
  struct State;

  bool TryPost(absl::AnyInvocable<void()> call);

  const std::shared_ptr<State> state_;
};

}  // namespace towline::cuda
