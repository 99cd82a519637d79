#include "core/protocol/receive.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/format.h"
#include "core/protocol/inbound_transfer.h"
#include "core/protocol/receiver.h"

namespace towline::core {

void ReceiveOperation::Interrupt(Code why) {
  if (receiver != nullptr) return Fail(Interruption(why));
  Status cause = Interruption(why);
  if (why == Code::kDeadline) {
    cause = Status(why, Formatted("%s; %s", cause.message(), DescribeUnreceived()));
    if (source != nullptr) cause = source->channel().Attribute(cause);
  }
  Fail(cause);
}

void ReceiveOperation::Fail(const Status& cause) {
  if (receiver != nullptr) return receiver->Interrupt(*this, cause);
  Unpost();
  Complete(cause);
}

// A message that is whole outlasts its endpoint, and may still be on its way to a GPU.
void ReceiveOperation::OnWorkerStopped(const Status& cause) {
  if (gpu == nullptr || transfer == nullptr) return Operation::OnWorkerStopped(cause);
  receiver->DropWithReceive(transfer->message(), cause);
}

OperationInfo ReceiveOperation::Describe() const {
  const Receiver* peer = receiver != nullptr ? receiver : source;
  OperationInfo info{.kind = claims() ? "claim" : "receive",
                     .channel = peer == nullptr ? nullptr : &peer->channel(),
                     .match = filter.match,
                     .awaits = "the rest of its message"};
  if (receiver != nullptr) {
    info.length = length();
  } else if (source == nullptr) {
    info.awaits = "a message from any peer";
  } else {
    info.awaits = source->channel().open() ? "a message" : "the connection";
  }
  if (receiver != nullptr && gpu != nullptr && gpu->awaits_stream()) info.awaits = kAwaitsStream;
  return info;
}

// A wrong tag or source is the usual reason why a receive waits in vain.
std::string ReceiveOperation::DescribeUnreceived() const {
  constexpr std::size_t kShown = 3;
  std::vector<UnexpectedEntry*> oldest = context().unexpected.Oldest(kShown);
  if (source != nullptr) {
    UnexpectedEntry* own = context().unexpected.Find({.source = filter.source});
    if (own != nullptr && std::ranges::count(oldest, own) == 0) oldest.back() = own;
  }
  if (oldest.empty()) return "no other is unreceived";
  return "unreceived instead: " +
         absl::StrJoin(oldest, ", ", [](std::string* out, UnexpectedEntry* entry) {
           const auto& message = static_cast<const UnexpectedMessage&>(*entry);
           AppendFormatted(out, "tag=%#x length=%d from %s", message.tag, message.header.length,
                           message.receiver.channel().peer_name());
         });
}

}  // namespace towline::core
