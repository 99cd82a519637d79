#include "core/protocol/receiver.h"

#include "core/base/format.h"
#include "core/protocol/endpoint_core.h"

namespace towline::core {

using Place = UnexpectedMessage::Place;

void UnexpectedMessage::Run() { receiver.Dispatch(*this); }
void UnexpectedMessage::Discard() { receiver.Discard(*this); }

void Receiver::OnPlainActive(const Frame& frame) {
  const std::optional header =
      MessageHeader::Decode(MessageHeader::kActive, frame.header, frame.payload_size);
  if (!header) return channel_.Violation("a malformed message header");
  const std::uint64_t cost = CreditCost(frame.payload_size);
  if (!channel_.OnCreditSpent(cost)) return channel_.Violation("a message without credit");
  channel_.window().Hold(cost);
  Keep(*header, frame);
}

void Receiver::OnUnexpected(MessageHeader header, const Frame& frame) {
  const std::uint64_t cost = CreditCost(frame.payload_size);
  if (!header.out_of_turn()) [[likely]] {
    channel_.window().Hold(cost);
  } else if (lookahead_ != nullptr && lookahead_->Expects(header)) {
    channel_.window().Overdraw(cost);
    if (header.active()) ++active_out_of_turn_;
  } else {
    return channel_.Violation("a message out of turn that was not asked for");
  }
  Keep(header, frame);
}

[[gnu::always_inline]] inline void Receiver::Keep(const MessageHeader& header, const Frame& frame) {
  UnexpectedMessage& message = MakeUnexpected(header);
  if (channel_.session().Consume(frame, Scatter(message.payload.span()))) [[likely]] {
    return OnArrived(message, header.flags);
  }
  filling_.message = &message;
}

[[gnu::always_inline]] inline UnexpectedMessage& Receiver::MakeUnexpected(
    const MessageHeader& header) {
  auto& message = context_.pool.New<UnexpectedMessage>(*this, endpoint_, context_.pool, header);
  message.tag = header.tag;
  message.source = source_;
  return message;
}

// Nothing has come after this message, so it can still go to the next receive, in order.
void Receiver::KeepInsteadOfFilling(ReceiveOperation& receive) {
  const Envelope& envelope = receive.completion().envelope;
  UnexpectedMessage& message = MakeUnexpected(
      {.immediate = envelope.immediate, .tag = envelope.tag, .length = envelope.length});
  filling_ = {.message = &message};
  const std::size_t arrived = channel_.session().Redirect(Scatter(message.payload.span()));
  Flatten(receive.buffers.all().First(arrived), message.payload.span().data());
}

UnexpectedMessage* Receiver::FindUnanswered(std::uint64_t id) const {
  const auto found = unanswered_.find(id);
  return found == unanswered_.end() ? nullptr : found->second;
}

// Null if the message has been declined meanwhile.
InboundTransfer* Receiver::FindTransfer(std::uint64_t id) const {
  const UnexpectedMessage* message = FindUnanswered(id);
  return message == nullptr ? nullptr : message->transfer;
}

Scatter Receiver::OnChunk(std::uint64_t id, std::uint64_t offset, std::size_t size) {
  filling_.transfer = FindTransfer(id);
  return filling_.transfer == nullptr ? Scatter() : filling_.transfer->OnChunk(offset, size);
}

void Receiver::OnReadWindow(const ReadWindow& window) {
  if (reads_ == ReadWindow::kMaxOpen) return channel_.Violation("too many read windows at once");
  if (InboundTransfer* transfer = FindTransfer(window.id)) transfer->OnReadWindow(window);
}

void Receiver::OnReference(const Control& header, const IpcReference& reference) {
  if (InboundTransfer* transfer = FindTransfer(header.id)) {
    transfer->OnReference(header.value, header.detail, reference);
  }
}

void Receiver::StartRead(Access& read, std::uint8_t port) {
  ++reads_;
  endpoint_.one_sided().StartRead(read, port);
}

void Receiver::EndRead(Access& read) {
  read.Withdraw();
  --reads_;
}

void Receiver::OnPayloadEnd() {
  const auto [receive, transfer, message] = std::exchange(filling_, {});
  if (receive != nullptr) {
    channel_.window().Release(CreditCost(receive->length()));
    Count(channel_.counters(), receive->length());
    receive->Complete();
  } else if (message != nullptr) {
    OnArrived(*message, message->header.flags);
  } else if (transfer != nullptr) {
    transfer->OnChunkEnd();
  }
}

// `flags` are the message's own. Where they are constant, the compiler leaves most of this out.
[[gnu::always_inline]] inline void Receiver::OnArrived(UnexpectedMessage& message,
                                                       std::uint8_t flags) {
  const bool active = (flags & MessageHeader::kActive) != 0;
  const bool plain = (flags & ~MessageHeader::kActive) == 0;
  messages_.PushBack(message);
  if (active && !message.DecodeSizes()) return RejectMalformed(message);
  message.age = context_.next_message_age++;
  if (!plain && !NoteAnswerAndTurn(message)) return;
  if (!(plain && active) && MatchOrRefuse(message)) return;
  if (!active) return Enqueue(message);
  message.place = Place::kTaskQueue;
  context_.tasks.PushBack(message);
}

// For a message that its sender waits for, or that came out of turn. Returns false if it is not to
// be matched now.
bool Receiver::NoteAnswerAndTurn(UnexpectedMessage& message) {
  MessageHeader& header = message.header;
  const bool confirmed = header.answered_on_arrival();
  if (confirmed) header.flags &= MessageHeader::kActive | MessageHeader::kOutOfTurn;
  if (header.awaits_answer() && !unanswered_.emplace(header.id, &message).second) {
    RejectMalformed(message);
    return false;
  }
  if (header.out_of_turn() && !header.active()) {
    lookahead_->OnRts(message);
    return false;
  }
  if (header.out_of_turn()) lookahead_->OnPermitUsed();
  if (confirmed) {
    MarkConfirmed();
    channel_.SendControl({.type = FrameType::kReceived, .id = header.id});
  }
  return true;
}

void Receiver::RejectMalformed(UnexpectedMessage& message) {
  Destroy(message);
  channel_.Violation("a message with wrong segment sizes or a repeated id");
}

// Returns false if the message has to wait.
bool Receiver::MatchOrRefuse(UnexpectedMessage& message) {
  if (ReceiveOperation* receive = message.header.active() ? nullptr : FindPosted(message.tag)) {
    receive->Unpost();
    Deliver(message, *receive);
    return true;
  }
  if (!refusing_ || !message.header.awaits_answer()) return false;
  Refuse(message);
  return true;
}

void Receiver::Enqueue(UnexpectedMessage& message) {
  ++channel_.counters().unexpected_messages;
  message.place = Place::kUnexpectedQueue;
  context_.unexpected.Add(message);
}

bool Receiver::OnControl(const Control& control) {
  switch (control.type) {
    case FrameType::kFlush:
      MarkConfirmed();
      channel_.SendControl({.type = FrameType::kFlushed, .id = control.id});
      return true;
    case FrameType::kWithdraw:
      if (control.detail != 0) channel_.OnGap();
      if (UnexpectedMessage* message = FindUnanswered(control.id)) {
        Retire(*message,
               channel_.Attribute({Code::kWithdrawn, "the sender cancelled the message"}));
      }
      return true;
    case FrameType::kPaused:
      if (InboundTransfer* transfer = FindTransfer(control.id)) transfer->OnPaused();
      return true;
    case FrameType::kInTurn:
      if (!channel_.OnCreditSpent(kMessageOverhead)) return false;
      OnInTurn(control.id);
      return true;
    case FrameType::kNoMatch:
      return lookahead_ == nullptr ? exhausted() : lookahead_->OnNoMatch(control.detail);
    case FrameType::kForgotten: return lookahead_ != nullptr && lookahead_->OnForgotten();
    default: return false;
  }
}

void Receiver::OnInTurn(std::uint64_t id) {
  UnexpectedMessage* message = FindUnanswered(id);
  if (message == nullptr || !message->header.out_of_turn() || message->header.active()) {
    return channel_.window().RegrantIfDue();
  }
  channel_.window().Hold(kMessageOverhead);
  message->header.flags &= static_cast<std::uint8_t>(~MessageHeader::kOutOfTurn);
  PlaceInOrder(*message);
  channel_.window().Repay(kMessageOverhead);
}

// An RTS that came out of turn becomes the youngest of the ordinary messages.
void Receiver::PlaceInOrder(UnexpectedMessage& message) {
  const bool unmatched = message.place == Place::kLookahead;
  Unlist(message);
  message.age = context_.next_message_age++;
  messages_.PushBack(message);
  if (unmatched && !MatchOrRefuse(message)) Enqueue(message);
}

Lookahead& Receiver::lookahead() {
  if (lookahead_ == nullptr) lookahead_ = std::make_unique<Lookahead>(*this, channel_);
  return *lookahead_;
}

void Receiver::OnStarved() {
  lookahead().OnStarved();
  // A closing application will make no room, but its posted receives still get their messages.
  if (refusing_ && lookahead_->all_answered()) channel_.window().Deny();
}

void Receiver::OnLastMessage() {
  if (lookahead_ != nullptr) {
    // Only a sender that has been denied credit leaves RTSs out of turn. It has failed the messages
    // that they had passed, so receiving them would hide a gap.
    for (UnexpectedEntry* rts : lookahead_->FindAll(kAnyTag)) {
      Refuse(static_cast<UnexpectedMessage&>(*rts));
    }
    lookahead_.reset();
  }
  FailDirected();
  ConfirmEndIfAllAnswered();
}

void Receiver::FailDirected() {
  if (directed_.empty()) return;
  const Status cause = ExhaustedStatus();
  for (ReceiveOperation& receive : directed_) Fail(receive, cause);
}

void Receiver::FailUnmatched(ReceiveOperation& receive) const { Fail(receive, ExhaustedStatus()); }

void Receiver::ConfirmEndIfAllAnswered() {
  if (unanswered_.empty() && channel_.SendEndAck()) MarkConfirmed();
}

// Takes it out of wherever it waits for a receive or a handler.
inline void Receiver::Unlist(UnexpectedMessage& message) {
  if (message.place == Place::kUnexpectedQueue) {
    context_.unexpected.Remove(message);
  } else if (message.place == Place::kLookahead) {
    if (lookahead_ != nullptr) lookahead_->Remove(message);
  } else if (message.place == Place::kUnhandled) {
    context_.active_messages.Remove(message);
  } else {
    return;
  }
  message.place = Place::kNowhere;
}

void Receiver::Deliver(UnexpectedMessage& message, ReceiveOperation& receive) {
  receive.Bind(*this, EnvelopeOf(message.header));
  if (receive.is_plain() && !message.header.rendezvous()) {
    const Ref keep_alive(endpoint_);
    Scatter destination = receive.buffers.all();
    Fill(destination, message.data());
    MarkReceived(message, receive.capacity());
    return CompleteOrTruncate(receive);
  }
  Unlist(message);
  if (receive.claims()) return HandOver(message, receive);
  if (!message.fate.ok()) {
    Fail(receive, message.fate);
    return Retire(message, message.fate);
  }
  if (message.place != Place::kClaimed) message.place = Place::kMatched;
  if (message.transfer == nullptr) {
    message.transfer = &context_.pool.New<InboundTransfer>(message, channel_);
  }
  message.transfer->Attach(receive);
}

void Receiver::OnTransferred(InboundTransfer& transfer) {
  UnexpectedMessage& message = transfer.message();
  ReceiveOperation& receive = *transfer.receive();
  Scatter destination = receive.buffers.all();
  if (receive.gpu == nullptr) Fill(destination, transfer.held());
  EndTransfer(message);
  const Ref keep_alive(endpoint_);
  MarkReceived(message, receive.capacity());
  CompleteOrTruncate(receive);
}

void Receiver::CopyOut(UnexpectedMessage& message, std::byte* buffer, Envelope& received) {
  received = EnvelopeOf(message.header);
  Copy(buffer, message.data());
  MarkReceived(message, SIZE_MAX);
}

void Receiver::HandOver(UnexpectedMessage& message, ReceiveOperation& receive) {
  message.place = Place::kClaimed;
  // The close must not wait for what the application makes of it.
  if (refusing_ && message.header.awaits_answer()) Refuse(message);
  context_.hand_over(message, *receive.claimant);
  receive.Complete();
}

void Receiver::Dispatch(UnexpectedMessage& message) {
  if (message.header.out_of_turn() && message.place == Place::kUnhandled) ++active_out_of_turn_;
  if (!context_.active_messages.Dispatch(message)) OnUnhandled(message);
}

[[gnu::noinline]] void Receiver::OnUnhandled(const UnexpectedMessage& message) {
  if (message.header.out_of_turn()) {
    // Its handler was removed while it was on its way. It must not hold up those of the others.
    --active_out_of_turn_;
    if (lookahead_ != nullptr) lookahead_->RenewPermit();
  }
  if (std::exchange(warned_unhandled_, true)) return;
  channel_.Log(LogLevel::kWarning, "op=message waits: no handler is set for id %d", message.tag);
}

// Counts the message, tells its sender if that waits, and retires it.
[[gnu::always_inline]] inline void Receiver::MarkReceived(UnexpectedMessage& message,
                                                          std::size_t capacity) {
  Count(channel_.counters(), message.header.length);
  if (channel_.ended()) Count(context_.ended_traffic, message.header.length);
  if (message.header.awaits_answer()) AnswerReceived(message, capacity);
  Retire(message, Status(Code::kStaleHandle));
}

[[gnu::noinline]] void Receiver::AnswerReceived(UnexpectedMessage& message, std::size_t capacity) {
  const MessageHeader& header = message.header;
  if (header.length > channel_.session().lane().max_inline_payload()) {
    channel_.session().AcknowledgeIfOwed();
  }
  if (header.synchronous() && header.length > capacity) {
    return Decline(message, DeclineReason::kTruncated);
  }
  channel_.SendControl({.type = FrameType::kReceived, .id = header.id});
}

void Receiver::CompleteOrTruncate(ReceiveOperation& receive) {
  if (receive.length() <= receive.capacity()) [[likely]] {
    return receive.Complete();
  }
  Fail(receive,
       channel_.Attribute({Code::kTruncated, Formatted("a message of %d bytes met a buffer of %d",
                                                       receive.length(), receive.capacity())}));
}

void Receiver::Fail(ReceiveOperation& receive, const Status& cause) {
  receive.Unpost();
  receive.Complete(cause);
}

void Receiver::Discard(UnexpectedMessage& message) {
  if (messages_.Linked(message)) return DiscardUnreceived(message);
  Destroy(message);
}

void Receiver::EndTransfer(UnexpectedMessage& message) {
  if (filling_.transfer == message.transfer) filling_.transfer = nullptr;
  context_.pool.Delete(*std::exchange(message.transfer, nullptr));
}

[[gnu::noinline]] void Receiver::ForgetUnanswered(UnexpectedMessage& message, const Status& cause) {
  LoseData(message, cause);
  unanswered_.erase(message.header.id);
  ConfirmEndIfAllAnswered();
}

void Receiver::Destroy(UnexpectedMessage& message) {
  const Ref keep_alive = message.TakeEndpoint();
  const std::uint64_t cost = CreditCost(message.payload.span().size());
  const bool out_of_turn = message.header.out_of_turn();
  if (out_of_turn && message.header.active() && message.place != Place::kUnhandled) {
    --active_out_of_turn_;
  }
  Unlist(message);
  context_.pool.Delete(message);
  out_of_turn ? channel_.window().Repay(cost) : channel_.window().Release(cost);
}

bool UnexpectedMessage::being_received() const {
  return transfer != nullptr && transfer->receive() != nullptr;
}

}  // namespace towline::core
