#pragma once

#include <cstdint>
#include <span>

#include "core/base/ref.h"
#include "core/base/task.h"
#include "core/endpoint/frames.h"
#include "core/protocol/context.h"

namespace towline::core {

class InboundTransfer;
class Receiver;

// A message that could not go straight into a posted receive: none matched, it is an active
// message, or it needs an answer. So every RTS is one, even if its receive is posted. It occupies
// its credit until it is destroyed. A Message handle owns one. As a task, it is an active message
// on the way to its handler.
class UnexpectedMessage final : public Task, public UnexpectedEntry, public ListLink<Receiver> {
 public:
  enum class Place : std::uint8_t {
    kNowhere,          // Its frame is still coming in, or it is between two of the others.
    kUnexpectedQueue,  // In the worker's, where receives find it.
    kLookahead,        // It came out of turn, and waits in its endpoint's Lookahead.
    kMatched,          // Its data is on the way to a receive, whose cancelling would put it back.
    kTaskQueue,        // On the way to its handler.
    kUnhandled,        // Waiting for a handler to be set.
    kClaimed,          // Owned by a Message handle.
    kReleased,         // Its data is on the way to a receive, and its handle is gone.
  };

  [[gnu::always_inline]] UnexpectedMessage(Receiver& receiver, RefCounted& endpoint,
                                           BlockPool& pool, const MessageHeader& header)
      : receiver(receiver),
        // Field by field: a copy of the whole would stall on the stores that have just filled it.
        header{header.flags,  header.immediate, header.tag,          header.id,
               header.length, header.segments,  header.header_bytes, header.query},
        payload(pool, header.payload_bytes()),
        endpoint_(endpoint) {}

  // Turns the segments' sizes to host order. Returns whether they add up to the length.
  [[nodiscard]] bool DecodeSizes() const {
    std::uint64_t missing = header.length;
    for (std::uint64_t& size : sizes()) {
      size = Load<std::uint64_t>(reinterpret_cast<const std::byte*>(&size));
      if (size > missing) return false;
      missing -= size;
    }
    return missing == 0;
  }

  // Whether all its data is here, and fits a buffer of that size.
  bool IsReadyFor(std::size_t capacity) const {
    return !header.rendezvous() && header.length <= capacity && transfer == nullptr;
  }
  // Whether its data is on the way to a receive.
  bool being_received() const;

  std::span<std::uint64_t> sizes() const {
    return {reinterpret_cast<std::uint64_t*>(payload.span().data()), header.segments};
  }
  Bytes user_header() const {
    return payload.span().subspan(header.sizes_bytes(), header.header_bytes);
  }
  Bytes data() const { return payload.span().subspan(header.descriptor_bytes()); }

  // For its destroyer, who is part of that endpoint.
  Ref<RefCounted> TakeEndpoint() { return std::move(endpoint_); }

  Receiver& receiver;
  MessageHeader header;
  const PooledArray<std::byte> payload;
  Place place = Place::kNowhere;
  // Of a rendezvous, once a receive has matched it. Of any other, while it is copied to a GPU.
  InboundTransfer* transfer = nullptr;
  Status fate;  // Why it can no longer be received.

 private:
  void Run() override;
  void Discard() override;

  Ref<RefCounted> endpoint_;  // Messages can be received after their endpoint has ended.
};

static_assert(sizeof(UnexpectedMessage) <= kMessageOverhead,
              "a credit must cover the memory it stands for");

}  // namespace towline::core
