#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/task.h"
#include "core/base/timer.h"
#include "core/protocol/context.h"
#include "towline/callback.h"
#include "towline/request.h"

namespace towline::core {

class Channel;

// As OperationInfo::awaits.
inline constexpr std::string_view kAwaitsStream = "the work before it on its CUDA stream";

// Describes an operation, for snapshots, the log and the message of a timeout.
struct OperationInfo {
  // As "op=send tag=0x2a length=3".
  std::string ToString() const;

  std::string_view kind;
  const Channel* channel = nullptr;  // Null if it names no peer.
  std::optional<TagMatch> match{};
  std::optional<std::uint64_t> length{};
  std::string_view awaits{};  // While it is pending.
};

// What a Request refers to, unless its call succeeded at once. It starts with one handle, and
// returns to the pool once it has completed, its callback has run and no handle is left.
class Operation : public Task {
 public:
  // For a call that is refused, or has nothing to wait for.
  static Operation& Completed(Context& context, Status status);

  Context& context() const { return context_; }
  const bool& done() const { return done_; }
  bool has_callback() const { return static_cast<bool>(callback_); }
  // Nobody is left to see how it ends.
  bool dropped() const { return handles_ == 0 && !callback_; }
  const Completion& completion() const { return completion_; }
  // Of a pending one: whether cancelling it could cost a message, or show at the peer.
  virtual bool has_begun() const { return true; }
  // Whether it waits for nothing but a lane to write what it has taken.
  virtual bool in_batch() const { return false; }

  virtual OperationInfo Describe() const = 0;
  // For a worker that stops, once its endpoints have ended. It must need no memory.
  virtual void OnWorkerStopped(const Status& cause) {
    CompleteQuietly(cause.WithDelivery(Delivery::kUnknown));
  }
  // The status with which Interrupt fails it. That of a timeout says what it was waiting for.
  Status Interruption(Code why) const;

  // Runs `start`, which sets a new operation going. The caller gets its handle even if memory runs
  // out half way, when the operation may be in some queue already.
  template <typename Start>
  [[gnu::always_inline]] Operation& Launch(Start start) {
    try {
      start();
    } catch (const std::bad_alloc&) {
      context_.OnOutOfMemory();
    }
    return *this;
  }

  void AddHandle() { ++handles_; }
  void DropHandle() {
    --handles_;
    if (dropped()) done_ ? Recycle() : Interrupt(Code::kCancelled);
  }

  void SetCallback(Callback<const Completion&> callback);
  virtual void SetTimeout(Duration timeout);
  void Cancel(Code why) {
    if (!done_) Interrupt(why);
  }

  // The operation must have left every queue and lane, and may be gone when this returns.
  void Complete() {
    done_ = true;
    ++context_.completed_operations;
    timeout_.reset();
    if (callback_) return context_.tasks.PushBack(*this);
    TaskQueue::Remove(*this);
    if (handles_ == 0) Recycle();
  }
  void Complete(Status status) {
    if (!status.ok() && context_.log.enabled(LogLevel::kDebug)) LogFailure(status);
    CompleteQuietly(std::move(status));
  }
  // The same without the log, which would look at its endpoint. That may be gone.
  void CompleteQuietly(Status status) {
    completion_.status = std::move(status);
    Complete();
  }

 protected:
  explicit Operation(Context& context) : context_(context) {
    ++context.started_operations;
    context.pending.PushBack(*this);
  }
  ~Operation() {
    if (!done_) [[unlikely]] {  // A derived class's constructor has run out of memory.
      --context_.started_operations;
    }
  }

  Completion completion_{};

 private:
  // Completes now, without waiting for the peer (G2). `why` is kCancelled or kDeadline.
  virtual void Interrupt(Code why) = 0;
  virtual void Recycle() = 0;

  void LogFailure(const Status& status) const;
  void Run() final;
  void Discard() final;

  Context& context_;
  std::uint32_t handles_ = 1;
  bool done_ = false;
  Callback<const Completion&> callback_;
  std::optional<Timer> timeout_;
};

// An operation that had its outcome from the start.
class CompletedOperation final : public Operation {
 public:
  CompletedOperation(Context& context, Completion completion) : Operation(context) {
    completion_ = std::move(completion);
    Complete();
  }

 private:
  OperationInfo Describe() const override { return {.kind = "call"}; }
  void Interrupt(Code) override {}
  void Recycle() override { context().pool.Delete(*this); }
};

}  // namespace towline::core
