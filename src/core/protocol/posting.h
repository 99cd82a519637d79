// The application's calls on messages: each starts with a look at the worker's unexpected ones.
//
// In all of them `source` is null for any, and they fail with its final status once it can send no
// match. Those that take an Envelope return null if they have succeeded already, and then set it.
#pragma once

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

// Matches a new receive with `message`, or if that is null, posts it.
[[gnu::always_inline]] inline void MatchOrPost(Context& context, ReceiveOperation& receive,
                                               UnexpectedMessage* message) {
  Receiver* const source = receive.source;
  if (message != nullptr) return message->receiver.Deliver(*message, receive);
  if (source != nullptr && source->exhausted()) return source->FailUnmatched(receive);
  context.posted.Add(receive);
  if (source != nullptr) source->AddDirected(receive);
  if (!context.lookaheads.empty()) [[unlikely]] {
    LookAhead(receive);
  }
}

[[gnu::always_inline]] inline Operation* PostReceive(Context& context, Receiver* source,
                                                     TagMatch match, MutableBytes buffer,
                                                     Envelope& received) {
  const Filter filter = FilterOf(source, match);
  auto* message = static_cast<UnexpectedMessage*>(context.unexpected.Find(filter));
  if (message == nullptr) {
    if (source != nullptr && source->ReceiveFromLane(filter, buffer, received)) return nullptr;
  } else if (message->IsReadyFor(buffer.size())) {
    received = message->receiver.CopyOut(*message, Scatter(buffer));
    return nullptr;
  }
  auto& receive = context.pool.New<ReceiveOperation>(context, filter, source, buffer);
  return &receive.Launch([&] { MatchOrPost(context, receive, message); });
}
Operation& PostReceive(Context& context, Receiver* source, TagMatch match,
                       std::span<const MutableBytes> buffers);
Operation& PostClaim(Context& context, Receiver* source, TagMatch match, Claim claim);
Result<UnexpectedMessage*> Probe(Context& context, const Receiver* source, TagMatch match);
// Returns how many messages there were.
std::uint64_t DiscardMatching(Context& context, const Receiver* source, TagMatch match);

// For a claimed message. In the second, the buffers pair up with an active message's segments.
Operation* ReceiveClaimed(UnexpectedMessage& message, MutableBytes buffer, Envelope& received);
Operation& ReceiveClaimed(UnexpectedMessage& message, std::span<const MutableBytes> buffers);

}  // namespace towline::core
