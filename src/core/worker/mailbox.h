#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "core/base/event_loop.h"
#include "core/base/task.h"
#include "core/protocol/context.h"
#include "towline/callback.h"

namespace towline::core {

// The only part of a worker that needs no lock of the caller's. As a task, it runs what they have
// posted.
class Mailbox final : public Task {
 public:
  explicit Mailbox(Context& context) : context_(context) {}

  // Attach null before destroying the loop: a thread whose task has run may still be in Post.
  void Attach(EventLoop* loop) {
    const std::lock_guard lock(mutex_);
    loop_ = loop;
  }

  void Post(Callback<> task) {
    const std::lock_guard lock(mutex_);
    if (loop_ == nullptr) return;
    incoming_.push_back(std::move(task));
    has_mail_ = true;
    loop_->Interrupt();
  }

  void Wake() {
    const std::lock_guard lock(mutex_);
    if (loop_ == nullptr) return;
    woken_ = true;
    loop_->Interrupt();
  }

  bool has_mail() const { return has_mail_ || has_rest_; }
  bool woken() const { return woken_; }
  bool TakeWake() { return woken_ && woken_.exchange(false); }

  void Run() override {
    if (!has_rest_) Collect();
    if (batch_.empty()) return;
    Callback<> task = std::move(batch_[next_++]);
    // The rest of the batch is for this round too, but a wait may end between any two.
    has_rest_ = next_ < batch_.size();
    if (has_rest_) context_.tasks.PushFront(*this);
    context_.CallApplication([&task] { task(); });
  }

  void Discard() override {
    Collect();
    batch_.clear();
  }

 private:
  // Replaces the batch with what has come in.
  void Collect() {
    batch_.clear();
    next_ = 0;
    has_rest_ = false;
    const std::lock_guard lock(mutex_);
    std::swap(batch_, incoming_);
    has_mail_ = false;
  }

  Context& context_;
  std::mutex mutex_;
  EventLoop* loop_ = nullptr;
  std::vector<Callback<>> incoming_;
  std::atomic<bool> has_mail_ = false;
  std::atomic<bool> woken_ = false;

  // The worker's own.
  std::vector<Callback<>> batch_;
  std::size_t next_ = 0;
  bool has_rest_ = false;  // Of the batch. Each round of progress asks.
};

}  // namespace towline::core
