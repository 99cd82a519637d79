#include "core/protocol/sender.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace towline::core {

namespace {

// Below this, copying costs less than registering.
constexpr std::size_t kMinLoanBytes = std::size_t{64} << 10;

}  // namespace

struct Sender::OpenLoan : ListLink<OpenLoan> {
  OpenLoan(Registration registration, std::uint64_t offset)
      : registration(std::move(registration)), offset(offset) {}

  const Registration registration;
  const std::uint64_t offset;
};

struct Sender::Send final : Operation, SendToken, ListLink<Sender>, ListLink<InQueue> {
  enum class Stage : std::uint8_t { kWaiting, kOffered, kStreaming, kSent };

  Send(Sender& sender, Tag tag, BufferList<Bytes> pieces)
      : Operation(sender.context_), sender(sender), header{.tag = tag}, pieces(std::move(pieces)) {}

  // Until its last byte is in the lane or lent, no receive can complete with it.
  Delivery delivery() const {
    return stage == Stage::kSent ? Delivery::kUnknown : Delivery::kNotDelivered;
  }

  bool has_begun() const override { return stage != Stage::kWaiting; }
  std::uint64_t offset() const { return header.length - unsent.size(); }

  void OnSent() override {
    --frames_in_lane;
    sender.FinishIfSent(*this);
  }
  void Interrupt(Code why) override { sender.Withdraw(*this, why); }
  void Recycle() override { context().pool.Delete(*this); }

  Sender& sender;
  Stage stage = Stage::kWaiting;
  bool may_lend = true;
  std::uint32_t frames_in_lane = 0;
  MessageHeader header;
  BufferList<Bytes> pieces;  // The descriptor, then the data.
  PooledArray<std::byte> descriptor;
  Gather unsent;  // While streaming.
  IntrusiveList<OpenLoan, OpenLoan> loans;
  Hold* notifies = nullptr;
};

// A flush or a close: it confirms the sends with lower ids.
struct Sender::Confirmation final : Operation, ListLink<Sender> {
  Confirmation(Sender& sender, bool closes)
      : Operation(sender.context_),
        channel(sender.channel_),
        id(sender.next_id_++),
        closes(closes) {}

  void Conclude(Status verdict) {
    ListLink<Sender>::Unlink();
    Complete(std::move(verdict));
  }

  void Interrupt(Code why) override {
    // Aborting concludes this operation too.
    if (closes) return channel.Abort({why, "the peer had not confirmed the close"});
    Conclude(channel.Attribute({why, "the peer had not confirmed the flush"})
                 .WithDelivery(Delivery::kUnknown));
  }
  void Recycle() override { context().pool.Delete(*this); }

  Channel& channel;
  const std::uint64_t id;
  const bool closes;
};

Operation& Sender::SendTagged(Tag tag, std::span<const Bytes> data, const SendOptions& options) {
  return Start(context_.pool.New<Send>(*this, tag, BufferList<Bytes>(context_.pool, data)),
               options);
}

Operation& Sender::SendActive(HandlerId handler, Bytes header, std::span<const Bytes> segments,
                              const SendOptions& options) {
  if (header.size() > kMaxHeaderBytes || segments.size() > kMaxSegments) {
    const Status refusal(
        Code::kLimit,
        absl::StrFormat("an active message takes a header of up to %d bytes and %d segments, not "
                        "%d and %d",
                        kMaxHeaderBytes, kMaxSegments, header.size(), segments.size()));
    return Operation::Completed(context_, refusal.WithDelivery(Delivery::kNotDelivered));
  }
  PooledArray<std::byte> descriptor(context_.pool,
                                    (segments.size() * sizeof(std::uint64_t)) + header.size());
  std::byte* out = descriptor.span().data();
  for (const Bytes segment : segments) {
    Store<std::uint64_t>(out, segment.size());
    out += sizeof(std::uint64_t);
  }
  std::ranges::copy(header, out);

  PooledArray<Bytes> pieces(context_.pool, 1 + segments.size());
  pieces.span().front() = descriptor.span();
  std::ranges::copy(segments, pieces.span().begin() + 1);

  Send& send = context_.pool.New<Send>(*this, handler, BufferList<Bytes>(std::move(pieces)));
  send.descriptor = std::move(descriptor);
  send.header.flags = MessageHeader::kActive;
  send.header.segments = static_cast<std::uint32_t>(segments.size());
  send.header.header_bytes = static_cast<std::uint32_t>(header.size());
  return Start(send, options);
}

