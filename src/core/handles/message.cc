#include "core/handles/handles.h"

namespace towline {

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
  return core::Handles::Start(message_->receiver.context(), [this, buffer](Envelope& received) {
    return core::ReceiveClaimed(*message_, buffer, received);
  });
}

Request Message::Receive(std::span<const MutableBytes> buffers) {
  if (!message_) return {};
  return core::Handles::Start(message_->receiver.context(),
                              [&] { return &core::ReceiveClaimed(*message_, buffers); });
}

}  // namespace towline
