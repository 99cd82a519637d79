#include "provider/transfers.h"

#include <algorithm>
#include <chrono>

#include "absl/container/inlined_vector.h"
#include "provider/info.h"

namespace towline::provider {
namespace {

constexpr std::size_t kMaxInjectsPending = 256;  // To one peer.
constexpr auto kStallBeforeExtraInject = std::chrono::milliseconds(10);
constexpr std::uint64_t kConfirmingFlags = FI_TRANSMIT_COMPLETE | kDeliveryFlags;
constexpr std::uint64_t kTicketFlags = FI_MSG | FI_TAGGED | FI_COMPLETION;
constexpr std::uint64_t kEntryFlags = FI_MSG | FI_TAGGED | FI_SEND | FI_RECV;

bool HasValidList(const fi_msg_tagged& message) {
  return message.iov_count <= kIovLimit && (message.msg_iov != nullptr || message.iov_count == 0);
}

template <typename Span>
struct Pieces {
  explicit Pieces(std::span<const iovec> pieces) {
    for (const iovec& piece : pieces) {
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
  if (!HasValidList(message)) return -FI_EINVAL;
  const Pieces<Bytes> pieces({message.msg_iov, message.iov_count});
  if ((flags & FI_INJECT) != 0 && pieces.size > kInjectSize) return -FI_EMSGSIZE;
  const Result<Peer*> peer = peers_.At(message.addr);
  if (!peer.ok()) return -ErrorNumber(peer.status());
  Endpoint& endpoint = (*peer)->endpoint;

  const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
  const Tag tag = ((flags & FI_MSG) != 0 ? kUntaggedBit : message.tag & kTagBits) |
                  (has_data ? kHasDataBit : 0);
  const SendOptions options{.immediate = has_data ? static_cast<std::uint32_t>(message.data) : 0,
                            .mode = ModeOf(flags)};
  Ticket ticket{message.context, FI_SEND | (flags & (kTicketFlags | FI_INJECT | kConfirmingFlags))};
  if ((flags & (FI_INJECT | kConfirmingFlags)) != 0) {
    ticket.peer = (*peer)->worker;
    ticket.endpoint = endpoint.id();
    ticket.tag = tag;
  }
  MakeRoom(*for_sends_);
  if ((flags & FI_INJECT) != 0) return Inject(**peer, pieces.list, options, ticket);
  Track(pieces.list.size() == 1 ? endpoint.Send(tag, pieces.list[0], options)
                                : endpoint.Send(tag, pieces.list, options),
        ticket, *for_sends_);
  return 0;
}

// The caller has no completion to wait for, and so may make no progress for a long time. Therefore
// the message is taken only once there is a connection, and is not left to be gathered with others.
int Transfers::Inject(Peer& peer, std::span<const Bytes> pieces, const SendOptions& options,
                      const Ticket& ticket) {
  Endpoint& endpoint = peer.endpoint;
  if (const Status status = endpoint.status(); !status.ok()) return -ErrorNumber(status);
  if (endpoint.transport().empty() || !MayInject(peer, ticket)) {
    worker_.Progress();
    return -FI_EAGAIN;
  }
  std::vector<std::byte>& copy = operations_.Next().injected;
  copy.clear();
  for (const Bytes piece : pieces) copy.insert(copy.end(), piece.begin(), piece.end());
  Request request = endpoint.Send(ticket.tag, copy, options);
  const bool pending = !request.done();
  if (pending) ++peer.injects_pending;
  Track(std::move(request), ticket, *for_sends_);
  if (pending) worker_.Progress();
  return 0;
}

// A slow receiver pushes back. But one that takes none of the waiting injects may need this message
// first, as in an MPI barrier, unless it could only receive it after one of those.
bool Transfers::MayInject(Peer& peer, const Ticket& ticket) const {
  if (peer.injects_pending < kMaxInjectsPending) return true;
  const auto now = std::chrono::steady_clock::now();
  if (!peer.stalled_since) peer.stalled_since = now;
  if (now - *peer.stalled_since < kStallBeforeExtraInject) return false;
  peer.stalled_since.reset();
  return !operations_.HasInjectLike(ticket);
}

int Transfers::Receive(const fi_msg_tagged& message, std::uint64_t flags) {
  if (for_receives_ == nullptr) return -FI_EOPNOTSUPP;
  // These take no data, and their list of buffers may be anything.
  const bool has_list = (flags & (FI_PEEK | FI_DISCARD)) == 0;
  if (has_list && !HasValidList(message)) return -FI_EINVAL;
  const Pieces<MutableBytes> pieces({message.msg_iov, has_list ? message.iov_count : 0});
  const Ticket ticket{message.context, FI_RECV | (flags & kTicketFlags), pieces.size};
  if ((flags & FI_PEEK) != 0) worker_.Progress();
  MakeRoom(*for_receives_);
  if ((flags & FI_PEEK) == 0 && (flags & (FI_CLAIM | FI_DISCARD)) != 0) {
    return ReceiveClaimed(pieces.list, flags, ticket);
  }
  const TagMatch match =
      (flags & FI_MSG) != 0
          ? TagMatch(kUntaggedBit, ~kHasDataBit)
          : TagMatch(message.tag & kTagBits, kUntaggedBit | (~message.ignore & kTagBits));
  if ((capabilities_ & FI_DIRECTED_RECV) == 0 || message.addr == FI_ADDR_UNSPEC) {
    return Match(worker_, match, pieces.list, flags, ticket);
  }
  const Result<Peer*> peer = peers_.At(message.addr);
  if (!peer.ok()) return -ErrorNumber(peer.status());
  return Match((*peer)->endpoint, match, pieces.list, flags, ticket);
}

int Transfers::Match(auto& source, TagMatch match, std::span<const MutableBytes> pieces,
                     std::uint64_t flags, const Ticket& ticket) {
  if ((flags & FI_PEEK) != 0) return Peek(source, match, flags, ticket);
  Track(pieces.size() == 1 ? source.Receive(match, pieces[0]) : source.Receive(match, pieces),
        ticket, *for_receives_);
  return 0;
}

int Transfers::Peek(auto& source, TagMatch match, std::uint64_t flags, const Ticket& ticket) {
  const bool keep = (flags & (FI_CLAIM | FI_DISCARD)) == FI_CLAIM;
  if (keep && (ticket.context == nullptr || claimed_.contains(ticket.context))) return -FI_EINVAL;
  const Result<Envelope> envelope = source.Probe(match);
  Completion outcome{envelope.status(), *envelope};
  if (envelope.ok() && (flags & (FI_CLAIM | FI_DISCARD)) != 0) {
    Message discarded;
    Request claim = source.Claim(match, keep ? claimed_[ticket.context] : discarded);
    outcome = claim.TryCancel() ? Completion{Status(Code::kNoMessage)} : claim.Wait();
    if (keep && !outcome.ok()) claimed_.erase(ticket.context);
  }
  Report(ticket, outcome);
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
    Track(claim.mapped().Receive(pieces), ticket, *for_receives_);
  }
  return 0;
}

void Transfers::MakeRoom(CompletionQueue& queue) {
  queue.MakeRoom();
  operations_.Next();
}

void Transfers::Track(Request request, const Ticket& ticket, CompletionQueue& queue) {
  if (request.done()) return Report(ticket, request.Wait());
  const auto operation = operations_.Add(ticket, std::move(request), queue);
  operation->request.OnComplete(
      [this, operation](const Completion& done) { Finish(operation, done); });
}

void Transfers::Finish(Operations::Handle operation, const Completion& done) {
  const Ticket& ticket = operation->ticket;
  if (Peer* peer = (ticket.flags & FI_INJECT) != 0 ? PeerOf(ticket) : nullptr) {
    --peer->injects_pending;
    peer->stalled_since.reset();
  }
  Report(ticket, done);
  operations_.Remove(operation);
}

void Transfers::Report(const Ticket& ticket, const Completion& done) {
  const bool sent = (ticket.flags & FI_SEND) != 0;
  const bool ok = done.ok() || (sent && Arrived(done.status.code()));
  CompletionQueue* queue = sent ? for_sends_ : for_receives_;
  if (queue == nullptr) return;
  if (!sent) peers_.OnMessageTaken(done.envelope.sender);
  if ((ticket.flags & kConfirmingFlags) != 0 && done.ok()) {
    if (Peer* peer = PeerOf(ticket)) ++peer->sends_confirmed;
  }
  if (ok && (ticket.flags & FI_COMPLETION) == 0) return;
  CompletionQueue::Event event{
      .entry = {.op_context = ticket.context, .flags = ticket.flags & kEntryFlags},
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
