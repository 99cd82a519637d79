// What a Receiver does with a message whose receive is cancelled, that is put back, refused or
// discarded, or that outlasts its channel.

#include "core/protocol/endpoint_core.h"
#include "core/protocol/receiver.h"

namespace towline::core {

using Place = UnexpectedMessage::Place;

void Receiver::Interrupt(ReceiveOperation& receive, const Status& cause) {
  // Otherwise a loop of short timeouts might never get the message.
  if (receive.gpu != nullptr && receive.gpu->AwaitWhole()) return OnTransferred(*receive.transfer);
  if (&receive == filling_.receive) {
    KeepInsteadOfFilling(receive);
    receive.Unbind();
    return Fail(receive, cause);
  }

  UnexpectedMessage& message = receive.transfer->message();
  // No later receive could have it if its Message is gone, if the close would have to wait for
  // that Message, or if the sender has ended without giving it a place in the order.
  const bool stays =
      message.place == Place::kMatched
          ? !(message.header.out_of_turn() && exhausted())
          : message.place == Place::kClaimed && !(refusing_ && message.header.awaits_answer());
  if (stays && message.header.rendezvous()) {
    message.transfer->Detach();
  } else {
    EndTransfer(message);
  }
  receive.Unbind();
  Fail(receive, cause);
  if (!stays) {
    return refusing_ && message.header.awaits_answer() ? Refuse(message) : Discard(message);
  }
  if (message.place == Place::kMatched) Restore(message);
}

void Receiver::PutBack(UnexpectedMessage& message) {
  if (message.header.active() || !messages_.Linked(message) || message.being_received() ||
      (message.header.out_of_turn() && exhausted()) || channel_.status().code() == Code::kAborted) {
    return Discard(message);
  }
  message.place = Place::kMatched;
  Restore(message);
}

// Puts it back in its place in the order.
void Receiver::Restore(UnexpectedMessage& message) {
  if (message.header.out_of_turn()) return lookahead().Restore(message);
  if (MatchOrRefuse(message)) return;
  message.place = Place::kUnexpectedQueue;
  context_.unexpected.Restore(message);
}

void Receiver::Decline(const UnexpectedMessage& message, DeclineReason reason) {
  channel_.SendControl({.type = FrameType::kDecline,
                        .detail = static_cast<std::uint32_t>(reason),
                        .id = message.header.id});
}

void Receiver::Refuse(UnexpectedMessage& message) {
  Decline(message, DeclineReason::kClosing);
  Retire(message, channel_.status());
}

void Receiver::RefuseUnmatched() {
  refusing_ = true;
  for (UnexpectedMessage& message : messages_) {
    // One out of turn may be for a posted receive. If not, its turn or the peer's end will come.
    const bool spared = message.place == Place::kLookahead || message.being_received();
    if (message.header.awaits_answer() && !spared) Refuse(message);
  }
}

[[gnu::noinline]] void Receiver::DiscardUnreceived(UnexpectedMessage& message) {
  if (message.being_received()) {
    message.place = Place::kReleased;
    return;
  }
  if (message.place == Place::kClaimed) message.place = Place::kNowhere;
  if (message.header.awaits_answer()) Decline(message, DeclineReason::kDeclined);
  Retire(message, {});
}

void Receiver::DropWithReceive(UnexpectedMessage& message, const Status& cause) {
  const Ref keep_alive(endpoint_);
  LoseData(message, cause);
  Retire(message, cause);
}

void Receiver::DiscardAll(const Status& cause) {
  const Ref keep_alive(endpoint_);
  for (UnexpectedMessage& message : messages_) {
    if (message.being_received()) DropWithReceive(message, cause);
  }
  DiscardUnclaimed();
}

std::uint64_t Receiver::DiscardFrom(std::uint64_t age) {
  const Ref keep_alive(endpoint_);
  std::uint64_t count = 0;
  for (UnexpectedMessage& message : messages_) {
    if (message.age < age || message.place == Place::kClaimed || message.being_received()) continue;
    Discard(message);
    ++count;
  }
  return count;
}

// The data of a rendezvous will not come. A receive that waits for it fails.
void Receiver::LoseData(UnexpectedMessage& message, const Status& cause) {
  if (message.transfer == nullptr) return;
  ReceiveOperation* receive = message.transfer->receive();
  EndTransfer(message);
  if (receive != nullptr) Fail(*receive, cause);
}

void Receiver::OnChannelEnded() {
  lookahead_.reset();
  const Filling filling = std::exchange(filling_, {});
  if (filling.message != nullptr) Destroy(*filling.message);
  if (filling.receive != nullptr) {
    channel_.window().Release(CreditCost(filling.receive->length()));
    Fail(*filling.receive, channel_.cause());
  }
  KeepWholeMessages();
  unanswered_.clear();
  FailDirected();

  // Messages that we never confirmed are dropped before they take the room of live peers (G7).
  if (holds_messages()) context_.unconfirmed_leftovers.PushBack(*this);
  while (context_.budget.excess_leftover() != 0 && !context_.unconfirmed_leftovers.empty()) {
    context_.unconfirmed_leftovers.PopFront()->DiscardUnconfirmed();
  }
}

// Whole messages stay receivable (G1). An RTS before one of them stays too, and fails the receive
// that matches it, so that no gap goes unnoticed (G3).
void Receiver::KeepWholeMessages() {
  const auto whole = [](const UnexpectedMessage& message) {
    const bool spilled = message.transfer != nullptr && message.transfer->complete();
    return message.place != Place::kLookahead && (!message.header.rendezvous() || spilled);
  };
  const UnexpectedMessage* last_whole = nullptr;
  for (const UnexpectedMessage& message : messages_) {
    if (whole(message)) last_whole = &message;
  }
  for (UnexpectedMessage& message : messages_) {
    if (&message == last_whole) last_whole = nullptr;
    if (whole(message)) continue;
    const bool waits = message.place == Place::kUnexpectedQueue ||
                       message.place == Place::kTaskQueue || message.place == Place::kUnhandled;
    if (waits && last_whole != nullptr) {
      LoseData(message, channel_.cause());
      message.fate = channel_.cause();
    } else {
      Retire(message, channel_.cause());
    }
  }
}

}  // namespace towline::core
