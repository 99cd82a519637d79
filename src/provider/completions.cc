#include "provider/completions.h"

#include <algorithm>

#include "provider/info.h"
#include "provider/tags.h"

namespace towline::provider {
namespace {

constexpr std::uint64_t kEntryFlags = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV |
                                      FI_READ | FI_WRITE | FI_MULTI_RECV;

// libfabric does not tell a sender what the receiver made of its message.
bool Arrived(Code code) { return code == Code::kDeclined || code == Code::kTruncated; }

bool IsUnconfirmed(const Ticket& transmit, const Completion& done) {
  return done.ok() && (transmit.flags & kConfirmingFlags) == 0;
}

}  // namespace

void Completions::Track(Request request, const Ticket& ticket) {
  request.done() ? Report(ticket, request.Wait()) : Follow(std::move(request), ticket);
}

bool Completions::TrackSend(Request request, const Ticket& ticket, Peer& peer) {
  if (!request.done()) {
    Follow(std::move(request), ticket);
    return true;
  }
  const Completion done = request.Wait();
  peer.has_unconfirmed |= IsUnconfirmed(ticket, done);
  ReportTransmit(ticket, done);
  return false;
}

void Completions::Follow(Request request, const Ticket& ticket) {
  const auto operation = Add(std::move(request), ticket);
  operation->request.OnComplete(
      [this, operation](const Completion& done) { Finish(operation, done); });
}

void Completions::Finish(Operations::Handle operation, const Completion& done) {
  const Ticket& ticket = operation->ticket;
  const bool concerns_peer = (ticket.flags & (FI_SEND | FI_INJECT)) != 0;
  if (Peer* peer = concerns_peer ? peers_.Find(ticket.peer, ticket.endpoint) : nullptr) {
    if ((ticket.flags & FI_INJECT) != 0) peer->OnInjectEnded(ticket.flags);
    peer->has_unconfirmed |= IsUnconfirmed(ticket, done);
  }
  Report(ticket, done);
  operations_.Remove(operation);
}

void Completions::Report(const Ticket& ticket, const Completion& done) {
  const CompletionQueue* queue = QueueFor(ticket.flags);
  if (queue == nullptr) return;
  if ((ticket.flags & (FI_RECV | FI_MULTI_RECV)) != 0) return ReportReceive(ticket, done);
  ReportTransmit(ticket, done);
}

void Completions::Count(std::uint64_t flags, bool succeeded, std::size_t bytes) {
  if ((flags & Bindings::kCounted) == 0 || (flags & FI_PEEK) != 0) return;
  if (Counter* counter = bindings_.counters[Bindings::CounterIndex(flags)]) {
    counter->Count(succeeded, bytes);
  }
}

void Completions::ReportTransmit(const Ticket& ticket, const Completion& done) {
  const bool ok = done.ok() || ((ticket.flags & FI_SEND) != 0 && Arrived(done.status.code()));
  Count(ticket.flags, ok, ticket.length);
  if (ok && (ticket.flags & FI_COMPLETION) == 0) return;
  bindings_.transmits->Push(
      {.entry = {.op_context = ticket.context, .flags = ticket.flags & kEntryFlags},
       .status = ok ? Status() : done.status});
}

void Completions::ReportReceive(const Ticket& ticket, const Completion& done) {
  const Envelope& envelope = done.envelope;
  const fi_addr_t source = SourceOf(envelope);
  peers_.OnMessageTaken(envelope.sender);
  Count(ticket.flags, done.ok(), envelope.length);
  if (done.ok() && (ticket.flags & FI_COMPLETION) == 0) return;
  CompletionQueue::Event event{.entry = {.op_context = ticket.context,
                                         .flags = ticket.flags & kEntryFlags,
                                         .buf = ticket.buffer},
                               .status = done.status};
  if (envelope.sender != WorkerId::kNone) {
    if (done.status.code() == Code::kTruncated) event.overflow = envelope.length - ticket.length;
    if (done.ok() || event.overflow != 0) event.entry.len = envelope.length - event.overflow;
    event.entry.tag = envelope.tag & kTagBits;
    event.entry.data = envelope.immediate;
    if ((envelope.tag & kHasDataBit) != 0) event.entry.flags |= FI_REMOTE_CQ_DATA;
    event.source = source;
  }
  bindings_.receives->Push(std::move(event));
}

void Completions::ReportRemote(std::uint64_t flags, std::size_t length, const Envelope& request) {
  if (Peer* peer = peers_.Find(request.sender, request.source)) peer->has_unconfirmed = true;
  Count(flags, true, length);
  if ((flags & FI_REMOTE_CQ_DATA) == 0 || bindings_.receives == nullptr) return;
  bindings_.receives->MakeRoom();
  bindings_.receives->Push({.entry = {.flags = flags, .len = length, .data = request.immediate},
                            .source = SourceOf(request)});
}

void Completions::Abandon() {
  bindings_ = {};
  operations_.CancelAll();
}

}  // namespace towline::provider
