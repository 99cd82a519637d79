#include "core/protocol/receiver.h"

#include "absl/strings/str_format.h"
#include "core/protocol/endpoint_core.h"
#include "core/protocol/pull.h"

namespace towline::core {

using Place = Arrival::Place;

void Arrival::Run() { receiver.Dispatch(*this); }
void Arrival::Discard() { receiver.Discard(*this); }

Status Receiver::ExhaustedStatus() const {
  if (!channel_.status().ok()) return channel_.status();
  return channel_.Attribute({Code::kPeerClosed, "the peer has sent its last message"});
}

Scatter Receiver::OnMessage(const MessageHeader& header) {
  ReceiveOperation* receive = header.flags == 0 ? FindPosted(header.tag) : nullptr;
  // A receive that would truncate goes the long way, so that Interrupt can always save the message.
  if (receive == nullptr || !receive->HasRoomFor(header.length)) {
    return LandInArrival(header);
  }
  receive->Unpost();
  receive->Bind(*this, EnvelopeOf(header));
  landing_.whole = receive;
  return receive->buffers.all();
}

bool Receiver::TryDeliver(Tag tag, std::uint32_t immediate, Bytes data) {
  ReceiveOperation* receive = FindPosted(tag);
  if (receive == nullptr || !receive->buffers.contiguous() || !receive->HasRoomFor(data.size())) {
    return false;
  }
  CopySmall(receive->buffers.data(), data);
  receive->Unpost();
  receive->Bind(*this, EnvelopeOf({.immediate = immediate, .tag = tag, .length = data.size()}));
  Count(data.size());
  receive->Complete();
  return true;
}

Scatter Receiver::LandInArrival(const MessageHeader& header) {
  auto& arrival = context_.pool.New<Arrival>(*this, endpoint_, context_.pool, header);
  arrival.tag = header.tag;
  arrival.source = id();
  landing_ = {.arrival = &arrival};
  return Scatter(arrival.payload.span());
}

ReceiveOperation* Receiver::ContinueTransfer(std::uint64_t id, std::uint64_t offset,
                                             std::size_t size) {
  const auto found = transfers_.find(id);
  if (found == transfers_.end()) return nullptr;  // Its receive was cancelled.
  ReceiveOperation& receive = *found->second;
  if (offset != receive.transfer.received || size > receive.length() - offset) {
    channel_.Violation("a chunk out of place");
    return nullptr;
  }
  receive.transfer.received += size;
  return &receive;
}

Scatter Receiver::OnChunk(std::uint64_t id, std::uint64_t offset, std::size_t size) {
  ReceiveOperation* receive = ContinueTransfer(id, offset, size);
  if (receive == nullptr) return {};
  landing_.chunk = receive;
  return receive->transfer.unfilled.Take(size);
}

void Receiver::OnLoan(const Loan& loan) {
  if (pulls_ == Loan::kMaxOpen) return channel_.Violation("too many loans at once");
  ReceiveOperation* receive = ContinueTransfer(loan.id, loan.offset, loan.size);
  if (receive == nullptr) return;
  auto& pull = context_.pool.New<Pull>(
      *receive, loan, Pull::PiecesOf(context_.pool, receive->transfer.unfilled.Take(loan.size)));
  receive->pulls.PushBack(pull);
  ++pulls_;
  endpoint_.one_sided().Pull(pull);
}

void Receiver::OnPulled(Pull& pull, const Status& status) {
  ReceiveOperation& receive = pull.receive;
  channel_.SendControl({.type = FrameType::kPulled,
                        .detail = status.ok() ? 0U : 1U,
                        .id = receive.transfer.id,
                        .value = pull.offset});
  // A failed one stays, and keeps the receive from succeeding until the sender says why: it has
  // withdrawn the message, or else it will abort.
  if (!status.ok()) return;
  EndPull(pull);
  FinishIfTransferred(receive);
}

void Receiver::EndPull(Pull& pull) {
  pull.Withdraw();
  --pulls_;
  context_.pool.Delete(pull);
}

void Receiver::FinishIfTransferred(ReceiveOperation& receive) {
  if (receive.transfer.received != receive.length() || !receive.pulls.empty() ||
      &receive == landing_.chunk) {
    return;
  }
  transfers_.erase(receive.transfer.id);
  transferring_.Remove(receive);
  Finish(receive, receive.transfer.id, receive.transfer.synchronous);
  channel_.ConfirmEndIfSettled();
}

void Receiver::OnPayloadEnd() {
  const auto [whole, chunk, arrival] = std::exchange(landing_, {});
  if (whole != nullptr) {
    channel_.window().Release(CreditCost(whole->length()));
    Finish(*whole, 0, false);
  } else if (arrival != nullptr) {
    OnArrived(*arrival);
  } else if (chunk != nullptr) {
    FinishIfTransferred(*chunk);
  }
}

void Receiver::OnArrived(Arrival& arrival) {
  MessageHeader& header = arrival.header;
  if (header.answered_on_arrival()) {
    channel_.SendControl({.type = FrameType::kReceived, .id = header.id});
    header.flags &= MessageHeader::kActive;
  }
  if ((header.active() && !arrival.DecodeSizes()) ||
      (header.awaits_answer() &&
       (transfers_.contains(header.id) || !unanswered_.emplace(header.id, &arrival).second))) {
    Destroy(arrival);
    return channel_.Violation("a message with wrong segment sizes or a repeated id");
  }
  arrivals_.PushBack(arrival);
  if (ReceiveOperation* receive = header.active() ? nullptr : FindPosted(header.tag)) {
    receive->Unpost();
    Deliver(arrival, *receive);
  } else if (refusing_ && header.awaits_answer()) {
    Refuse(arrival);
  } else if (header.active()) {
    arrival.place = Place::kQueued;
    context_.tasks.PushBack(arrival);
  } else {
    ++channel_.counters().unexpected_messages;
    arrival.place = Place::kHeld;
    context_.held.Add(arrival);
  }
}

void Receiver::Deliver(Arrival& arrival, ReceiveOperation& receive) {
  const MessageHeader& header = arrival.header;
  receive.Bind(*this, EnvelopeOf(header));
  if (receive.claimant) [[unlikely]] {
    return HandOver(arrival, receive);
  }
  if (header.offer()) {
    receive.transfer = {
        .id = header.id, .synchronous = header.synchronous(), .unfilled = receive.buffers.all()};
    transfers_.emplace(header.id, &receive);
    transferring_.PushBack(receive);
    channel_.SendControl({.type = FrameType::kAccept, .id = header.id});
  } else {
    Scatter destination = receive.buffers.all();
    Fill(destination, arrival.data());
    Finish(receive, header.id, header.synchronous());
  }
  Settle(arrival, Status(Code::kStaleHandle));
}

void Receiver::HandOver(Arrival& arrival, ReceiveOperation& claim) {
  context_.held.Remove(arrival);
  arrival.place = Place::kClaimed;
  // The close must not wait for what the application makes of it.
  if (refusing_ && arrival.header.awaits_answer()) Refuse(arrival);
  std::exchange(claim.claimant, nullptr)(arrival);
  claim.Complete();
}

void Receiver::Dispatch(Arrival& arrival) {
  const auto handler_id = static_cast<HandlerId>(arrival.header.tag);
  if (const auto found = context_.message_handlers.find(handler_id);
      found != context_.message_handlers.end()) {
    const SharedHandler<Arrival&> handler = found->second;
    arrival.place = Place::kClaimed;
    return (*handler)(arrival);
  }
  // G5: a failed endpoint calls nothing after its error handler.
  if (channel_.failed()) return Discard(arrival);
  if (!std::exchange(warned_unhandled_, true)) {
    channel_.Log(LogLevel::kWarning, "op=message waits: no handler is set for id %d", handler_id);
  }
  arrival.place = Place::kUnhandled;
  context_.unhandled_messages.PushBack(arrival);
}

void Receiver::Finish(ReceiveOperation& receive, std::uint64_t id, bool synchronous) {
  Count(receive.length());
  if (receive.truncates()) [[unlikely]] {
    if (synchronous) Decline(id, DeclineReason::kTruncated);
    return Fail(receive, channel_.Attribute(
                             {Code::kTruncated,
                              absl::StrFormat("a message of %d bytes met a buffer of %d",
                                              receive.length(), receive.buffers.all().size())}));
  }
  if (synchronous) channel_.SendControl({.type = FrameType::kReceived, .id = id});
  receive.Complete();
}

void Receiver::Fail(ReceiveOperation& receive, const Status& cause) {
  if (context_.log.enabled(LogLevel::kDebug)) {
    channel_.Log(LogLevel::kDebug, "op=receive tag=%#x failed: %s", receive.filter.match.tag,
                 cause.ToString());
  }
  for (Pull& pull : receive.pulls) EndPull(pull);
  receive.Unpost();
  receive.Complete(cause);
}

void Receiver::Interrupt(ReceiveOperation& receive, Code why) {
  if (&receive == landing_.whole) {
    // Nothing has come after this message, so it can still go to the next receive, in order.
    const Envelope& message = receive.completion().envelope;
    const Scatter refuge = LandInArrival(
        {.immediate = message.immediate, .tag = message.tag, .length = message.length});
    const std::size_t arrived = channel_.lane().Redirect(refuge);
    Flatten(receive.buffers.all().First(arrived), landing_.arrival->payload.span().data());
    receive.Unbind();
  } else {
    if (&receive == landing_.chunk) {
      channel_.lane().Redirect({});
      landing_ = {};
    }
    transfers_.erase(receive.transfer.id);
    Decline(receive.transfer.id, refusing_ ? DeclineReason::kClosing : DeclineReason::kDeclined);
    channel_.ConfirmEndIfSettled();
  }
  Fail(receive, channel_.Attribute(Status(why)));
}

void Receiver::OnWithdraw(std::uint64_t id) {
  const Status cause = channel_.Attribute({Code::kWithdrawn, "the sender cancelled the message"});
  if (const auto arrival = unanswered_.find(id); arrival != unanswered_.end()) {
    Settle(*arrival->second, cause);
  } else if (const auto transfer = transfers_.extract(id)) {
    Fail(*transfer.mapped(), cause);
    channel_.ConfirmEndIfSettled();
  }
}

void Receiver::OnLastMessage() {
  const Status cause = ExhaustedStatus();
  for (ReceiveOperation& receive : directed_) Fail(receive, cause);
}

void Receiver::Decline(std::uint64_t id, DeclineReason reason) {
  channel_.SendControl(
      {.type = FrameType::kDecline, .detail = static_cast<std::uint32_t>(reason), .id = id});
}

void Receiver::Refuse(Arrival& arrival) {
  Decline(arrival.header.id, DeclineReason::kClosing);
  Settle(arrival, channel_.status());
}

void Receiver::RefuseUnmatched() {
  refusing_ = true;
  for (Arrival& arrival : arrivals_) {
    if (arrival.header.awaits_answer()) Refuse(arrival);
  }
}

void Receiver::Discard(Arrival& arrival) {
  const bool unsettled = arrivals_.Linked(arrival);
  if (unsettled && arrival.header.awaits_answer()) {
    Decline(arrival.header.id, DeclineReason::kDeclined);
    MarkAnswered(arrival);
  }
  Destroy(arrival);
}

// The message can no longer be received. A handle that owns it will learn `fate`.
void Receiver::Settle(Arrival& arrival, const Status& fate) {
  if (arrival.header.awaits_answer()) MarkAnswered(arrival);
  if (arrival.place != Place::kClaimed) return Destroy(arrival);
  arrivals_.Remove(arrival);
  arrival.fate = fate;
}

void Receiver::MarkAnswered(const Arrival& arrival) {
  unanswered_.erase(arrival.header.id);
  channel_.ConfirmEndIfSettled();
}

void Receiver::Destroy(Arrival& arrival) {
  const Ref keep_alive(endpoint_);
  context_.held.Remove(arrival);
  channel_.window().Release(CreditCost(arrival.header.payload_bytes()));
  context_.pool.Delete(arrival);
}

void Receiver::Abandon() {
  const Status& cause = channel_.cause();
  const Landing landing = std::exchange(landing_, {});
  if (landing.arrival != nullptr) Destroy(*landing.arrival);
  if (landing.whole != nullptr) {
    channel_.window().Release(CreditCost(landing.whole->length()));
    Fail(*landing.whole, cause);
  }
  transfers_.clear();
  for (ReceiveOperation& receive : transferring_) Fail(receive, cause);
  OnLastMessage();

  // Whole messages stay receivable, but only up to the first whose data will never come (G3).
  bool past_gap = false;
  for (Arrival& arrival : arrivals_) {
    past_gap = past_gap || arrival.header.offer();
    const bool unreachable = channel_.failed() && arrival.place == Place::kUnhandled;
    if (past_gap || unreachable) Settle(arrival, cause);
  }
}

void Receiver::DropUnclaimed() {
  for (Arrival& arrival : arrivals_) {
    if (arrival.place != Place::kClaimed) Settle(arrival, {});
  }
}

}  // namespace towline::core