Status Sender::Admit(Hold& hold) {
  if (!refusal_.ok()) return channel_.failed() ? channel_.status() : refusal_;
  hold.id = next_id_++;
  holds_.PushBack(hold);
  announced_any_ = announced_any_ || channel_.open();
  return {};
}

void Sender::Notify(Hold& hold, Tag tag, std::uint32_t immediate) {
  auto& send = context_.pool.New<Send>(*this, tag, BufferList<Bytes>());
  send.notifies = &hold;
  hold.notice = &send;
  Start(send, {.immediate = immediate});
}

Operation& Sender::Start(Send& send, const SendOptions& options) {
  MessageHeader& header = send.header;
  header.id = next_id_++;
  header.length = send.pieces.all().size() - header.descriptor_bytes();
  header.immediate = options.immediate;
  if (options.mode == SendMode::kSynchronous) {
    header.flags |= MessageHeader::kSynchronous;
  } else if (options.mode == SendMode::kConfirmed) {
    header.flags |= MessageHeader::kSynchronous | MessageHeader::kHoldingSuffices;
  }

  if (!refusal_.ok() && (send.notifies == nullptr || denied_)) [[unlikely]] {
    Fail(send, channel_.failed() ? channel_.status() : refusal_, Delivery::kNotDelivered);
    return send;
  }
  unsettled_.PushBack(send);
  if (!waiting_.empty() || !channel_.open() || !Announce(send)) waiting_.PushBack(send);
  return send;
}

// Returns false if the message must wait for credit or for the lane.
bool Sender::Announce(Send& send) {
  MessageHeader header = send.header;
  const bool may_be_eager = header.length <= context_.settings.eager_limit;
  const std::uint64_t offer_cost = CreditCost(header.descriptor_bytes());
  const std::uint64_t eager_cost = may_be_eager ? CreditCost(header.payload_bytes()) : offer_cost;
  const SendCredit::Plan plan = channel_.credit().Choose(eager_cost, offer_cost);
  if (plan == SendCredit::Plan::kWait) return false;
  if (plan == SendCredit::Plan::kOffer || !may_be_eager) header.flags |= MessageHeader::kOffer;

  if (!Transmit(send, header.Encode(), send.pieces.all().First(header.payload_bytes())))
    return false;
  channel_.credit().Spend(header.offer() ? offer_cost : eager_cost);
  announced_any_ = true;
  waiting_.Remove(send);
  send.header.flags = header.flags;
  send.stage = header.offer() ? Send::Stage::kOffered : Send::Stage::kSent;
  if (header.offer()) ++channel_.counters().rendezvous_sends;
  if (header.awaits_answer()) awaiting_answer_.emplace(header.id, &send);
  FinishIfSent(send);
  return true;
}

bool Sender::Transmit(Send& send, const EncodedHeader& header, Gather payload) {
  const Lane::SendResult result = channel_.Send(header, payload, send);
  if (result == Lane::SendResult::kPending) ++send.frames_in_lane;
  return result != Lane::SendResult::kBusy;
}

void Sender::OnSendable() {
  announced_any_ = announced_any_ || !holds_.empty();  // Those from before the channel opened.
  // Taking turns keeps small messages moving beside bulk data, and the reverse.
  chunks_first_ = !chunks_first_;
  if (chunks_first_) StreamChunks();
  AnnounceWaiting();
  if (!chunks_first_) StreamChunks();
  Settle();
}

void Sender::AnnounceWaiting() {
  while (!waiting_.empty() && Announce(*waiting_.front())) {
  }
}

void Sender::StreamChunks() {
  while (Send* send = streaming_.front()) {
    if (!SendChunk(*send)) return;
    if (!send->unsent.empty()) continue;
    streaming_.Remove(*send);
    send->stage = Send::Stage::kSent;
    FinishIfSent(*send);
  }
}

// Returns false if it must wait for the lane, or for a loan to come back.
bool Sender::SendChunk(Send& send) {
  if (Registrar* device = channel_.lane().device().registrar; device != nullptr && send.may_lend) {
    const Bytes run = Gather(send.unsent).Next(Loan::kMaxBytes);
    if (run.size() >= kMinLoanBytes)
      return open_loans_ < Loan::kMaxOpen && Lend(send, *device, run);
  }
  const Gather chunk = send.unsent.First(channel_.lane().chunk_bytes());
  const Control header{.type = FrameType::kChunk, .id = send.header.id, .value = send.offset()};
  if (!Transmit(send, header.Encode(), chunk)) return false;
  send.unsent.Skip(chunk.size());
  return true;
}

