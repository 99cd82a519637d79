#include "core/protocol/operation.h"

#include "absl/cleanup/cleanup.h"
#include "core/base/format.h"
#include "core/endpoint/channel.h"

namespace towline::core {

std::string OperationInfo::ToString() const {
  std::string text = Formatted("op=%s", kind);
  if (match) AppendFormatted(&text, " tag=%#x", match->tag & match->mask);
  if (match && match->mask != ~Tag{0}) AppendFormatted(&text, " mask=%#x", match->mask);
  if (length) AppendFormatted(&text, " length=%d", *length);
  return text;
}

Status Operation::Interruption(Code why) const {
  const OperationInfo info = Describe();
  const Status cause =
      why == Code::kDeadline
          ? Status(why, Formatted("%s was waiting for %s", info.ToString(), info.awaits))
          : Status(why);
  return info.channel == nullptr ? cause : info.channel->Attribute(cause);
}

void Operation::LogFailure(const Status& status) const {
  context_.log.Compose(LogLevel::kDebug, [&] {
    const OperationInfo info = Describe();
    std::string text = Formatted("%s failed: %s", info.ToString(), status.ToString());
    if (info.channel == nullptr) return text;
    return Formatted("endpoint=%d %s", static_cast<std::uint64_t>(info.channel->id()), text);
  });
}

Operation& Operation::Completed(Context& context, Status status) {
  if (!status.ok()) {
    context.log(LogLevel::kDebug, "op=call failed: %s", absl::FormatStreamed(status));
  }
  return context.pool.New<CompletedOperation>(context, Completion{std::move(status)});
}

void Operation::SetCallback(Callback<const Completion&> callback) {
  // The old one dies with this call, once our state is whole: it may own handles.
  std::swap(callback_, callback);
  if (!done_) return;
  if (!callback_) {
    TaskQueue::Remove(*this);
  } else if (!TaskQueue::Linked(*this)) {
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
  context_.CallApplication([&] { callback(completion_); });
}

void Operation::Discard() {
  AddHandle();
  SetCallback({});
  DropHandle();
}

}  // namespace towline::core
