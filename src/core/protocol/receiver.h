#pragma once

#include <cstdint>
#include <memory>

#include "core/base/hash_table.h"
#include "core/endpoint/channel.h"
#include "core/protocol/inbound_transfer.h"
#include "core/protocol/lookahead.h"
#include "core/protocol/receive.h"
#include "core/protocol/unexpected_message.h"

namespace towline::core {

class Access;
class EndpointCore;

// The receiving half of an endpoint. A plain message whose receive is posted goes straight into its
// buffer. Any other becomes an UnexpectedMessage first. If that is the RTS of a rendezvous,
// matching it with a receive starts an InboundTransfer.
//
// receiver.cc follows a message that is received, and receiver_unreceived.cc one that is not.
class Receiver : public ListLink<Context> {
 public:
  Receiver(Context& context, Channel& channel, EndpointCore& endpoint, EndpointId id)
      : context_(context), channel_(channel), endpoint_(endpoint), source_(id) {}

  Context& context() const { return context_; }
  const Channel& channel() const { return channel_; }
  // What its messages and directed receives are matched by. Usually the endpoint's id.
  EndpointId source() const { return source_; }
  // Lets its receives match what an earlier endpoint has left. Only before any traffic.
  void AdoptSource(EndpointId source) { source_ = source; }
  Envelope EnvelopeOf(const MessageHeader& header) const {
    return {header.tag, header.length, header.immediate, channel_.id(), channel_.peer()};
  }

  // Whether no further message can come, and why.
  bool exhausted() const { return channel_.ended() || channel_.close().inbound().ended; }
  Status ExhaustedStatus() const { return channel_.ExhaustedStatus(); }
  bool holds_messages() const { return !messages_.empty(); }

  // The youngest unexpected message may still be in the lane. This receives it, if it is the one
  // that a receive posted now would get, and is all there. Otherwise it returns false.
  [[gnu::always_inline]] bool ReceiveFromLane(TagMatch match, MutableBytes buffer,
                                              Envelope& received) {
    if (!directed_.empty()) return false;  // It is likely to be for one of those.
    const Frame frame = channel_.session().Peek();
    if (!MessageHeader::IsPlain(frame.header) || !frame.whole()) return false;
    const MessageHeader header = MessageHeader::DecodePlain(frame.header, frame.payload_size);
    if (!Filter{match}.Admits(header.tag, source_) || header.length > buffer.size() ||
        FindPosted(header.tag) != nullptr || !channel_.OnCreditSpent(CreditCost(header.length))) {
      return false;
    }
    received = EnvelopeOf(header);
    return MoveToBuffer(frame, Scatter(buffer));
  }
  // A posted receive that names this source.
  void AddDirected(ReceiveOperation& receive) { directed_.PushBack(receive); }

  // For one that has no message, once it is exhausted().
  void FailUnmatched(ReceiveOperation& receive) const;

  // These five may release the last reference to the endpoint, and with it this object.
  void Deliver(UnexpectedMessage& message, ReceiveOperation& receive);
  // Receives a message that IsReadyFor the buffer.
  void CopyOut(UnexpectedMessage& message, std::byte* buffer, Envelope& received);
  void Dispatch(UnexpectedMessage& message);
  // For a claimed one whose handle has gone. If no receive could have it, it is discarded.
  void PutBack(UnexpectedMessage& message);
  // Destroys it, unless a receive is taking it. A sender that waits for it is told.
  void Discard(UnexpectedMessage& message);

  // The peer's frames. OnMessage consumes its own, whose credit has been spent unless it came out
  // of turn. OnControl returns false if its frame breaks the protocol.
  [[gnu::always_inline]] void OnMessage(const MessageHeader& header, const Frame& frame) {
    ReceiveOperation* receive = header.flags == 0 ? FindPosted(header.tag) : nullptr;
    // A message that would be truncated is kept whole first, so that Interrupt can always save it.
    if (receive == nullptr || header.length > receive->capacity() || !receive->is_plain())
        [[unlikely]] {
      return OnUnexpected(header, frame);
    }
    receive->Unpost();
    receive->Bind(*this, EnvelopeOf(header));
    if (MoveToBuffer(frame, receive->buffers.all())) [[likely]] {
      return receive->Complete();
    }
    channel_.window().Hold(CreditCost(header.length));
    filling_.receive = receive;
  }
  // Spends the credit of a frame that MessageHeader::IsPlainActive, and queues it for its handler.
  void OnPlainActive(const Frame& frame);
  Scatter OnChunk(std::uint64_t id, std::uint64_t offset, std::size_t size);
  void OnPayloadEnd();
  void OnReadWindow(const ReadWindow& window);
  void OnReference(const Control& header, const IpcReference& reference);
  [[nodiscard]] bool OnControl(const Control& control);
  // The peer has sent kEnd.
  void OnLastMessage();
  // As CreditWindow::Owner.
  void OnStarved();

  // Cancels a matched receive. Its message stays for the next.
  void Interrupt(ReceiveOperation& receive, const Status& cause);
  // Fails the receive that is taking it, and drops it. It needs no memory once the channel has
  // ended.
  void DropWithReceive(UnexpectedMessage& message, const Status& cause);

