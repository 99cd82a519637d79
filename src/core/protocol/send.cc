#include "core/protocol/send.h"

#include <algorithm>

#include "core/protocol/sender.h"

namespace towline::core {
namespace {

BufferList<Bytes> ListPieces(BlockPool& pool, Bytes descriptor, std::span<const Bytes> data) {
  if (descriptor.empty()) return {pool, data};
  PooledArray<Bytes> pieces(pool, 1 + data.size());
  pieces.span().front() = descriptor;
  std::ranges::copy(data, pieces.span().begin() + 1);
  return BufferList<Bytes>(std::move(pieces));
}

}  // namespace

SendOperation::SendOperation(Context& context, Sender& sender, Channel& channel,
                             const OutgoingMessage& message)
    : Operation(context),
      sender(sender),
      channel(channel),
      header(message.header),
      descriptor(context.pool, header.descriptor_bytes()),
      pieces(ListPieces(context.pool, descriptor.span(), message.data)) {
  message.WriteDescriptor(descriptor.span().data());
}

void SendOperation::OnSent() {
  // Tested here, or one load of the count and the stage would stall on the store of the count.
  if (--frames_in_lane == 0) sender.FinishIfSent(*this);
}

void SendOperation::Interrupt(Code why) { sender.Withdraw(*this, Interruption(why)); }

OperationInfo SendOperation::Describe() const {
  std::string_view awaits = "the link to take its data";
  if (!channel.open()) {
    awaits = "the connection";
  } else if (notifies == nullptr && sender.IsFenced(header.id)) {
    awaits = kAwaitsFence;
  } else if (gpu != nullptr && gpu->awaits_stream()) {
    awaits = kAwaitsStream;
  } else if (stage == Stage::kWaiting && channel.credit().waiting()) {
    awaits = "credit or a receive: unreceived messages fill its share of the peer's budget";
  } else if (stage == Stage::kAwaitingCts || (stage == Stage::kSent && header.awaits_answer())) {
    awaits = header.answered_on_arrival() ? "the peer's progress" : "the peer to receive it";
  }
  return {header.active() ? "active_send" : "send", &channel, header.tag, header.length, awaits};
}

}  // namespace towline::core
