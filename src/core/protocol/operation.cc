#include "core/protocol/operation.h"

#include "absl/cleanup/cleanup.h"

namespace towline::core {
namespace {

class FinishedOperation final : public Operation {
 public:
  explicit FinishedOperation(Context& context) : Operation(context) {}

 private:
  void Interrupt(Code) override {}
  void Recycle() override { context().pool.Delete(*this); }
};

}  // namespace

Operation& Operation::Completed(Context& context, Status status) {
  Operation& operation = context.pool.New<FinishedOperation>(context);
  operation.Complete(std::move(status));
  return operation;
}

void Operation::SetCallback(Callback<const Completion&> callback) {
  // The old one dies with this call, once our state is whole: it may own handles.
  std::swap(callback_, callback);
  if (!callback_) {
    TaskQueue::Remove(*this);
  } else if (done_ && !TaskQueue::Linked(*this)) {
    context_.tasks.PushBack(*this);
  }
}

void Operation::SetTimeout(Duration timeout) {
  if (done_) return;
  timeout_.emplace(context_.timers, [this] { Interrupt(Code::kDeadline); }).Start(timeout);
}

void Operation::Run() {
  AddHandle();
  const absl::Cleanup release = [this] { DropHandle(); };
  Callback<const Completion&> callback = std::move(callback_);
  callback(completion_);
}

void Operation::Discard() {
  AddHandle();
  SetCallback({});
  DropHandle();
}

}  // namespace towline::core
