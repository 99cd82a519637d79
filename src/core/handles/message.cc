#include "core/handles/handles.h"

namespace towline {
namespace {

[[gnu::always_inline]] inline Request ReceiveInto(core::UnexpectedMessage& message,
                                                  MutableBytes buffer) {
  return core::Handles::StartLocked(message.receiver.context(), [&](Envelope& received) {
    return core::ReceiveClaimed(message, buffer, received);
  });
}

}  // namespace

Envelope Message::envelope() const {
  if (!message_) return {};
  return core::Inspect(message_->receiver.context(),
                       [this] { return message_->receiver.EnvelopeOf(message_->header); });
}

Bytes Message::header() const { return message_ ? message_->user_header() : Bytes{}; }

std::span<const std::uint64_t> Message::segment_sizes() const {
  return message_ ? message_->sizes() : std::span<std::uint64_t>{};
}

Request Message::Receive(MutableBytes buffer) {
  if (!message_) return {};
  return core::WithLock<ReceiveInto>::Call(*message_, buffer);
}

void Message::PutBack() {
  if (!message_) return;
  core::Context& context = message_->receiver.context();
  const core::WorkerLock lock(context);
  const core::Handle<core::Context> worker(&context);  // It takes over the handle's reference.
  core::UnexpectedMessage& message = *message_.release();
  core::Guarded(context, [&message] { message.receiver.PutBack(message); });
}

Request Message::Receive(std::span<const MutableBytes> buffers) {
  if (!message_) return {};
  return core::Handles::Start(message_->receiver.context(),
                              [&] { return &core::ReceiveClaimed(*message_, buffers); });
}

}  // namespace towline
