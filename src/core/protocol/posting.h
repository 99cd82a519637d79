// The application's calls on messages: each starts with a look at the worker's unexpected ones.
//
// In all of them `source` is null for any, and they fail with its final status once it can send no
// match. Those that take an Envelope return null if they have succeeded already, and then set it.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/protocol/receive.h"
#include "core/protocol/receiver.h"

namespace towline::core {

inline Filter FilterOf(const Receiver* source, TagMatch match) {
  return {match, source == nullptr ? EndpointId::kNone : source->source()};
}

// Tells senders that lack credit of a receive that has just been posted.
void LookAhead(const ReceiveOperation& receive);

[[gnu::always_inline]] inline void Enqueue(Context& context, Receiver* source,
                                           ReceiveOperation& receive) {
  if (source != nullptr && source->exhausted()) return source->FailUnmatched(receive);
  context.posted.Add(receive);
  if (source != nullptr) source->AddDirected(receive);
  if (!context.lookaheads.empty()) [[unlikely]] {
    LookAhead(receive);
  }
}

// `gpu` is null if the buffers are GpuBuffers::is_plain, and is otherwise moved from.
Operation& PostReceive(Context& context, Receiver* source, TagMatch match,
                       std::span<const MutableBytes> buffers, GpuBuffers* gpu = nullptr);
// For a receive that no unexpected message matches.
[[gnu::always_inline]] inline Operation& PostUnmatched(Context& context, Receiver* source,
                                                       const Filter& filter, MutableBytes buffer) {
  auto& receive = context.pool.New<ReceiveOperation>(context, filter, source, buffer);
  return receive.Launch([&]()
                            __attribute__((always_inline)) { Enqueue(context, source, receive); });
}

[[gnu::always_inline]] inline Operation* PostReceive(Context& context, Receiver* source,
                                                     TagMatch match, MutableBytes buffer,
                                                     Envelope& received) {
  const Filter filter = FilterOf(source, match);
  auto* message = static_cast<UnexpectedMessage*>(context.unexpected.Find(filter));
  if (message == nullptr) {
    if (source != nullptr && source->ReceiveFromLane(match, buffer, received)) return nullptr;
    return &PostUnmatched(context, source, filter, buffer);
  }
  if (!message->IsReadyFor(buffer.size())) {
    const std::array buffers{buffer};
    return &PostReceive(context, source, match, buffers);
  }
  message->receiver.CopyOut(*message, buffer.data(), received);
  return nullptr;
}
Operation& PostClaim(Context& context, Receiver* source, TagMatch match, Message& claimant);
Result<UnexpectedMessage*> Probe(Context& context, const Receiver* source, TagMatch match);
// Returns how many messages there were.
std::uint64_t DiscardMatching(Context& context, const Receiver* source, TagMatch match);

// For a claimed message. A list of buffers pairs up with an active message's segments.
Operation& DeliverClaimed(UnexpectedMessage& message, MutableBytes buffer,
                          GpuBuffers* gpu = nullptr);
inline Operation* ReceiveClaimed(UnexpectedMessage& message, MutableBytes buffer,
                                 Envelope& received) {
  if (!message.fate.ok() || !message.IsReadyFor(buffer.size())) {
    return &DeliverClaimed(message, buffer);
  }
  message.receiver.CopyOut(message, buffer.data(), received);
  return nullptr;
}
Operation& ReceiveClaimed(UnexpectedMessage& message, std::span<const MutableBytes> buffers,
                          GpuBuffers* gpu);

}  // namespace towline::core
