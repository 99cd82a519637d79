#pragma once

#include <cstdint>
#include <string>

#include "core/base/cursor.h"
#include "core/protocol/operation.h"
#include "core/protocol/unexpected_message.h"

namespace towline {
class Message;
}

namespace towline::core {

class InboundTransfer;

// A claim matches a message without receiving it. This is the Message handle that gets it.
struct Claim {
  Message* handle = nullptr;
  void (*hand_over)(UnexpectedMessage& message, Message& handle) = nullptr;
};

// A receive or claim that could not succeed within the application's call.
class ReceiveOperation final : public Operation, public PostedEntry, public ListLink<Receiver> {
 public:
  // `destination` is one buffer or a list of them.
  template <typename Destination>
  [[gnu::always_inline]] ReceiveOperation(Context& context, const Filter& filter, Receiver* source,
                                          Destination destination)
      : Operation(context),
        PostedEntry(filter),
        buffers(context.pool, destination),
        source(source) {}

  // Takes it out of matching, if it was posted.
  void Unpost() {
    context().posted.Remove(*this);
    ListLink<Receiver>::Unlink();
  }

  // Commits it to one message of `owner`'s.
  void Bind(Receiver& owner, const Envelope& message) {
    receiver = &owner;
    completion_.envelope = message;
  }
  void Unbind() { completion_.envelope = {}; }

  bool has_begun() const override { return receiver != nullptr; }
  bool claims() const { return claim.handle != nullptr; }
  std::uint64_t length() const { return completion_.envelope.length; }
  std::size_t capacity() const { return buffers.all().size(); }

  BufferList<MutableBytes> buffers;
  Claim claim;                          // If set, it stands in for the buffers.
  Receiver* source;                     // The one that it names, if any.
  Receiver* receiver = nullptr;         // Set once it is matched.
  InboundTransfer* transfer = nullptr;  // Set if that message is a rendezvous.

 private:
  OperationInfo Describe() const override;
  std::string DescribeUnreceived() const;
  void Interrupt(Code why) override;
  void Recycle() override { context().pool.Delete(*this); }
};

}  // namespace towline::core
