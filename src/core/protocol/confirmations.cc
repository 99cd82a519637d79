#include "core/protocol/confirmations.h"

#include <utility>

#include "core/base/timer.h"

namespace towline::core {

// A flush or a close.
struct Confirmations::Pending : Operation, ListLink<Confirmations> {
  Pending(Confirmations& owner, std::uint64_t id)
      : Operation(owner.context_), channel(owner.channel_), id(id) {}

  virtual void Conclude(Status outcome) {
    ListLink<Confirmations>::Unlink();
    Complete(std::move(outcome));
  }

  Channel& channel;
  const std::uint64_t id;
  bool sent = false;

 protected:
  ~Pending() = default;
};

class Confirmations::Flush final : public Pending {
 public:
  using Pending::Pending;

 private:
  void Interrupt(Code why) override {
    Conclude(Interruption(why).WithDelivery(Delivery::kUnknown));
  }
  OperationInfo Describe() const override {
    const char* awaits = sent ? "the peer's progress" : "earlier sends or one-sided operations";
    return {
        .kind = "flush", .channel = &channel, .awaits = channel.open() ? awaits : "the connection"};
  }
  void Recycle() override { context().pool.Delete(*this); }
};

class Confirmations::Close final : public Pending {
 public:
  Close(Confirmations& owner, std::uint64_t id)
      : Pending(owner, id),
        timeout_(context().timers, *context().clock, [this] { Interrupt(Code::kDeadline); }) {}

 private:
  // Its timeout destroys messages, so a pause of our own must not use it up (G6).
  void SetTimeout(Duration timeout) override {
    if (!done()) timeout_.Start(timeout);
  }
  void Conclude(Status outcome) override {
    timeout_.Stop();
    Pending::Conclude(std::move(outcome));
  }
  // Aborting concludes this operation too.
  void Interrupt(Code why) override {
    channel.Abort(why == Code::kDeadline ? Interruption(why)
                                         : Status(why, "the close was given up"));
  }
  OperationInfo Describe() const override {
    const char* awaits = channel.close().outbound().finished
                             ? "the peer to confirm it"
                             : "the peer to take what was sent before it";
    return {
        .kind = "close", .channel = &channel, .awaits = channel.open() ? awaits : "the connection"};
  }
  void Recycle() override { context().pool.Delete(*this); }

  PeerTimeout timeout_;
};

Operation& Confirmations::AddFlush(std::uint64_t id) {
  if (channel_.ended()) return Operation::Completed(context_, FinalOutcome(id));
  auto& flush = context_.pool.New<Flush>(*this, id);
  unsent_flushes_.PushBack(flush);
  return flush;
}

Operation& Confirmations::AddClose(std::uint64_t id) {
  if (channel_.ended()) return Operation::Completed(context_, FinalOutcome(id));
  auto& close = context_.pool.New<Close>(*this, id);
  closes_.PushBack(close);
  return close;
}

void Confirmations::SendFlushesBelow(std::uint64_t id) {
  for (Pending& flush : unsent_flushes_) {
    if (flush.id > id) break;
    sent_flushes_.PushBack(flush);
    flush.sent = true;
    channel_.SendControl({.type = FrameType::kFlush, .id = flush.id});
  }
}

void Confirmations::OnFlushed(std::uint64_t id) {
  for (Pending& flush : sent_flushes_) {
    if (flush.id > id) break;
    flush.Conclude(Outcome(flush.id, true));
  }
}

void Confirmations::OnChannelEnded() {
  for (auto* list : {&sent_flushes_, &unsent_flushes_, &closes_}) {
    for (Pending& pending : *list) pending.Conclude(FinalOutcome(pending.id));
  }
}

Status Confirmations::Outcome(std::uint64_t id, bool confirmed) const {
  if (!confirmed) {
    return channel_.cause().WithDelivery(any_activity() ? Delivery::kUnknown
                                                        : Delivery::kNotDelivered);
  }
  if (first_refusal_ < id) {
    return channel_
        .Attribute({Code::kPeerClosed, "the peer closed before it had taken every message"})
        .WithDelivery(Delivery::kNotDelivered);
  }
  if (first_drop_ < id) {
    return channel_
        .Attribute({Code::kCancelled,
                    "the Request of an earlier operation was destroyed or overwritten while "
                    "pending; keep it, give it a callback, or Cancel it first"})
        .WithDelivery(Delivery::kUnknown);
  }
  return {};
}

Status Confirmations::FinalOutcome(std::uint64_t id) const {
  const bool confirmed = channel_.close().outbound().confirmed;
  return Outcome(id, confirmed || (!channel_.failed() && !any_activity()));
}

}  // namespace towline::core