// Each loan is registered afresh, so that cancelling the send can revoke it (G2).
bool Sender::Lend(Send& send, Registrar& device, Bytes run) {
  Result<Registration> registration = device.Register(
      {const_cast<std::byte*>(run.data()), run.size()}, {.get = true}, Registrar::Term::kLoan);
  if (!registration.ok()) {
    channel_.Log(LogLevel::kDebug, "op=send copies its data: %s", registration.status().ToString());
    send.may_lend = false;
    return true;
  }
  const Loan header{send.header.id, send.offset(), static_cast<std::uint32_t>(run.size()),
                    registration->key()};
  if (!Transmit(send, header.Encode(), {})) return false;
  send.loans.PushBack(context_.pool.New<OpenLoan>(*std::move(registration), header.offset));
  ++open_loans_;
  send.unsent.Skip(run.size());
  return true;
}

void Sender::OnPulled(Send& send, const Control& answer) {
  if (answer.detail != 0) {
    return channel_.Abort(
        {Code::kDevice,
         "an RDMA read of a message met a remote access error, though its key was live"});
  }
  for (OpenLoan& loan : send.loans) {
    if (loan.offset != answer.value) continue;
    EndLoan(loan);
    FinishIfSent(send);
    return StreamChunks();
  }
  channel_.Violation("the return of a loan never made");
}

void Sender::EndLoan(OpenLoan& loan) {
  --open_loans_;
  context_.pool.Delete(loan);
}

void Sender::OnAnswer(const Control& answer) {
  if (answer.type == FrameType::kDenied) return OnDenied();
  if (answer.id >= next_id_) return channel_.Violation("an answer to something never sent");
  if (answer.type == FrameType::kFlushed) return OnFlushed(answer.id);

  const auto found = awaiting_answer_.find(answer.id);
  if (found == awaiting_answer_.end()) return;  // Complete or withdrawn meanwhile.
  Send& send = *found->second;
  if (answer.type == FrameType::kDecline) {
    OnDecline(send, static_cast<DeclineReason>(answer.detail));
    StreamChunks();  // Its loans are free for others.
  } else if (answer.type == FrameType::kPulled) {
    OnPulled(send, answer);
  } else if (answer.type == FrameType::kAccept && send.stage == Send::Stage::kOffered) {
    send.stage = Send::Stage::kStreaming;
    send.unsent = send.pieces.all();
    send.unsent.Skip(send.header.descriptor_bytes());
    streaming_.PushBack(send);
    StreamChunks();
  } else if (answer.type == FrameType::kReceived && send.stage == Send::Stage::kSent) {
    Reclaim(send);
    Finish(send);
  } else {
    channel_.Violation("an answer out of turn");
  }
}

void Sender::OnDecline(Send& send, DeclineReason reason) {
  Reclaim(send);
  if (reason == DeclineReason::kTruncated &&
      (send.header.flags & MessageHeader::kHoldingSuffices) != 0) {
    return Finish(send);
  }
  Status cause(Code::kDeclined, "the receiver declined the message or cancelled its receive");
  if (reason == DeclineReason::kClosing) {
    cause = {Code::kPeerClosed, "the peer closed without receiving the message"};
  } else if (reason == DeclineReason::kTruncated) {
    cause = {Code::kTruncated, "the receiver's buffer was too small"};
  }
  Fail(send, channel_.Attribute(cause), Delivery::kNotDelivered);
}

void Sender::OnDenied() {
  const Status cause =
      channel_.Attribute({Code::kPeerClosed, "the peer is closing and has no room for more"});
  if (refusal_.ok()) refusal_ = cause;
  denied_ = true;
  for (Send& send : waiting_) Fail(send, cause, Delivery::kNotDelivered);
  Settle();
}

void Sender::Withdraw(Send& send, Code why) {
  const bool all_left = Reclaim(send);
  const bool lends = !send.loans.empty();
  const bool irrevocable = send.stage == Send::Stage::kSent && !send.header.synchronous() && !lends;
  if (irrevocable && all_left) return Finish(send);
  if (!irrevocable && send.stage != Send::Stage::kWaiting) {
    channel_.SendControl({.type = FrameType::kWithdraw, .id = send.header.id});
  }
  const bool held_up_others = lends || &send == waiting_.front();
  Fail(send, channel_.Attribute(Status(why)), send.delivery());
  if (held_up_others && channel_.open()) OnSendable();
}

