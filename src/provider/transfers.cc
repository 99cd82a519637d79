#include "provider/transfers.h"

#include <chrono>

#include "provider/info.h"
#include "provider/tags.h"

namespace towline::provider {
namespace {

constexpr auto kStallBeforeExtraInject = std::chrono::milliseconds(10);
constexpr std::uint64_t kTicketFlags = FI_MSG | FI_TAGGED | FI_COMPLETION;

BufferList<iovec> BuffersOf(const fi_msg_tagged& message) {
  return {message.msg_iov, message.desc, message.iov_count};
}

// A message that the peer's library holds counts as delivered, by fi_cq(3).
SendMode ModeOf(std::uint64_t flags) {
  if ((flags & FI_MATCH_COMPLETE) != 0) return SendMode::kSynchronous;
  return (flags & kConfirmingFlags) != 0 ? SendMode::kConfirmed : SendMode::kStandard;
}

}  // namespace

int Transfers::Send(const fi_msg_tagged& message, std::uint64_t flags) {
  if ((capabilities_ & FI_SEND) == 0) return -FI_EOPNOTSUPP;
  if (!BuffersOf(message).valid()) return -FI_EINVAL;
  Pieces<Bytes> pieces(BuffersOf(message), capabilities_);
  std::vector<std::byte> staged;
  if ((flags & FI_INJECT) != 0) {
    if (pieces.size > kInjectSize) return -FI_EMSGSIZE;
    if (const int error = staging_.BringToHost(pieces, staged); error != 0) return error;
  }
  Peer* peer = nullptr;
  if (const int error = peers_.Reach(message.addr, peer); error != 0) return error;

  const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
  const SendOptions options{.immediate = has_data ? static_cast<std::uint32_t>(message.data) : 0,
                            .mode = ModeOf(flags),
                            .memory = pieces.memory};
  const Ticket ticket{.context = message.context,
                      .flags = FI_SEND | (flags & (kTicketFlags | FI_INJECT | kConfirmingFlags)),
                      .length = pieces.size,
                      .peer = peer->worker,
                      .endpoint = peer->id,
                      .tag = ((flags & FI_MSG) != 0 ? kUntaggedBit : message.tag & kTagBits) |
                             (has_data ? kHasDataBit : 0)};
  if ((flags & FI_INJECT) != 0) return Inject(*peer, pieces, options, ticket);
  completions_.Prepare(FI_SEND);
  completions_.TrackSend(
      pieces.Use([&](const auto& data) { return peer->endpoint.Send(ticket.tag, data, options); }),
      ticket, *peer);
  return 0;
}

// The caller has no completion to wait for, and so may make no progress for a long time. Therefore
// the message is taken only once there is a connection, and is not left to be gathered with others.
int Transfers::Inject(Peer& peer, const Pieces<Bytes>& pieces, const SendOptions& options,
                      const Ticket& ticket) {
  if (const int error = peers_.RequireConnection(peer); error != 0) return error;
  if (!MayInject(peer, ticket)) return peers_.TryLater();
  std::vector<std::byte>& copy = completions_.Prepare(FI_SEND).injected;
  copy.clear();
  pieces.AppendTo(copy);
  if (completions_.TrackSend(peer.endpoint.Send(ticket.tag, copy, options), ticket, peer)) {
    ++peer.injects_pending;
    peers_.Progress();
  }
  return 0;
}

// A slow receiver pushes back. But one that takes none of the waiting injects may need this message
// first, as in an MPI barrier, unless it could only receive it after one of those.
bool Transfers::MayInject(Peer& peer, const Ticket& ticket) const {
  if (peer.injects_pending < Peer::kMaxInjectsPending) return true;
  const auto now = std::chrono::steady_clock::now();
  if (!peer.stalled_since) peer.stalled_since = now;
  if (now - *peer.stalled_since < kStallBeforeExtraInject) return false;
  peer.stalled_since.reset();
  return !completions_.operations().HasInjectLike(ticket);
}

int Transfers::Receive(const fi_msg_tagged& message, std::uint64_t flags) {
  if ((capabilities_ & FI_RECV) == 0) return -FI_EOPNOTSUPP;
  // These take no data, and their list of buffers may be anything.
  const bool has_list = (flags & (FI_PEEK | FI_DISCARD)) == 0;
  const BufferList<iovec> buffers = has_list ? BuffersOf(message) : BufferList<iovec>();
  const bool untagged = (flags & FI_MSG) != 0;
  const std::uint64_t many = untagged ? flags & FI_MULTI_RECV : 0;
  if (!buffers.valid() || (many != 0 && buffers.count != 1)) return -FI_EINVAL;
  Pieces<MutableBytes> pieces(buffers, capabilities_);
  const Ticket ticket{.context = message.context,
                      .flags = FI_RECV | many | (flags & (kTicketFlags | FI_PEEK)),
                      .length = pieces.size};
  if ((flags & FI_PEEK) == 0 && (flags & (FI_CLAIM | FI_DISCARD)) != 0) {
    return ReceiveClaimed(pieces, flags, ticket);
  }
  Peer* peer = nullptr;
  if ((capabilities_ & FI_DIRECTED_RECV) != 0 && message.addr != FI_ADDR_UNSPEC) {
    if (const int error = peers_.ReachSender(message.addr, peer); error != 0) return error;
  }
  completions_.Prepare(FI_RECV);
  if (untagged && (many != 0 || !multi_receives_.empty())) {
    multi_receives_.Post(peer == nullptr ? nullptr : &peer->endpoint, std::move(pieces), ticket);
    return 0;
  }
  const TagMatch match =
      untagged ? kAnyUntagged
               : TagMatch(message.tag & kTagBits, kUntaggedBit | (~message.ignore & kTagBits));
  return peer == nullptr ? Match(worker_, match, pieces, flags, ticket)
                         : Match(peer->endpoint, match, pieces, flags, ticket);
}

int Transfers::Match(auto& source, TagMatch match, const Pieces<MutableBytes>& pieces,
                     std::uint64_t flags, const Ticket& ticket) {
  if ((flags & FI_PEEK) != 0) return Peek(source, match, flags, ticket);
  const ReceiveOptions options{.memory = pieces.memory};
  completions_.Track(
      pieces.Use([&](const auto& into) { return source.Receive(match, into, options); }), ticket);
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
  completions_.Report(ticket, outcome);
  // A caller that peeks in a loop never reads an empty queue, so nothing else makes progress. It
  // comes last, because MPICH's probe for any source fails if the network overtakes its own queue.
  if (!outcome.ok()) peers_.Progress();
  return 0;
}

int Transfers::ReceiveClaimed(const Pieces<MutableBytes>& pieces, std::uint64_t flags,
                              const Ticket& ticket) {
  if ((flags & FI_CLAIM) == 0) return -FI_EBADFLAGS;
  completions_.Prepare(FI_RECV);
  auto claim = claimed_.extract(ticket.context);
  if (claim.empty()) return -FI_EINVAL;
  if ((flags & FI_DISCARD) != 0) {
    completions_.Report(ticket, {Status(), claim.mapped().envelope()});
  } else {
    completions_.Track(claim.mapped().Receive(pieces.list, {.memory = pieces.memory}), ticket);
  }
  return 0;
}

void Transfers::Cancel(void* context) {
  if (!multi_receives_.TryCancel(context)) completions_.operations().TryCancel(context);
}

void Transfers::Abandon() {
  multi_receives_.Abandon();
  claimed_.clear();
}

}  // namespace towline::provider
