#include "provider/accesses.h"

#include <algorithm>

#include "provider/atomics.h"

namespace towline::provider {
namespace {

bool HasValidRanges(const auto& message) {
  return message.rma_iov_count <= kIovLimit &&
         (message.rma_iov != nullptr || message.rma_iov_count == 0);
}

// The pieces, cut wherever a range ends.
absl::InlinedVector<Bytes, 4> SegmentsOf(std::span<const Bytes> pieces,
                                         std::span<const fi_rma_iov> ranges) {
  absl::InlinedVector<Bytes, 4> segments;
  auto range = ranges.begin();
  std::size_t left = 0;
  for (Bytes piece : pieces) {
    while (!piece.empty()) {
      if (left == 0) left = (range++)->len;
      segments.push_back(piece.first(std::min(left, piece.size())));
      left -= segments.back().size();
      piece = piece.subspan(segments.back().size());
    }
  }
  return segments;
}

Status StatusOf(Verdict verdict) try {
  switch (verdict) {
    case Verdict::kDone: return {};
    case Verdict::kNoSuchKey: return {Code::kRemoteAccess, "the peer has no region with that key"};
    case Verdict::kNotAllowed:
      return {Code::kRemoteAccess,
              "the peer's region does not cover the access, or it or the endpoint forbids it"};
    case Verdict::kRevoked: return {Code::kRemoteAccess, "the peer closed the region meanwhile"};
    default: return {Code::kDevice, "the peer could not read or write its memory"};
  }
} catch (const std::bad_alloc&) {
  return Status(Code::kRemoteAccess);
}

Completion OutcomeOf(const Completion& reply) {
  // The peer takes the data of a read back when its region is closed.
  if (reply.status.code() == Code::kWithdrawn) return {StatusOf(Verdict::kRevoked)};
  return {reply.ok() ? StatusOf(Verdict{reply.envelope.immediate}) : reply.status};
}

}  // namespace

void Accesses::Access::AddRange(fi_rma_iov range) {
  range.len = std::min(range.len, length - covered);
  covered += range.len;
  if (range.len != 0) ranges.push_back(range);
}

int Accesses::Transfer(const fi_msg_rma& message, std::uint64_t flags) {
  const BufferList<iovec> buffers{message.msg_iov, message.desc, message.iov_count};
  if (!buffers.valid() || !HasValidRanges(message)) return -FI_EINVAL;
  Access access{.peer = message.addr, .context = message.context, .data = message.data};
  if ((flags & FI_WRITE) != 0) {
    access.source = {buffers, capabilities_};
  } else {
    access.header.kind = AccessKind::kRead;
    access.results = {buffers, capabilities_};
    flags &= ~(FI_INJECT | FI_REMOTE_CQ_DATA);
  }
  access.length = access.source.size + access.results.size;
  for (const fi_rma_iov& range : std::span(message.rma_iov, message.rma_iov_count)) {
    access.AddRange(range);
  }
  return Start(access, FI_RMA | flags);
}

int Accesses::Atomic(const AtomicCall& call, std::uint64_t flags) {
  const fi_msg_atomic& message = call.message;
  Access access{.header = {.kind = call.kind,
                           .datatype = static_cast<std::uint8_t>(message.datatype),
                           .op = static_cast<std::uint8_t>(message.op)},
                .peer = message.addr,
                .context = message.context,
                .data = message.data};
  fi_atomic_attr element{};
  if (const int error =
          QueryAtomic(message.datatype, message.op, &element, access.header.atomic_flags());
      error != 0) {
    return error;
  }
  const bool only_reads = message.op == FI_ATOMIC_READ;
  const BufferList<fi_ioc> operands{message.msg_iov, message.desc,
                                    only_reads ? 0 : message.iov_count};
  if (!operands.valid() || !call.compares.valid() || !call.results.valid() ||
      !HasValidRanges(message)) {
    return -FI_EINVAL;
  }
  access.source = {operands, capabilities_, element.size};
  access.compares = {call.compares, capabilities_, element.size};
  access.results = {call.results, capabilities_, element.size};
  access.length = only_reads ? access.results.size : access.source.size;
  if (access.length > kMaxAtomicBytes) return -FI_EMSGSIZE;
  const bool fetches = access.header.replies_with_data();
  if ((fetches && access.results.size < access.length) ||
      (call.kind == AccessKind::kCompare && access.compares.size != access.length)) {
    return -FI_EINVAL;
  }
  for (const fi_rma_ioc& range : std::span(message.rma_iov, message.rma_iov_count)) {
    access.AddRange({range.addr, std::min(range.count, element.count) * element.size, range.key});
  }
  // Operands are always copied, and results belong to the operation until it completes.
  return Start(access, FI_ATOMIC | (fetches ? FI_READ | (flags & ~FI_INJECT) : FI_WRITE | flags));
}

int Accesses::Start(Access& access, std::uint64_t flags) {
  if ((capabilities_ & flags & (FI_READ | FI_WRITE)) == 0) return -FI_EOPNOTSUPP;
  if (access.covered != access.length) return -FI_EINVAL;
  const bool inject = (flags & FI_INJECT) != 0;
  if (inject && access.length > kInjectSize) return -FI_EMSGSIZE;
  std::vector<std::byte> source;
  std::vector<std::byte> compares;
  int error = staging_.BringToHost(access.compares, compares);
  if (error == 0 && (inject || access.header.is_atomic())) {
    error = staging_.BringToHost(access.source, source);
  }
  Peer* peer = nullptr;
  if (error == 0) error = peers_.Reach(access.peer, peer);
  if (error == 0 && inject) error = peers_.RequireConnection(*peer);
  if (error != 0) return error;
  if (inject && peer->accesses_injected >= Peer::kMaxInjectsPending) return peers_.TryLater();
  Issue(access, *peer, flags);
  return 0;
}

void Accesses::Issue(Access& access, Peer& peer, std::uint64_t flags) {
  const bool inject = (flags & FI_INJECT) != 0;
  const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
  AccessHeader& header = access.header;
  header.reply_tag = next_reply_tag_++;
  header.range_count = static_cast<std::uint32_t>(access.ranges.size());
  if (has_data) header.flags |= AccessHeader::kHasData;
  if (in_order_) header.flags |= AccessHeader::kInOrder;

  Pieces<Bytes> parts;
  parts.Add(std::as_bytes(std::span(&header, 1)));
  parts.Add(std::as_bytes(std::span(access.ranges)));
  absl::InlinedVector<std::byte, 128> encoded;
  parts.AppendTo(encoded);
  std::vector<std::byte>& copy = completions_.Prepare(flags).injected;
  absl::InlinedVector<Bytes, 4> segments;
  if (header.is_atomic()) {
    access.source.AppendTo(encoded);
    access.compares.AppendTo(encoded);
  } else if (inject) {
    copy.clear();
    access.source.AppendTo(copy);
    segments = SegmentsOf(std::array{Bytes(copy)}, access.ranges);
  } else {
    segments = SegmentsOf(access.source.list, access.ranges);
  }

  const Ticket ticket{
      .context = access.context,
      .flags = FI_DELIVERY_COMPLETE |
               (flags & (FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_COMPLETION | FI_INJECT)),
      .length = access.length,
      .peer = peer.worker,
      .endpoint = peer.id};
  Request reply = access.results.Use([&](const auto& into) {
    return peer.endpoint.Receive(header.reply_tag, into, {.memory = access.results.memory});
  });
  if (reply.done()) return completions_.Report(ticket, reply.Wait());
  if (inject) ++peer.accesses_injected;
  const auto operation = completions_.Add(std::move(reply), ticket);
  Request& request = operation->access_request;
  request = peer.endpoint.SendActiveMessage(
      kAccessHandler, encoded, segments,
      {.immediate = has_data ? static_cast<std::uint32_t>(access.data) : 0,
       .memory = access.source.memory});
  if (request.done()) return AwaitReply(operation, request.Wait());
  request.OnComplete([this, operation](const Completion& sent) { AwaitReply(operation, sent); });
  if (inject) peers_.Progress();  // Its caller may make none for a long time.
}

// A peer that declines the data says why in its reply.
void Accesses::AwaitReply(Operations::Handle operation, const Completion& sent) {
  if (!sent.ok() && sent.status.code() != Code::kDeclined) {
    operation->request.Cancel();
    return completions_.Finish(operation, sent);
  }
  operation->request.OnComplete([this, operation](const Completion& reply) {
    completions_.Finish(operation, OutcomeOf(reply));
  });
}

}  // namespace towline::provider
