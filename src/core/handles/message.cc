#include "core/handles/buffer_calls.h"
#include "core/handles/handles.h"

namespace towline {
namespace {

[[gnu::always_inline]] inline Request ReceiveInto(core::UnexpectedMessage& message,
                                                  MutableBytes buffer, const ReceiveOptions&) {
  return core::Handles::StartLocked(message.receiver.context(), [&](Envelope& received) {
    return core::ReceiveClaimed(message, buffer, received);
  });
}

[[gnu::noinline]] Request ReceiveIntoGpu(core::UnexpectedMessage& message, MutableBytes buffer,
                                         const ReceiveOptions& options) {
  return core::StartOnGpu(
      message.receiver.context(), std::array{buffer}, options,
      [&](core::GpuBuffers& gpu) -> auto& { return core::DeliverClaimed(message, buffer, &gpu); });
}

Request ReceiveIntoList(core::UnexpectedMessage& message, std::span<const MutableBytes> buffers,
                        const ReceiveOptions&) {
  return core::Handles::StartLocked(
      message.receiver.context(), [&] { return &core::ReceiveClaimed(message, buffers, nullptr); });
}

Request ReceiveIntoGpuList(core::UnexpectedMessage& message, std::span<const MutableBytes> buffers,
                           const ReceiveOptions& options) {
  return core::StartOnGpu(
      message.receiver.context(), buffers, options,
      [&](core::GpuBuffers& gpu) -> auto& { return core::ReceiveClaimed(message, buffers, &gpu); });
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

Request Message::Receive(MutableBytes buffer, const ReceiveOptions& options) {
  if (!message_) return {};
  return core::WithBuffers<ReceiveInto, ReceiveIntoGpu>::Call(*message_, buffer, options);
}

void Message::PutBack() {
  if (!message_) return;
  core::Context& context = message_->receiver.context();
  const core::WorkerLock lock(context);
  const core::Handle<core::Context> worker(&context);  // It takes over the handle's reference.
  core::UnexpectedMessage& message = *message_.release();
  core::Guarded(context, [&message] { message.receiver.PutBack(message); });
}

Request Message::Receive(std::span<const MutableBytes> buffers, const ReceiveOptions& options) {
  if (!message_) return {};
  return core::WithBuffers<ReceiveIntoList, ReceiveIntoGpuList>::Call(*message_, buffers, options);
}

}  // namespace towline
