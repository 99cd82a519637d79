#pragma once

#include <cstdint>
#include <memory>

#include "core/base/hash_table.h"
#include "core/endpoint/channel.h"
#include "core/protocol/backlog.h"
#include "core/protocol/confirmations.h"
#include "core/protocol/fences.h"
#include "core/protocol/outbound_transfers.h"
#include "core/protocol/send.h"

namespace towline::core {

// The sending half of an endpoint.
//
// Messages are announced in order (G3), as credit allows: a short one eagerly, with its data, and a
// long one by an RTS, whose data OutboundTransfers moves later. A peer that has no credit to give
// may ask for an RTS out of turn (see Backlog). That message keeps its place in the queue until it
// has been received.
class Sender {
 public:
  Sender(Context& context, Channel& channel)
      : context_(context),
        channel_(channel),
        transfers_(context, channel),
        confirmations_(context, channel) {}

  // Returns null if the message has left already, and there is nothing to wait for. It takes a
  // function that makes the OutgoingMessage, because then only an operation needs one in memory.
  template <typename MakeMessage>
  [[gnu::always_inline]] Operation* Send(MakeMessage message) {
    const Lane::SendResult result = WriteNow(message());
    if (result == Lane::SendResult::kDone) [[likely]] {
      return nullptr;
    }
    if (result == Lane::SendResult::kBusy) return &MakeOperation(message());
    const MessageHeader header = message().header;
    return &TrackBatched(header.flags, header.tag, header.length);
  }
  // For one whose buffers are not GpuBuffers::is_plain.
  Operation& SendFromGpu(const OutgoingMessage& message, GpuBuffers buffers);
  Operation& Flush();
  // Completes when the channel ends; interrupting it aborts the channel.
  Operation& AwaitClose() { return confirmations_.AddClose(next_id_++); }

  // Later operations wait for the one-sided ones that are pending now.
  void Fence();
  bool IsFenced(std::uint64_t id) const { return fences_ != nullptr && fences_->Holds(id); }

  // Has it Begin, now or when its fence is lifted. Fails if no more may be sent.
  Status Admit(PendingAccess& access);
  // The same for one that may complete within its call, and returns whether.
  bool AdmitNow() {
    if (!refusal_.ok() || fences_ != nullptr) return false;
    confirmations_.OnActivity();
    return true;
  }
  // It can have no further effect. Call SendDueBarriers next.
  void Retire(PendingAccess& access);
  // Sends an empty message, even if sending has been shut down since Admit.
  void Notify(PendingAccess& access, Tag tag, std::uint32_t immediate);
  // An operation has failed with nobody to see it, so later flushes and closes must fail (G4).
  void OnDropped(std::uint64_t id) { confirmations_.OnDropped(id); }

  // What the peer says as a receiver of messages.
  void OnControl(const Control& control);
  // The channel has opened, or has gained room or credit.
  void OnSendable();
  void OnChannelEnded();
  // Takes no more sends, failing them with `refusal`, and tells the peer after the last.
  void Shutdown(const Status& refusal);
  // Sends the flushes, and the steps of the close, that no longer wait for any earlier operation.
  void SendDueBarriers();

  bool close_awaited() const { return confirmations_.has_close(); }

 private:
  friend Fences;
  friend GpuSend;
  friend SendOperation;

  // The balance at which a message of this cost goes eagerly. A large one must leave as much credit
  // as it takes, so that RTSs and small messages can still follow it. For a small one, a rendezvous
  // would save too little.
  static constexpr std::uint64_t EagerBalance(std::uint64_t cost) {
    return cost > 2 * kMessageOverhead ? 2 * cost : cost;
  }

  // Builds a small eager message in the lane, if nothing makes it wait and it needs no answer.
  // kBusy means that it needs an operation, for whatever reason.
  [[gnu::always_inline]] Lane::SendResult WriteNow(const OutgoingMessage& message) {
    const MessageHeader& header = message.header;
    const std::size_t size = header.descriptor_bytes() + header.length;
    if (header.awaits_answer() || size >= write_now_below_ || !waiting_.empty() ||
        channel_.congested()) {
      return Lane::SendResult::kBusy;
    }
    // Only an open channel has credit.
    const std::uint64_t cost = CreditCost(size);
    if (!channel_.credit().Covers(EagerBalance(cost))) return Lane::SendResult::kBusy;
    channel_.credit().Spend(cost);
    const Lane::SendResult result = channel_.session().Write(
        FrameClass::kData, header, size,
        [&](std::byte* to) __attribute__((always_inline)) { message.WriteEagerPayload(to); });
    if (result == Lane::SendResult::kDone) Count(header.length);
    if (result == Lane::SendResult::kBusy) channel_.credit().Refund(CreditCost(size));
    return result;
  }
  void Count(std::uint64_t length) {
    ++channel_.counters().messages_sent;
    channel_.counters().bytes_sent += length;
  }

  Operation& MakeOperation(const OutgoingMessage& message);
  Operation& TrackBatched(std::uint8_t flags, Tag tag, std::uint64_t length);
  void Start(SendOperation& send);
  void Release(SendOperation& send);
  void LiftFences();
  bool TakeTurn(SendOperation& send);
  bool AnnounceOutOfTurn(SendOperation& send, std::uint32_t query);
  bool Announce(SendOperation& send, const MessageHeader& header);
  void AnnounceWaiting();
  Backlog& backlog();
  void Dequeue(SendOperation& send);
  void Recall(SendOperation& send);

  void OnAnswer(SendOperation& send, const Control& answer);
  void OnLookahead(const Control& control);
  void OnDecline(SendOperation& send, DeclineReason reason);
  Status CreditDenial() const;
  void OnCreditDenied();
  void Refuse(const Status& refusal);
  void OnGpuProgress(SendOperation& send, const Status& failure);
  void StageWaiting();
  void Withdraw(SendOperation& send, const Status& cause);
  void FinishIfSent(SendOperation& send);
  void Finish(SendOperation& send);
  void Fail(SendOperation& send, const Status& cause, Delivery delivery);
  void Complete(SendOperation& send, const Status& status);

  Context& context_;
  Channel& channel_;
  // WriteNow takes smaller payloads. 0 before the channel opens, behind a fence, and once sends are
  // refused.
  std::size_t write_now_below_ = 0;
  std::uint64_t next_id_ = 1;  // For sends, one-sided operations, flushes and closes alike.
  IntrusiveList<SendOperation, Sender> sends_;            // All that are pending, by id.
  IntrusiveList<PendingAccess, PendingAccess> accesses_;  // By id.
  IntrusiveList<SendOperation, AwaitingTurn> waiting_;
  FlatMap<std::uint64_t, SendOperation*> awaiting_answer_;
  std::unique_ptr<Backlog> backlog_;  // Once the peer has run out of room.
  std::unique_ptr<Fences> fences_;    // While there are any.
  OutboundTransfers transfers_;
  Confirmations confirmations_;
  bool credit_denied_ = false;
  bool transfers_first_ = false;
  bool lifting_ = false;
  Status refusal_;  // Why new sends fail, if they do.
};

}  // namespace towline::core
