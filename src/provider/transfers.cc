#include "provider/transfers.h"

#include <algorithm>
#include <tuple>

#include "absl/container/inlined_vector.h"

namespace towline::provider {
namespace {

constexpr std::size_t kMaxInjectsPending = 256;  // To one peer.
constexpr std::uint64_t kTicketFlags = FI_MSG | FI_TAGGED | FI_COMPLETION | FI_INJECT;

template <typename Span>
struct Pieces {
  explicit Pieces(const fi_msg_tagged& message) {
    for (const iovec& piece : std::span(message.msg_iov, message.iov_count)) {
      list.emplace_back(static_cast<std::byte*>(piece.iov_base), piece.iov_len);
      size += piece.iov_len;
    }
  }

  absl::InlinedVector<Span, 4> list;
  std::size_t size = 0;
};

// libfabric does not tell a sender what the receiver made of its message.
bool Arrived(Code code) { return code == Code::kDeclined || code == Code::kTruncated; }

SendMode ModeOf(std::uint64_t flags) {
  if ((flags & kDeliveryFlags) != 0) return SendMode::kSynchronous;
  return (flags & FI_TRANSMIT_COMPLETE) != 0 ? SendMode::kConfirmed : SendMode::kStandard;
}

}  // namespace

int Transfers::Send(const fi_msg_tagged& message, std::uint64_t flags) {
  if (for_sends_ == nullptr) return -FI_EOPNOTSUPP;
  if (message.iov_count > kIovLimit) return -FI_EINVAL;
  const Pieces<Bytes> pieces(message);
  if ((flags & FI_INJECT) != 0 && pieces.size > kInjectSize) return -FI_EMSGSIZE;
  const Result<Endpoint*> peer = peers_.At(message.addr);
  if (!peer.ok()) return -ErrorNumber(peer.status().code());

  const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
  const Tag tag = ((flags & FI_MSG) != 0 ? kUntaggedBit : message.tag & kTagBits) |
                  (has_data ? kHasDataBit : 0);
  const SendOptions options{.immediate = has_data ? static_cast<std::uint32_t>(message.data) : 0,
                            .mode = ModeOf(flags)};
  const Ticket ticket{message.context, FI_SEND | (flags & kTicketFlags)};
  if ((flags & FI_INJECT) != 0) return Inject(**peer, pieces.list, tag, options, ticket);
  Track(pieces.list.size() == 1 ? (*peer)->Send(tag, pieces.list[0], options)
                                : (*peer)->Send(tag, pieces.list, options),
        ticket);
  return 0;
}

// The caller has no completion to wait for, and so may make no progress for a long time. Therefore
// the message is taken only once there is a connection, and is not left to be gathered with others.
int Transfers::Inject(Endpoint& peer, std::span<const Bytes> pieces, Tag tag,
                      const SendOptions& options, const Ticket& ticket) {
  if (const Status status = peer.status(); !status.ok()) return -ErrorNumber(status.code());
  const auto pending = injects_pending_.find(peer.id());
  if (peer.transport().empty() ||
      (pending != injects_pending_.end() && pending->second == kMaxInjectsPending)) {
    worker_.Progress();
    return -FI_EAGAIN;
  }
  const auto operation = operations_.Add(ticket);
  std::vector<std::byte>& copy = operation->injected;
  copy.clear();
  for (const Bytes piece : pieces) copy.insert(copy.end(), piece.begin(), piece.end());
  operation->request = peer.Send(tag, copy, options);
  if (operation->request.done()) {
    Finish(operation, operation->request.Wait());
    return 0;
  }
  ++injects_pending_[peer.id()];
  operation->request.OnComplete([this, operation, id = peer.id()](const Completion& done) {
    if (--injects_pending_[id] == 0) injects_pending_.erase(id);
    Finish(operation, done);
  });
  worker_.Progress();
  return 0;
}

int Transfers::Receive(const fi_msg_tagged& message, std::uint64_t flags) {
  if (for_receives_ == nullptr) return -FI_EOPNOTSUPP;
  if (message.iov_count > kIovLimit) return -FI_EINVAL;
  const Pieces<MutableBytes> pieces(message);
  const Ticket ticket{message.context, FI_RECV | (flags & kTicketFlags), pieces.size};
  if ((flags & FI_PEEK) != 0) {
    worker_.Progress();
  } else if ((flags & (FI_CLAIM | FI_DISCARD)) != 0) {
    return ReceiveClaimed(pieces.list, flags, ticket);
  }
  const TagMatch match =
      (flags & FI_MSG) != 0
          ? TagMatch(kUntaggedBit, ~kHasDataBit)
          : TagMatch(message.tag & kTagBits, kUntaggedBit | (~message.ignore & kTagBits));
  if ((capabilities_ & FI_DIRECTED_RECV) == 0 || message.addr == FI_ADDR_UNSPEC) {
    return Match(worker_, match, pieces.list, flags, ticket);
  }
  const Result<Endpoint*> peer = peers_.At(message.addr);
  if (!peer.ok()) return -ErrorNumber(peer.status().code());
  return Match(**peer, match, pieces.list, flags, ticket);
}

int Transfers::Match(auto& source, TagMatch match, std::span<const MutableBytes> pieces,
                     std::uint64_t flags, const Ticket& ticket) {
  if ((flags & FI_PEEK) == 0) {
    Track(pieces.size() == 1 ? source.Receive(match, pieces[0]) : source.Receive(match, pieces),
          ticket);
    return 0;
  }
  const bool keep = (flags & (FI_CLAIM | FI_DISCARD)) == FI_CLAIM;
  if (keep && (ticket.context == nullptr || claimed_.contains(ticket.context))) return -FI_EINVAL;
  const Result<Envelope> envelope = source.Probe(match);
  if (envelope.ok() && (flags & (FI_CLAIM | FI_DISCARD)) != 0) {
    Message message;
    std::ignore = source.Claim(match, message);  // It is there, so this is done at once.
    if (keep) claimed_.emplace(ticket.context, std::move(message));
  }
  Report(ticket, {envelope.status(), *envelope});
  return 0;
}

int Transfers::ReceiveClaimed(std::span<const MutableBytes> pieces, std::uint64_t flags,
                              const Ticket& ticket) {
  if ((flags & FI_CLAIM) == 0) return -FI_EBADFLAGS;
  auto claim = claimed_.extract(ticket.context);
  if (claim.empty()) return -FI_EINVAL;
  if ((flags & FI_DISCARD) != 0) {
    Report(ticket, {Status(), claim.mapped().envelope()});
  } else {
    Track(claim.mapped().Receive(pieces), ticket);
  }
  return 0;
}

void Transfers::Track(Request request, const Ticket& ticket) {
  if (request.done()) return Report(ticket, request.Wait());
  const auto operation = operations_.Add(ticket);
  operation->request = std::move(request);
  operation->request.OnComplete(
      [this, operation](const Completion& done) { Finish(operation, done); });
}

void Transfers::Finish(Operations::Handle operation, const Completion& done) {
  Report(operation->ticket, done);
  operations_.Remove(operation);
}

void Transfers::Report(const Ticket& ticket, const Completion& done) {
  const bool sent = (ticket.flags & FI_SEND) != 0;
  const bool ok = done.ok() || (sent && Arrived(done.status.code()));
  CompletionQueue* queue = sent ? for_sends_ : for_receives_;
  if (queue == nullptr) return;
  if (!sent) peers_.OnMessageTaken(done.envelope.sender);
  if (ok && (ticket.flags & FI_COMPLETION) == 0) return;
  CompletionQueue::Event event{
      .entry = {.op_context = ticket.context, .flags = ticket.flags & ~(FI_COMPLETION | FI_INJECT)},
      .status = ok ? Status() : done.status};
  if (const Envelope& envelope = done.envelope; !sent && envelope.sender != WorkerId::kNone) {
    if (done.status.code() == Code::kTruncated) event.overflow = envelope.length - ticket.capacity;
    event.entry.len = envelope.length - event.overflow;
    event.entry.tag = envelope.tag & kTagBits;
    event.entry.data = envelope.immediate;
    if ((envelope.tag & kHasDataBit) != 0) event.entry.flags |= FI_REMOTE_CQ_DATA;
    if ((capabilities_ & FI_SOURCE) != 0) event.source = peers_.IndexOf(envelope.sender);
  }
  queue->Push(std::move(event));
}

void Transfers::Abandon() {
  for_sends_ = for_receives_ = nullptr;
  operations_.CancelAll();
  claimed_.clear();
}

}  // namespace towline::provider
