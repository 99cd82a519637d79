#include "core/protocol/sender.h"

#include <algorithm>

namespace towline::core {

Operation& Sender::MakeOperation(const OutgoingMessage& message) {
  auto& send = context_.pool.New<SendOperation>(context_, *this, channel_, message);
  send.header.id = next_id_++;
  return send.Launch([&] { Start(send); });
}

Operation& Sender::SendFromGpu(const OutgoingMessage& message, GpuBuffers buffers) {
  auto& send = context_.pool.New<SendOperation>(context_, *this, channel_, message);
  send.header.id = next_id_++;
  return send.Launch([&] {
    send.gpu = std::make_unique<GpuSend>(send, std::move(buffers));
    Start(send);
    StageWaiting();
  });
}

void Sender::OnGpuProgress(SendOperation& send, const Status& failure) {
  if (!failure.ok()) return Withdraw(send, channel_.Attribute(failure));
  if (!channel_.open()) return;
  transfers_.Resume(send);
  OnSendable();
  StageWaiting();
}

// Copies from a GPU take microseconds each, so those of the next eager messages overlap.
void Sender::StageWaiting() {
  constexpr int kMostMessages = 64;
  int messages = 0;
  std::size_t bytes = 0;
  for (SendOperation& send : waiting_) {
    if (++messages > kMostMessages || bytes >= CopyQueue::kBytesAhead) return;
    if (send.gpu == nullptr || send.header.length > context_.settings.eager_limit) continue;
    send.gpu->StagePayload();
    bytes += send.header.length;
  }
}

Operation& Sender::TrackBatched(std::uint8_t flags, Tag tag, std::uint64_t length) {
  auto& send = context_.pool.New<SendOperation>(context_, *this, channel_);
  send.header.flags = flags;
  send.header.tag = tag;
  send.header.id = next_id_++;
  send.header.length = length;
  sends_.PushBack(send);
  confirmations_.OnActivity();
  return send.Launch([&] {
    channel_.session().TrackLastFrame(send);
    ++send.frames_in_lane;
  });
}

Status Sender::Admit(PendingAccess& access) {
  if (!refusal_.ok()) return channel_.failed() ? channel_.status() : refusal_;
  access.id = next_id_++;
  accesses_.PushBack(access);
  if (channel_.open()) confirmations_.OnActivity();
  fences_ != nullptr ? fences_->Hold(access) : access.Begin();
  return {};
}

void Sender::Retire(PendingAccess& access) {
  accesses_.Remove(access);
  if (fences_ != nullptr) fences_->OnDone(access);
}

void Sender::Fence() {
  if (fences_ != nullptr) return fences_->Add(next_id_);
  if (accesses_.empty() || !refusal_.ok()) return;
  auto fences = std::make_unique<Fences>(context_.timers, *this);
  fences->Add(next_id_);
  for (PendingAccess& access : accesses_) fences->Await(access);
  for (PendingAccess& access : accesses_) {
    if (access.notification != nullptr) fences->OnDone(access);
  }
  fences_ = std::move(fences);
  write_now_below_ = 0;
}

void Sender::LiftFences() {
  // What begins may fail the endpoint, which then lets go of all.
  if (std::exchange(lifting_, true)) return;
  const bool all_lifted = fences_->Lift();
  lifting_ = false;
  if (!all_lifted) return;
  fences_.reset();
  if (channel_.open()) OnSendable();
}

void Sender::Notify(PendingAccess& access, Tag tag, std::uint32_t immediate) {
  auto& send = context_.pool.New<SendOperation>(
      context_, *this, channel_, OutgoingMessage::Tagged(tag, {}, {.immediate = immediate}));
  send.header.id = next_id_++;
  send.notifies = &access;
  access.notification = &send;
  if (fences_ != nullptr) fences_->OnDone(access);
  Start(send);
}

void Sender::Start(SendOperation& send) {
  if (!refusal_.ok() && (send.notifies == nullptr || credit_denied_)) [[unlikely]] {
    Fail(send, channel_.failed() ? channel_.status() : refusal_, Delivery::kNotDelivered);
    return;
  }
  sends_.PushBack(send);
  // A notification belongs to an operation that is ahead of the fence.
  if (fences_ != nullptr && send.notifies == nullptr) [[unlikely]] {
    return fences_->Hold(send);
  }
  Release(send);
}

void Sender::Release(SendOperation& send) {
  if (credit_denied_) [[unlikely]] {
    return Fail(send, CreditDenial(), Delivery::kNotDelivered);
  }
  if (waiting_.empty() && channel_.open() && TakeTurn(send)) return;
  waiting_.PushBack(send);
  if (backlog_ != nullptr) {
    backlog_->Add(send);
    AnnounceWaiting();
  }
}

// Returns false if the message must wait for credit or for the lane.
bool Sender::TakeTurn(SendOperation& send) {
  SendCredit& credit = channel_.credit();
  if (send.stage != SendOperation::Stage::kWaiting) [[unlikely]] {  // Its RTS has gone out of turn.
    if (credit.Choose(kMessageOverhead, kMessageOverhead) == SendCredit::Plan::kWait) return false;
    credit.Spend(kMessageOverhead);
    channel_.SendControl({.type = FrameType::kInTurn, .id = send.header.id});
    Dequeue(send);
    return true;
  }

  MessageHeader header = send.header;
  if (header.length > context_.settings.eager_limit) header.flags |= MessageHeader::kReadyToSend;
  const std::uint64_t cost = CreditCost(header.payload_bytes());
  // Short of credit, a large eager message goes as a rendezvous, whose RTS costs less.
  const bool has_choice = !header.rendezvous() && header.length != 0 && EagerBalance(cost) != cost;
  const SendCredit::Plan plan =
      has_choice ? credit.Choose(EagerBalance(cost), CreditCost(header.descriptor_bytes()))
                 : credit.Choose(cost, cost);
  if (plan == SendCredit::Plan::kWait) return false;
  if (plan == SendCredit::Plan::kMinimal) header.flags |= MessageHeader::kReadyToSend;

  if (!Announce(send, header)) return false;
  credit.Spend(CreditCost(header.payload_bytes()));
  Dequeue(send);
  FinishIfSent(send);
  return true;
}

bool Sender::AnnounceOutOfTurn(SendOperation& send, std::uint32_t query) {
  MessageHeader header = send.header;
  header.flags |= MessageHeader::kOutOfTurn;
  if (header.length != 0 || !header.active()) header.flags |= MessageHeader::kReadyToSend;
  header.query = query;
  if (!Announce(send, header)) return false;
  backlog_->Remove(send);
  // An active message goes straight to its handler, and so needs no place in the order.
  if (header.active()) Dequeue(send);
  FinishIfSent(send);
  return true;
}

bool Sender::Announce(SendOperation& send, const MessageHeader& header) {
  Gather payload = send.pieces.all().First(header.payload_bytes());
  if (send.gpu != nullptr && !header.rendezvous()) [[unlikely]] {
    if (!send.gpu->StagePayload()) return false;
    payload = Gather(send.gpu->staged_payload());
  }
  if (!send.Transmit(header, payload)) return false;
  confirmations_.OnActivity();
  send.header.flags = header.flags;
  send.stage =
      header.rendezvous() ? SendOperation::Stage::kAwaitingCts : SendOperation::Stage::kSent;
  if (header.rendezvous()) ++channel_.counters().rendezvous_sends;
  if (header.awaits_answer()) awaiting_answer_.emplace(header.id, &send);
  return true;
}

void Sender::Dequeue(SendOperation& send) {
  if (!waiting_.Linked(send)) return;
  waiting_.Remove(send);
  if (backlog_ != nullptr) backlog_->Remove(send);
  if (waiting_.empty()) channel_.credit().CancelRequest();
}

void Sender::OnSendable() {
  if (refusal_.ok() && channel_.open() && fences_ == nullptr) {
    write_now_below_ =
        1 + std::min(context_.settings.eager_limit, channel_.session().lane().max_inline_payload());
  }
  if (!accesses_.empty()) confirmations_.OnActivity();  // Those from before the channel opened.
  // Taking turns keeps small messages moving beside bulk data, and the reverse.
  transfers_first_ = !transfers_first_;
  if (transfers_first_) transfers_.Pump(awaiting_answer_.size());
  AnnounceWaiting();
  if (!transfers_first_) transfers_.Pump(awaiting_answer_.size());
  SendDueBarriers();
}

void Sender::AnnounceWaiting() {
  const SendOperation* blocked = nullptr;
  do {
    while (!waiting_.empty() && TakeTurn(*waiting_.front())) {
    }
    if (backlog_ == nullptr) return;
    blocked = waiting_.front();
    // While credit flows, a message is better off waiting for its turn.
    if (channel_.credit().waiting() || backlog_->has_new_queries()) {
      backlog_->Serve([this](SendOperation& send, std::uint32_t query) {
        return AnnounceOutOfTurn(send, query);
      });
    }
  } while (waiting_.front() != blocked);  // The one that held up the rest has gone out of turn.
  if (waiting_.empty() && backlog_->unused()) backlog_.reset();
}

Backlog& Sender::backlog() {
  if (backlog_ == nullptr) {
    backlog_ = std::make_unique<Backlog>(context_.pool, channel_);
    for (SendOperation& send : waiting_) {
      if (send.stage == SendOperation::Stage::kWaiting) backlog_->Add(send);
    }
  }
  return *backlog_;
}

void Sender::OnLookahead(const Control& control) {
  if (channel_.close().outbound().ended) return;  // It crossed our last message.
  if (control.type == FrameType::kForget) {
    if (backlog_ != nullptr) backlog_->Forget();
    channel_.SendControl({.type = FrameType::kForgotten});
  } else if (!backlog().OnControl(control)) {
    return channel_.Violation("too many queries");
  }
  OnSendable();
}

// The send goes back to never having been announced.
void Sender::Recall(SendOperation& send) {
  if (!waiting_.Linked(send)) return;  // Its turn has come meanwhile.
  send.Reclaim();
  transfers_.Stop(send);
  awaiting_answer_.erase(send.header.id);
  channel_.SendControl({.type = FrameType::kWithdraw, .id = send.header.id});
  send.header.flags &= MessageHeader::kSynchronous | MessageHeader::kHoldingSuffices;
  backlog().Restore(send);
  send.stage = SendOperation::Stage::kWaiting;
}

void Sender::OnControl(const Control& control) {
  switch (control.type) {
    case FrameType::kCreditDenied: return OnCreditDenied();
    case FrameType::kQuery:
    case FrameType::kHandler:
    case FrameType::kPermit:
    case FrameType::kForget: return OnLookahead(control);
    default: break;
  }
  if (control.id >= next_id_) return channel_.Violation("an answer to something never sent");
  if (control.type == FrameType::kFlushed) return confirmations_.OnFlushed(control.id);

  const auto found = awaiting_answer_.find(control.id);
  if (found == awaiting_answer_.end()) return;  // Complete or withdrawn meanwhile.
  OnAnswer(*found->second, control);
  // That may have started a transfer, closed read windows, or freed the head of the queue.
  if (channel_.open()) OnSendable();
}

void Sender::OnAnswer(SendOperation& send, const Control& answer) {
  using enum SendOperation::Stage;
  const FrameType type = answer.type;
  const bool cleared =
      send.header.rendezvous() && (send.stage == kStreaming || send.stage == kSent);
  // The receiver has recalled an earlier RTS of this send, and these are about its read windows.
  const bool recalled = send.stage == kAwaitingCts || !send.header.rendezvous();
  if (recalled && (type == FrameType::kReadDone || type == FrameType::kPause)) return;
  if (type == FrameType::kDecline) {
    OnDecline(send, static_cast<DeclineReason>(answer.detail));
  } else if (type == FrameType::kReadDone) {
    transfers_.OnReadDone(send, answer);
  } else if (type == FrameType::kRecall) {
    Recall(send);
  } else if (type == FrameType::kClearToSend && send.stage == kAwaitingCts &&
             answer.value <= send.header.length) {
    transfers_.Start(send, answer);
  } else if (type == FrameType::kPause && cleared) {
    transfers_.Pause(send);
  } else if (type == FrameType::kReceived && send.stage == kSent) {
    send.Reclaim();
    if (send.gpu != nullptr) send.gpu->OnReceived();
    Finish(send);
  } else {
    channel_.Violation("an untimely answer");
  }
}

void Sender::OnDecline(SendOperation& send, DeclineReason reason) {
  send.Reclaim();
  if (reason == DeclineReason::kTruncated &&
      (send.header.flags & MessageHeader::kHoldingSuffices) != 0) {
    return Finish(send);
  }
  Status cause(Code::kDeclined, "the receiver declined or discarded the message");
  if (reason == DeclineReason::kClosing) {
    cause = {Code::kPeerClosed, "the peer closed without receiving the message"};
  } else if (reason == DeclineReason::kTruncated) {
    cause = {Code::kTruncated, "the receiver's buffer was too small"};
  }
  Fail(send, channel_.Attribute(cause), Delivery::kNotDelivered);
}

Status Sender::CreditDenial() const {
  return channel_.Attribute({Code::kPeerClosed, "the peer is closing and has no room for more"});
}

void Sender::OnCreditDenied() {
  const Status cause = CreditDenial();
  if (refusal_.ok()) Refuse(cause);
  credit_denied_ = true;
  for (SendOperation& send : waiting_) {
    // One whose RTS has gone out of turn gets an answer of its own.
    send.stage == SendOperation::Stage::kWaiting ? Fail(send, cause, Delivery::kNotDelivered)
                                                 : Dequeue(send);
  }
  SendDueBarriers();
}

void Sender::Withdraw(SendOperation& send, const Status& cause) {
  const MessageHeader& header = send.header;
  const bool all_left = send.Reclaim();
  // The lane delivers what it has taken, so dropping the Request cuts nothing short.
  const bool irrevocable = send.stage == SendOperation::Stage::kSent &&
                           (!header.awaits_answer() || header.answered_on_arrival());
  if (irrevocable && (send.dropped() || (all_left && !header.awaits_answer()))) return Finish(send);

  if (!irrevocable && send.stage != SendOperation::Stage::kWaiting) {
    channel_.SendControl(
        {.type = FrameType::kWithdraw, .detail = send.dropped() ? 1U : 0U, .id = header.id});
  }
  const bool held_up_others =
      !send.windows.empty() || send.gpu != nullptr || &send == waiting_.front();
  Fail(send, cause, send.delivery());
  if (held_up_others && channel_.open()) OnSendable();
}

// A rendezvous waits for kReceived: until then a cancelled receive may need the data again.
void Sender::FinishIfSent(SendOperation& send) {
  if (send.stage == SendOperation::Stage::kSent && send.frames_in_lane == 0 &&
      !send.header.awaits_answer()) {
    Finish(send);
  }
}

void Sender::Finish(SendOperation& send) {
  Count(send.header.length);
  Complete(send, {});
  if (!refusal_.ok() || confirmations_.has_unsent_flushes()) SendDueBarriers();
}

void Sender::Fail(SendOperation& send, const Status& cause, Delivery delivery) {
  const Status failure = cause.WithDelivery(delivery);
  if (cause.code() == Code::kPeerClosed && delivery == Delivery::kNotDelivered) {
    confirmations_.OnRefused(send.header.id);
  }
  if (send.dropped()) OnDropped(send.header.id);
  Complete(send, failure);
  SendDueBarriers();
}

[[gnu::always_inline]] inline void Sender::Complete(SendOperation& send, const Status& status) {
  Dequeue(send);
  sends_.Remove(send);
  if (send.header.awaits_answer()) awaiting_answer_.erase(send.header.id);
  transfers_.End(send);
  PendingAccess* const access = send.notifies;
  status.ok() ? send.Complete() : send.Complete(status);
  if (access == nullptr) return;
  std::exchange(access->notification, nullptr)->DropHandle();
  access->OnNotified(status);
}

Operation& Sender::Flush() {
  Operation& flush = confirmations_.AddFlush(next_id_++);
  return flush.Launch([this] { SendDueBarriers(); });
}

void Sender::Refuse(const Status& refusal) {
  refusal_ = refusal;
  write_now_below_ = 0;
}

void Sender::Shutdown(const Status& refusal) {
  if (refusal_.ok() || refusal.code() == Code::kClosed) Refuse(refusal);
  SendDueBarriers();
}

void Sender::SendDueBarriers() {
  // The peer may leave once it has our kFin, and so might never answer a flush that followed it.
  // Such a flush gets its outcome when the channel ends.
  if (!channel_.open() || channel_.close().outbound().finished) return;
  if (!refusal_.ok() && waiting_.empty() && accesses_.empty() && fences_ == nullptr) {
    channel_.SendEnd(confirmations_.any_dropped());
  }
  confirmations_.SendFlushesBelow(std::min(sends_.empty() ? next_id_ : sends_.front()->header.id,
                                           accesses_.empty() ? next_id_ : accesses_.front()->id));
  if (sends_.empty() && accesses_.empty() && fences_ == nullptr) channel_.SendFin();
}

void Sender::OnChannelEnded() {
  if (refusal_.ok()) Refuse(channel_.status());
  for (SendOperation& send : sends_) Fail(send, channel_.cause(), send.delivery());
  if (fences_ != nullptr) LiftFences();  // The accesses that they hold then fail.
  backlog_.reset();
  confirmations_.OnChannelEnded();
}

}  // namespace towline::core
