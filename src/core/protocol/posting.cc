#include "core/protocol/posting.h"

#include <ranges>

#include "core/base/format.h"

namespace towline::core {
namespace {

// Those that may bring a message for the filter.
auto LookaheadsFor(Context& context, const Filter& filter) {
  auto& all = context.lookaheads;
  const auto [first, last] = filter.source == EndpointId::kNone ? std::pair(all.begin(), all.end())
                                                                : all.equal_range(filter.source);
  return std::ranges::subrange(first, last);
}

// Cuts each buffer to its segment, so that the message's bytes simply run through the list.
Result<BufferList<MutableBytes>> FitToSegments(BlockPool& pool,
                                               std::span<const std::uint64_t> sizes,
                                               std::span<const MutableBytes> buffers) {
  if (buffers.size() != sizes.size()) {
    return Status(Code::kInvalidArgument, Formatted("%d buffers for a message of %d segments",
                                                    buffers.size(), sizes.size()));
  }
  PooledArray<MutableBytes> fitted(pool, sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (buffers[i].size() < sizes[i]) {
      return Status(Code::kInvalidArgument,
                    Formatted("segment %d has %d bytes, and its buffer only %d", i, sizes[i],
                              buffers[i].size()));
    }
    fitted.span()[i] = buffers[i].first(sizes[i]);
  }
  return BufferList<MutableBytes>(std::move(fitted));
}

void AddGpu(ReceiveOperation& receive, GpuBuffers* gpu) {
  if (gpu != nullptr) receive.gpu = std::make_unique<GpuReceive>(receive, std::move(*gpu));
}

Operation& Post(ReceiveOperation& receive, GpuBuffers* gpu) {
  Context& context = receive.context();
  return receive.Launch([&] {
    AddGpu(receive, gpu);
    auto* message = static_cast<UnexpectedMessage*>(context.unexpected.Find(receive.filter));
    if (message == nullptr) return Enqueue(context, receive.source, receive);
    message->receiver.Deliver(*message, receive);
  });
}

Operation& DeliverClaimed(UnexpectedMessage& message, Result<BufferList<MutableBytes>> buffers,
                          GpuBuffers* gpu) {
  Context& context = message.receiver.context();
  if (!message.fate.ok()) return Operation::Completed(context, message.fate);
  if (message.being_received()) return Operation::Completed(context, Status(Code::kStaleHandle));
  if (!buffers.ok()) return Operation::Completed(context, buffers.status());
  auto& receive =
      context.pool.New<ReceiveOperation>(context, Filter{message.tag}, nullptr, MutableBytes());
  receive.buffers = *std::move(buffers);
  return receive.Launch([&] {
    AddGpu(receive, gpu);
    message.receiver.Deliver(message, receive);
  });
}

}  // namespace

void LookAhead(const ReceiveOperation& receive) {
  for (const auto& [source, lookahead] : LookaheadsFor(receive.context(), receive.filter)) {
    lookahead->OnPosted(receive.filter.match);
    if (receive.has_begun()) return;
  }
}

Operation& PostReceive(Context& context, Receiver* source, TagMatch match,
                       std::span<const MutableBytes> buffers, GpuBuffers* gpu) {
  return Post(context.pool.New<ReceiveOperation>(context, FilterOf(source, match), source, buffers),
              gpu);
}

Operation& PostClaim(Context& context, Receiver* source, TagMatch match, Message& claimant) {
  auto& receive =
      context.pool.New<ReceiveOperation>(context, FilterOf(source, match), source, MutableBytes());
  receive.claimant = &claimant;
  return Post(receive, nullptr);
}

Result<UnexpectedMessage*> Probe(Context& context, const Receiver* source, TagMatch match) {
  const Filter filter = FilterOf(source, match);
  if (auto* message = static_cast<UnexpectedMessage*>(context.unexpected.Find(filter))) {
    return message;
  }
  for (const auto& [id, lookahead] : LookaheadsFor(context, filter)) {
    if (UnexpectedMessage* message = lookahead->Probe(match)) return message;
  }
  return source != nullptr && source->exhausted() ? source->ExhaustedStatus()
                                                  : Status(Code::kNoMessage);
}

std::uint64_t DiscardMatching(Context& context, const Receiver* source, TagMatch match) {
  const Filter filter = FilterOf(source, match);
  std::vector<UnexpectedEntry*> found = context.unexpected.FindAll(filter);
  for (const auto& [id, lookahead] : LookaheadsFor(context, filter)) {
    for (UnexpectedEntry* rts : lookahead->FindAll(match)) {
      if (context.posted.Find(rts->tag, rts->source) == nullptr) found.push_back(rts);
    }
  }
  for (UnexpectedEntry* entry : found) {
    auto& message = static_cast<UnexpectedMessage&>(*entry);
    message.receiver.Discard(message);
  }
  return found.size();
}

Operation& DeliverClaimed(UnexpectedMessage& message, MutableBytes buffer, GpuBuffers* gpu) {
  return DeliverClaimed(message, BufferList<MutableBytes>(message.receiver.context().pool, buffer),
                        gpu);
}

Operation& ReceiveClaimed(UnexpectedMessage& message, std::span<const MutableBytes> buffers,
                          GpuBuffers* gpu) {
  BlockPool& pool = message.receiver.context().pool;
  return DeliverClaimed(message,
                        message.header.active() ? FitToSegments(pool, message.sizes(), buffers)
                                                : BufferList<MutableBytes>(pool, buffers),
                        gpu);
}

}  // namespace towline::core