// Takes the send's buffers back from the lane. Returns whether its frames had all left.
bool Sender::Reclaim(Send& send) {
  return std::exchange(send.frames_in_lane, 0) == 0 || channel_.lane().Abandon(send);
}

void Sender::FinishIfSent(Send& send) {
  if (send.stage == Send::Stage::kSent && send.frames_in_lane == 0 && send.loans.empty() &&
      !send.header.synchronous()) {
    Finish(send);
  }
}

void Sender::Finish(Send& send) {
  Count(send.header.length);
  Complete(send, {});
  if (!refusal_.ok() || !unsent_flushes_.empty()) Settle();
}

void Sender::Fail(Send& send, const Status& cause, Delivery delivery) {
  const Status failure = cause.WithDelivery(delivery);
  if (context_.log.enabled(LogLevel::kDebug)) {
    channel_.Log(LogLevel::kDebug, "op=send tag=%#x length=%d failed: %s", send.header.tag,
                 send.header.length, failure.ToString());
  }
  if (cause.code() == Code::kPeerClosed && delivery == Delivery::kNotDelivered) {
    first_loss_ = std::min(send.header.id, first_loss_);
  }
  if (send.dropped()) OnDropped(send.header.id);
  Complete(send, failure);
  Settle();
}

void Sender::Complete(Send& send, const Status& status) {
  unsettled_.Remove(send);
  waiting_.Remove(send);  // Or from streaming_: they share the link.
  if (send.header.awaits_answer()) awaiting_answer_.erase(send.header.id);
  for (OpenLoan& loan : send.loans) EndLoan(loan);
  Hold* const hold = send.notifies;
  status.ok() ? send.Complete() : send.Complete(status);
  if (hold == nullptr) return;
  std::exchange(hold->notice, nullptr)->DropHandle();
  hold->OnNotified(status);
}

Operation& Sender::Flush() {
  if (channel_.ended()) return Operation::Completed(context_, FinalVerdict(next_id_));
  auto& flush = context_.pool.New<Confirmation>(*this, false);
  unsent_flushes_.PushBack(flush);
  Settle();
  return flush;
}

Operation& Sender::AwaitClose() {
  if (channel_.ended()) return Operation::Completed(context_, FinalVerdict(next_id_));
  auto& close = context_.pool.New<Confirmation>(*this, true);
  closes_.PushBack(close);
  return close;
}

void Sender::Shutdown(const Status& refusal) {
  if (refusal_.ok() || refusal.code() == Code::kClosed) refusal_ = refusal;
  Settle();
}

void Sender::Settle() {
  if (!channel_.open()) return;
  if (!refusal_.ok() && waiting_.empty() && holds_.empty()) channel_.SendEnd();
  // Nothing may follow our kFin unasked, so flushes then wait for the end of the channel.
  if (channel_.close_state().outbound.finished) return;
  for (Confirmation& flush : unsent_flushes_) {
    if (!unsettled_.empty() && unsettled_.front()->header.id < flush.id) break;
    if (!holds_.empty() && holds_.front()->id < flush.id) break;
    sent_flushes_.PushBack(flush);
    channel_.SendControl({.type = FrameType::kFlush, .id = flush.id});
  }
  if (channel_.closing() && unsettled_.empty() && holds_.empty()) channel_.SendFin();
}

void Sender::OnFlushed(std::uint64_t id) {
  for (Confirmation& flush : sent_flushes_) {
    if (flush.id > id) break;
    flush.Conclude(Verdict(flush.id, true));
  }
}

void Sender::Abandon() {
  if (refusal_.ok()) refusal_ = channel_.status();
  for (Send& send : unsettled_) Fail(send, channel_.cause(), send.delivery());
  for (auto* list : {&sent_flushes_, &unsent_flushes_, &closes_}) {
    for (Confirmation& waiter : *list) waiter.Conclude(FinalVerdict(waiter.id));
  }
}

Status Sender::Verdict(std::uint64_t id, bool confirmed) const {
  if (!confirmed) {
    return channel_.cause().WithDelivery(announced_any_ ? Delivery::kUnknown
                                                        : Delivery::kNotDelivered);
  }
  if (first_loss_ < id) {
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

Status Sender::FinalVerdict(std::uint64_t id) const {
  const bool confirmed = channel_.close_state().outbound.confirmed;
  return Verdict(id, confirmed || (!channel_.failed() && !announced_any_));
}

}  // namespace towline::core
