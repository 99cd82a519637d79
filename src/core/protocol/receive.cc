#include "core/protocol/receive.h"

#include "absl/strings/str_format.h"
#include "core/protocol/receiver.h"

namespace towline::core {
namespace {

Filter FilterOf(const Receiver* source, TagMatch match) {
  return {match, source == nullptr ? EndpointId::kNone : source->id()};
}

// Cuts each buffer to its segment, so that the message's bytes simply run through the list.
Result<BufferList<MutableBytes>> FitToSegments(BlockPool& pool,
                                               std::span<const std::uint64_t> sizes,
                                               std::span<const MutableBytes> buffers) {
  if (buffers.size() != sizes.size()) {
    return Status(Code::kInvalidArgument, absl::StrFormat("%d buffers for a message of %d segments",
                                                          buffers.size(), sizes.size()));
  }
  PooledArray<MutableBytes> fitted(pool, sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (buffers[i].size() < sizes[i]) {
      return Status(Code::kInvalidArgument,
                    absl::StrFormat("segment %d has %d bytes, and its buffer only %d", i, sizes[i],
                                    buffers[i].size()));
    }
    fitted.span()[i] = buffers[i].first(sizes[i]);
  }
  return BufferList<MutableBytes>(std::move(fitted));
}

}  // namespace

void ReceiveOperation::Recycle() {
  std::vector<ReceiveOperation*>& spares = context().spare_receives;
  if (spares.size() == kMaxSpares || !buffers.contiguous()) [[unlikely]] {
    return context().pool.Delete(*this);
  }
  spares.push_back(this);
}

void ReceiveOperation::FreeSpares(Context& context) {
  for (ReceiveOperation* spare : context.spare_receives) context.pool.Delete(*spare);
}

void ReceiveOperation::Interrupt(Code why) {
  if (receiver != nullptr) return receiver->Interrupt(*this, why);
  Unpost();
  Complete(Status(why));
}

Operation& PostReceive(Context& context, Receiver* source, TagMatch match,
                       std::span<const MutableBytes> buffers) {
  auto& receive = ReceiveOperation::Make(context);
  receive.buffers.Assign(context.pool, buffers);
  receive.filter = FilterOf(source, match);
  if (auto* arrival = static_cast<Arrival*>(context.held.Find(receive.filter))) {
    arrival->receiver.Deliver(*arrival, receive);
  } else if (source != nullptr && source->exhausted()) {
    receive.Complete(source->ExhaustedStatus());
  } else {
    context.posted.Add(receive);
    if (source != nullptr) source->AddDirected(receive);
  }
  return receive;
}

Result<Arrival*> Probe(Context& context, const Receiver* source, TagMatch match) {
  if (auto* arrival = static_cast<Arrival*>(context.held.Find(FilterOf(source, match)))) {
    return arrival;
  }
  return source != nullptr && source->exhausted() ? source->ExhaustedStatus()
                                                  : Status(Code::kNoMessage);
}

Result<Arrival*> Claim(Context& context, const Receiver* source, TagMatch match) {
  Result<Arrival*> found = Probe(context, source, match);
  if (found.ok()) {
    context.held.Remove(**found);
    (*found)->place = Arrival::Place::kClaimed;
  }
  return found;
}

Operation& ReceiveClaimed(Arrival& arrival, std::span<const MutableBytes> buffers,
                          bool by_segment) {
  Context& context = arrival.receiver.context();
  if (!arrival.fate.ok()) return Operation::Completed(context, arrival.fate);
  Result<BufferList<MutableBytes>> list =
      by_segment && arrival.header.active() ? FitToSegments(context.pool, arrival.sizes(), buffers)
                                            : BufferList<MutableBytes>(context.pool, buffers);
  if (!list.ok()) return Operation::Completed(context, list.status());
  auto& receive = ReceiveOperation::Make(context);
  receive.buffers = *std::move(list);
  arrival.receiver.Deliver(arrival, receive);
  return receive;
}

}  // namespace towline::core
