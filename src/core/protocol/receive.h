#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/base/cursor.h"
#include "core/protocol/gpu_receive.h"
#include "core/protocol/operation.h"
#include "core/protocol/unexpected_message.h"

namespace towline::core {

class InboundTransfer;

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

  // Completes it now. Its message, if any, stays for the next receive.
  void Fail(const Status& cause);

  bool has_begun() const override { return receiver != nullptr; }
  bool claims() const { return claimant != nullptr; }
  // Whether a message's bytes may simply be written to its buffers.
  bool is_plain() const {
    return (std::bit_cast<std::uintptr_t>(claimant) | std::bit_cast<std::uintptr_t>(gpu.get())) ==
           0;
  }
  std::uint64_t length() const { return completion_.envelope.length; }
  std::size_t capacity() const { return buffers.all().size(); }

  BufferList<MutableBytes> buffers;
  // A claim matches a message without receiving it. This handle then stands in for the buffers.
  Message* claimant = nullptr;
  std::unique_ptr<GpuReceive> gpu;
  Receiver* source;                     // The one that it names, if any.
  Receiver* receiver = nullptr;         // Set once it is matched.
  InboundTransfer* transfer = nullptr;  // Set if that is a rendezvous, or it has `gpu`.

 private:
  OperationInfo Describe() const override;
  std::string DescribeUnreceived() const;
  void Interrupt(Code why) override;
  void OnWorkerStopped(const Status& cause) override;
  void Recycle() override { context().pool.Delete(*this); }
};

}  // namespace towline::core
