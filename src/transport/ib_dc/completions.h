#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/base/event_loop.h"
#include "transport/ib_common/completion_queue.h"

namespace towline::dc {

// A completion queue that the sideline can empty for a worker that computes. It needs to, to see
// that an initiator has finished, and before it resets a target, which discards what was not
// polled.
class Completions {
 public:
  Completions(std::unique_ptr<ib::CompletionQueue> queue, core::EventLoop& loop)
      : queue_(std::move(queue)), loop_(loop) {
    rescued_.reserve(queue_->size());  // Rescue must not fail while it holds the lock.
  }

  // The worker's side. Whatever takes completions off the device must be done within Locked.
  ib::CompletionQueue& queue() const { return *queue_; }
  auto Locked(const auto& action) {
    while (locked_.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
    const absl::Cleanup unlock = [this] { locked_.clear(std::memory_order_release); };
    if (!rescued_.empty()) [[unlikely]] {
      queue_->Append(rescued_);
      rescued_.clear();
    }
    return action(*queue_);
  }
  void GatherAll() { Locked(std::mem_fn(&ib::CompletionQueue::GatherAll)); }

  // The sideline's side. It visits all that the worker has yet to take. Returns false, having done
  // nothing, if the worker is polling just now.
  [[nodiscard]] bool Rescue(const auto& visit) {
    if (locked_.test_and_set(std::memory_order_acquire)) return false;
    std::array<ibv_wc, 32> batch;
    for (int count = 0; (count = ibv_poll_cq(queue_->get(), batch.size(), batch.data())) > 0;) {
      rescued_.insert(rescued_.end(), batch.begin(), batch.begin() + count);
    }
    for (const ibv_wc& completion : rescued_) visit(completion);
    const bool any = !rescued_.empty();
    locked_.clear(std::memory_order_release);
    if (any) loop_.Interrupt();
    return true;
  }

 private:
  const std::unique_ptr<ib::CompletionQueue> queue_;
  core::EventLoop& loop_;
  std::atomic_flag locked_;
  std::vector<ibv_wc> rescued_;
};

}  // namespace towline::dc