  // For its transfers.
  void StartRead(Access& read, std::uint8_t port);
  void EndRead(Access& read);
  void OnTransferred(InboundTransfer& transfer);

  // For its Lookahead. The count leaves out those that wait for a handler to be set.
  std::uint32_t active_out_of_turn() const { return active_out_of_turn_; }
  void EndLookahead() { lookahead_.reset(); }

  // The application is closing: turns away what would keep the peer waiting for a receive.
  void RefuseUnmatched();
  void OnChannelEnded();
  // Discards the messages that no handle or receive has, and returns how many.
  std::uint64_t DiscardUnclaimed() { return DiscardFrom(0); }
  // The same after an abort, which also fails the receives that are copying one to a GPU.
  void DiscardAll(const Status& cause);
  // The same for those that the peer has not been told that we hold.
  void DiscardUnconfirmed() { DiscardFrom(first_unconfirmed_age_); }

 private:
  // Where the payload of the frame in progress goes: at most one of these.
  struct Filling {
    ReceiveOperation* receive = nullptr;
    InboundTransfer* transfer = nullptr;
    UnexpectedMessage* message = nullptr;
  };

  // By value, so that the caller's copy can stay in registers.
  void OnUnexpected(MessageHeader header, const Frame& frame);
  void Keep(const MessageHeader& header, const Frame& frame);
  UnexpectedMessage& MakeUnexpected(const MessageHeader& header);
  void KeepInsteadOfFilling(ReceiveOperation& receive);
  // The peer is being told that we hold all that has arrived.
  void MarkConfirmed() { first_unconfirmed_age_ = context_.next_message_age; }
  void ConfirmEndIfAllAnswered();
  void FailDirected();
  void OnArrived(UnexpectedMessage& message, std::uint8_t flags);
  bool NoteAnswerAndTurn(UnexpectedMessage& message);
  void RejectMalformed(UnexpectedMessage& message);
  void OnInTurn(std::uint64_t id);
  void PlaceInOrder(UnexpectedMessage& message);
  bool MatchOrRefuse(UnexpectedMessage& message);
  void Enqueue(UnexpectedMessage& message);
  void Restore(UnexpectedMessage& message);
  void Unlist(UnexpectedMessage& message);
  void OnUnhandled(const UnexpectedMessage& message);
  void HandOver(UnexpectedMessage& message, ReceiveOperation& receive);

  UnexpectedMessage* FindUnanswered(std::uint64_t id) const;
  InboundTransfer* FindTransfer(std::uint64_t id) const;
  Lookahead& lookahead();
  [[gnu::always_inline]] ReceiveOperation* FindPosted(Tag tag) {
    return static_cast<ReceiveOperation*>(context_.posted.Find(tag, source_));
  }
  static void Count(Counters& counters, std::uint64_t length) {
    ++counters.messages_received;
    counters.bytes_received += length;
  }

  // For a plain message that fits. Returns false if the rest of it has yet to arrive.
  [[gnu::always_inline]] bool MoveToBuffer(const Frame& frame, const Scatter& buffer) {
    const std::size_t length = frame.payload_size;
    if (!channel_.session().Consume(frame, buffer)) return false;
    Count(channel_.counters(), length);
    channel_.window().RegrantIfDue();
    return true;
  }
  void MarkReceived(UnexpectedMessage& message, std::size_t capacity);
  void CompleteOrTruncate(ReceiveOperation& receive);
  static void Fail(ReceiveOperation& receive, const Status& cause);
  void Decline(const UnexpectedMessage& message, DeclineReason reason);
  void Refuse(UnexpectedMessage& message);
  void LoseData(UnexpectedMessage& message, const Status& cause);
  void AnswerReceived(UnexpectedMessage& message, std::size_t capacity);
  void ForgetUnanswered(UnexpectedMessage& message, const Status& cause);
  // The message can no longer be received. A handle that owns it will learn `fate`.
  [[gnu::always_inline]] void Retire(UnexpectedMessage& message, Status fate) {
    if (message.header.awaits_answer()) ForgetUnanswered(message, Status(fate));
    if (message.place != UnexpectedMessage::Place::kClaimed) return Destroy(message);
    messages_.Remove(message);
    message.fate = std::move(fate);
  }
  void EndTransfer(UnexpectedMessage& message);
  void DiscardUnreceived(UnexpectedMessage& message);
  void Destroy(UnexpectedMessage& message);
  void KeepWholeMessages();
  std::uint64_t DiscardFrom(std::uint64_t age);

  Context& context_;
  Channel& channel_;
  EndpointCore& endpoint_;
  EndpointId source_;
  Filling filling_;
  IntrusiveList<ReceiveOperation, Receiver> directed_;
  IntrusiveList<UnexpectedMessage, Receiver> messages_;    // Still receivable, oldest first.
  FlatMap<std::uint64_t, UnexpectedMessage*> unanswered_;  // Those that their sender waits for.
  std::unique_ptr<Lookahead> lookahead_;                   // While the sender lacks room.
  std::uint64_t first_unconfirmed_age_ = 0;
  std::uint32_t reads_ = 0;
  std::uint32_t active_out_of_turn_ = 0;
  bool refusing_ = false;
  bool warned_unhandled_ = false;
};

}  // namespace towline::core
