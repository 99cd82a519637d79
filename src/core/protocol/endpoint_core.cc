#include "core/protocol/endpoint_core.h"

#include "absl/cleanup/cleanup.h"

namespace towline::core {

EndpointCore::EndpointCore(Context& context, Registry& registry, EndpointId id, WorkerId peer,
                           std::string peer_name)
    : context_(context),
      registry_(registry),
      receiver_(context, channel_, *this, id),
      channel_(context, context, context.budget, *this, dispatcher_, id, peer,
               std::move(peer_name)) {}

void EndpointCore::OnSendable() {
  messages_first_ = !messages_first_;  // Neither may keep the lane to itself.
  if (messages_first_) sender_.OnSendable();
  if (one_sided_ != nullptr) one_sided_->OnSendable();
  if (!messages_first_) sender_.OnSendable();
}

void EndpointCore::OnDeviceLost(const Path& path) {
  if (one_sided_ != nullptr) one_sided_->OnDeviceLost(path);
}

void EndpointCore::DropHandle() {
  if (--handles_ != 0) return;
  const Callback<const Status&> dropped = std::move(end_handler_);
  if (channel_.ended()) {
    DropOrphanedMessages();
    return;
  }
  const CloseHandshake::Direction& peer = channel_.close().inbound();
  if (sender_.close_awaited() || (peer.closing && peer.confirmed)) return;
  channel_.Abort({Code::kAborted, "the endpoint's last handle was dropped"});
}

void EndpointCore::StopSending() {
  const bool by_peer = channel_.status().code() != Code::kClosed;
  sender_.Shutdown(by_peer ? channel_.Attribute({Code::kPeerClosed, "the peer closed the endpoint"})
                           : channel_.status());
}

// With no handle left, only messages that we have confirmed to the peer must stay receivable (G1).
void EndpointCore::DropOrphanedMessages() {
  if (handles_ != 0) return;
  receiver_.DiscardUnconfirmed();
  if (receiver_.holds_messages() && context_.budget.leftover > context_.budget.total / 2) {
    channel_.Log(LogLevel::kWarning,
                 "op=close ended with messages that nobody has received, and such messages fill "
                 "half of TOWLINE_UNEXPECTED_BUDGET; receive them, or drop them with Discard");
  }
}

Operation& EndpointCore::CloseSend() {
  sender_.Shutdown(channel_.Attribute({Code::kClosed, "sending was shut down"}));
  return sender_.Flush();
}

Operation& EndpointCore::Close() {
  Operation& close = sender_.AwaitClose();
  if (channel_.ended()) return close;
  return close.Launch([&] {
    close.SetTimeout(context_.settings.close_timeout);
    channel_.BeginClosing();
    receiver_.RefuseUnmatched();
    StopSending();
  });
}

void EndpointCore::Abort(const Status& cause) {
  channel_.Abort(cause);
  receiver_.DiscardAll(cause);
}

void EndpointCore::Terminate(const Status& cause, bool tell_peer) noexcept {
  try {
    if (tell_peer) channel_.Abort(cause);
  } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): the peer then sees a loss.
  }
  channel_.Fail(cause);
  receiver_.DiscardAll(cause);
}

void EndpointCore::SetEndHandler(Callback<const Status&> handler) {
  std::swap(end_handler_, handler);
  if (channel_.ended()) QueueEndHandler();
}

void EndpointCore::OnEnded() {
  const Ref keep_alive(*this);
  if (one_sided_ != nullptr) one_sided_->OnChannelEnded();
  receiver_.OnChannelEnded();
  sender_.OnChannelEnded();
  DropOrphanedMessages();
  // It comes after the callbacks of the operations that have just failed (G5). The queue's
  // reference also keeps this object alive until the calls that led here have returned.
  QueueEndHandler();
  registry_.OnEndpointEnded(*this);
}

void EndpointCore::QueueEndHandler() {
  if (TaskQueue::Linked(*this)) return;
  Retain();
  context_.tasks.PushBack(*this);
}

void EndpointCore::Run() {
  const absl::Cleanup release = [this] { Release(); };
  Callback<const Status&> handler = std::move(end_handler_);
  context_.CallApplication([&] { handler(channel_.status()); });
}

void EndpointCore::Discard() {
  end_handler_ = {};
  Release();
}

}  // namespace towline::core
