#include <functional>
#include <ranges>

#include "core/handles/buffer_calls.h"
#include "core/handles/handles.h"

namespace towline {

using core::AtomicKind;
using core::GpuBuffers;
using core::Handles;
using core::OutgoingMessage;
using core::RegionKey;
using core::WithBuffers;
using core::Work;

namespace {

template <typename MakeMessage>
[[gnu::always_inline]] inline Request StartSend(core::EndpointCore& endpoint, MakeMessage message) {
  return Handles::StartLocked(endpoint.context(), [&]() __attribute__((always_inline)) {
    return endpoint.sender().Send(message);
  });
}

[[gnu::always_inline]] inline Request SendOne(core::EndpointCore& endpoint, Tag tag, Bytes data,
                                              const SendOptions& options) {
  return StartSend(endpoint, [&]() __attribute__((always_inline)) {
    return OutgoingMessage::Tagged(tag, {&data, 1}, options);
  });
}

[[gnu::always_inline]] inline Request SendList(core::EndpointCore& endpoint, Tag tag,
                                               std::span<const Bytes> data,
                                               const SendOptions& options) {
  return StartSend(endpoint, [&]() __attribute__((always_inline)) {
    return OutgoingMessage::Tagged(tag, data, options);
  });
}

[[gnu::always_inline]] inline Request SendActive(core::EndpointCore& endpoint, HandlerId handler,
                                                 Bytes header, std::span<const Bytes> segments,
                                                 const SendOptions& options) {
  return StartSend(endpoint, [&]() __attribute__((always_inline)) {
    return OutgoingMessage::Active(handler, header, segments, options);
  });
}

[[gnu::always_inline]] inline Request ReceiveOne(core::EndpointCore& endpoint, TagMatch match,
                                                 MutableBytes buffer, const ReceiveOptions&) {
  core::Context& context = endpoint.context();
  return Handles::StartLocked(context, [&](Envelope& received) __attribute__((always_inline)) {
    return core::PostReceive(context, &endpoint.receiver(), match, buffer, received);
  });
}

Request ReceiveList(core::EndpointCore& endpoint, TagMatch match,
                    std::span<const MutableBytes> buffers, const ReceiveOptions&) {
  return Handles::StartLocked(endpoint.context(), [&] {
    return &core::PostReceive(endpoint.context(), &endpoint.receiver(), match, buffers);
  });
}

Request SendFromGpu(core::EndpointCore& endpoint, const OutgoingMessage& message,
                    const SendOptions& options) {
  return core::StartOnGpu(endpoint.context(), message.data, options, [&](GpuBuffers& gpu) -> auto& {
    return endpoint.sender().SendFromGpu(message, std::move(gpu));
  });
}

Request SendListFromGpu(core::EndpointCore& endpoint, Tag tag, std::span<const Bytes> data,
                        const SendOptions& options) {
  return SendFromGpu(endpoint, OutgoingMessage::Tagged(tag, data, options), options);
}

[[gnu::noinline]] Request SendOneFromGpu(core::EndpointCore& endpoint, Tag tag, Bytes data,
                                         const SendOptions& options) {
  return SendListFromGpu(endpoint, tag, {&data, 1}, options);
}

[[gnu::noinline]] Request SendActiveFromGpu(core::EndpointCore& endpoint, HandlerId handler,
                                            Bytes header, std::span<const Bytes> segments,
                                            const SendOptions& options) {
  const SendOptions look_up{
      .memory = options.memory == MemoryKind::kDetect ? MemoryKind::kDetect : MemoryKind::kHost,
      .stream = kNoStream};
  Request refusal =
      core::StartOnGpu(endpoint.context(), std::array{header}, look_up, [&](GpuBuffers&) -> auto& {
        const Status cause(Code::kInvalidArgument,
                           "the header of an active message must be host memory");
        return core::Operation::Completed(endpoint.context(),
                                          cause.WithDelivery(Delivery::kNotDelivered));
      });
  if (refusal) return refusal;
  return SendFromGpu(endpoint, OutgoingMessage::Active(handler, header, segments, options),
                     options);
}

Request ReceiveListOnGpu(core::EndpointCore& endpoint, TagMatch match,
                         std::span<const MutableBytes> buffers, const ReceiveOptions& options) {
  return core::StartOnGpu(endpoint.context(), buffers, options, [&](GpuBuffers& gpu) -> auto& {
    return core::PostReceive(endpoint.context(), &endpoint.receiver(), match, buffers, &gpu);
  });
}

[[gnu::noinline]] Request ReceiveOneOnGpu(core::EndpointCore& endpoint, TagMatch match,
                                          MutableBytes buffer, const ReceiveOptions& options) {
  return ReceiveListOnGpu(endpoint, match, {&buffer, 1}, options);
}

[[gnu::noinline]] Request RefuseActiveMessage(core::Context& context, std::size_t header_bytes,
                                              std::size_t segments) {
  return Handles::Start(context, [&] {
    const Status refusal(
        Code::kLimit,
        core::Formatted(
            "an active message takes a header of up to %d bytes and %d segments, not %d and %d",
            kMaxHeaderBytes, kMaxSegments, header_bytes, segments));
    return &core::Operation::Completed(context, refusal.WithDelivery(Delivery::kNotDelivered));
  });
}

AtomicKind KindOf(AtomicOp op) {
  switch (op) {
    case AtomicOp::kAdd: return AtomicKind::kAdd;
    case AtomicOp::kSwap: return AtomicKind::kSwap;
    case AtomicOp::kAnd: return AtomicKind::kAnd;
    case AtomicOp::kOr: return AtomicKind::kOr;
    case AtomicOp::kXor: return AtomicKind::kXor;
  }
  return AtomicKind{UINT8_MAX};  // Which is refused.
}

Bytes LocalOf(const PutPiece& piece) { return piece.data; }
Bytes LocalOf(const GetPiece& piece) { return piece.buffer; }

template <typename Piece>
Request StartBatchOnHost(core::EndpointCore& endpoint, const RemoteKey& key,
                         std::span<const Piece> pieces, const AccessOptions& options) {
  return Handles::StartLocked(endpoint.context(), [&] {
    return &endpoint.one_sided().StartBatch(RegionKey::Decode(key.bytes()), pieces, options,
                                            nullptr);
  });
}

template <typename Piece>
Request StartBatchOnGpu(core::EndpointCore& endpoint, const RemoteKey& key,
                        std::span<const Piece> pieces, const AccessOptions& options) {
  if (pieces.size() > kMaxPieces) return {};  // It is refused unread.
  const auto buffers =
      pieces | std::views::transform([](const Piece& piece) { return LocalOf(piece); });
  return core::StartOnGpu(endpoint.context(), buffers, options, [&](GpuBuffers& gpu) -> auto& {
    return endpoint.one_sided().StartBatch(RegionKey::Decode(key.bytes()), pieces, options, &gpu);
  });
}

template <typename Piece>
using Batch = WithBuffers<StartBatchOnHost<Piece>, StartBatchOnGpu<Piece>>;

[[gnu::noinline]] Request StartAccessOnGpu(core::EndpointCore& endpoint, const RemoteKey& key,
                                           Work::Kind kind, const GetPiece& piece,
                                           const AccessOptions& options) {
  if (kind == Work::Kind::kGet)
    return StartBatchOnGpu(endpoint, key, std::span(&piece, 1), options);
  const PutPiece put{piece.offset, piece.buffer};
  return StartBatchOnGpu(endpoint, key, std::span(&put, 1), options);
}

[[gnu::always_inline]] inline Request StartAccess(core::EndpointCore* endpoint,
                                                  const RemoteKey& key, const Work& work,
                                                  const AccessOptions& options) {
  if (endpoint == nullptr) return {};
  const core::WorkerLock lock(endpoint->context());
  if (work.kind != Work::Kind::kAtomic && core::WorkerCore::Of(endpoint->context()).may_have_gpus())
      [[unlikely]] {
    const GetPiece piece{work.offset, {work.local, work.size}};
    if (Request request = StartAccessOnGpu(*endpoint, key, work.kind, piece, options))
      return request;
  }
  return Handles::StartLocked(endpoint->context(),
                              [&](std::uint64_t& fetched) __attribute__((always_inline)) {
                                return endpoint->one_sided().Start(key, work, options, fetched);
                              });
}

[[gnu::always_inline]] inline Request StartAtomic(core::EndpointCore* endpoint,
                                                  const RemoteKey& key, Work work) {
  work.kind = Work::Kind::kAtomic;
  return StartAccess(endpoint, key, work, {});
}

// What `get` says of the channel. The default for an empty handle.
template <typename Getter>
auto Ask(const core::Handle<core::EndpointCore>& endpoint, Getter get) {
  using Answer = std::decay_t<std::invoke_result_t<Getter, core::Channel&>>;
  if (!endpoint) return Answer();
  return core::Inspect(endpoint->context(), [&] { return std::invoke(get, endpoint->channel()); });
}

}  // namespace

Endpoint Endpoint::Share() const {
  if (!core_) return {};
  const core::WorkerLock lock(core_->context(), core::Effect::kReads);
  core_->AddHandle();
  return Handles::Wrap(*core_);
}

Request Endpoint::Send(Tag tag, Bytes data, const SendOptions& options) {
  if (!core_) return {};
  return WithBuffers<SendOne, SendOneFromGpu>::Call(*core_, tag, data, options);
}

Request Endpoint::Send(Tag tag, std::span<const Bytes> data, const SendOptions& options) {
  if (!core_) return {};
  return WithBuffers<SendList, SendListFromGpu>::Call(*core_, tag, data, options);
}

Request Endpoint::SendActiveMessage(HandlerId handler, Bytes header,
                                    std::span<const Bytes> segments, const SendOptions& options) {
  if (!core_) return {};
  if (header.size() > kMaxHeaderBytes || segments.size() > kMaxSegments) [[unlikely]] {
    return RefuseActiveMessage(core_->context(), header.size(), segments.size());
  }
  return WithBuffers<SendActive, SendActiveFromGpu>::Call(*core_, handler, header, segments,
                                                          options);
}

Request Endpoint::Receive(TagMatch match, MutableBytes buffer, const ReceiveOptions& options) {
  if (!core_) return {};
  return WithBuffers<ReceiveOne, ReceiveOneOnGpu>::Call(*core_, match, buffer, options);
}

Request Endpoint::Receive(TagMatch match, std::span<const MutableBytes> buffers,
                          const ReceiveOptions& options) {
  if (!core_) return {};
  return WithBuffers<ReceiveList, ReceiveListOnGpu>::Call(*core_, match, buffers, options);
}

Result<Envelope> Endpoint::Probe(TagMatch match) {
  if (!core_) return status();
  return core::ProbeEnvelope(core_->context(), &core_->receiver(), match);
}

Request Endpoint::Claim(TagMatch match, Message& message) {
  message.Decline();
  if (!core_) return {};
  return Handles::Start(core_->context(), [&] {
    return &core::ClaimInto(message, core_->context(), &core_->receiver(), match);
  });
}

std::uint64_t Endpoint::Discard(TagMatch match) {
  return core_ ? core::DiscardMessages(core_->context(), &core_->receiver(), match) : 0;
}

std::uint64_t Endpoint::Discard() {
  if (!core_) return 0;
  const std::uint64_t tagged = Discard(kAnyTag);
  return tagged +
         core::Locked(core_->context(), [this] { return core_->receiver().DiscardUnclaimed(); });
}

Request Endpoint::Put(const RemoteKey& key, std::uint64_t offset, Bytes data,
                      const AccessOptions& options) {
  auto* local = const_cast<std::byte*>(data.data());
  return StartAccess(
      core_.get(), key,
      {.kind = Work::Kind::kPut, .offset = offset, .local = local, .size = data.size()}, options);
}

Request Endpoint::Put(const RemoteKey& key, std::span<const PutPiece> pieces,
                      const AccessOptions& options) {
  if (!core_) return {};
  return Batch<PutPiece>::Call(*core_, key, pieces, options);
}

Request Endpoint::Get(const RemoteKey& key, std::uint64_t offset, MutableBytes buffer,
                      const AccessOptions& options) {
  return StartAccess(
      core_.get(), key,
      {.kind = Work::Kind::kGet, .offset = offset, .local = buffer.data(), .size = buffer.size()},
      options);
}

Request Endpoint::Get(const RemoteKey& key, std::span<const GetPiece> pieces,
                      const AccessOptions& options) {
  if (!core_) return {};
  return Batch<GetPiece>::Call(*core_, key, pieces, options);
}

Request Endpoint::Atomic32(const RemoteKey& key, std::uint64_t offset, AtomicOp op,
                           std::uint32_t operand) {
  return StartAtomic(core_.get(), key,
                     {.op = KindOf(op), .offset = offset, .size = 4, .operand = operand});
}

Request Endpoint::Atomic64(const RemoteKey& key, std::uint64_t offset, AtomicOp op,
                           std::uint64_t operand) {
  return StartAtomic(core_.get(), key,
                     {.op = KindOf(op), .offset = offset, .size = 8, .operand = operand});
}

Request Endpoint::CompareSwap32(const RemoteKey& key, std::uint64_t offset, std::uint32_t expected,
                                std::uint32_t desired) {
  return StartAtomic(core_.get(), key,
                     {.op = AtomicKind::kCompareSwap,
                      .offset = offset,
                      .size = 4,
                      .operand = desired,
                      .expected = expected});
}

Request Endpoint::CompareSwap64(const RemoteKey& key, std::uint64_t offset, std::uint64_t expected,
                                std::uint64_t desired) {
  return StartAtomic(core_.get(), key,
                     {.op = AtomicKind::kCompareSwap,
                      .offset = offset,
                      .size = 8,
                      .operand = desired,
                      .expected = expected});
}

void Endpoint::Fence() {
  if (core_) core::Locked(core_->context(), [this] { core_->sender().Fence(); });
}

Request Endpoint::Flush() {
  return core_ ? Handles::Start(core_->context(), [&] { return &core_->sender().Flush(); })
               : Request();
}

Request Endpoint::CloseSend() {
  return core_ ? Handles::Start(core_->context(), [&] { return &core_->CloseSend(); }) : Request();
}

Request Endpoint::Close() {
  if (!core_) return {};
  return Handles::Start(core_->context(), [&] { return &core_->Close(); });
}

void Endpoint::Abort() {
  if (!core_) return;
  core::Locked(core_->context(),
               [this] { core_->Abort({Code::kAborted, "the endpoint was aborted"}); });
}

void Endpoint::OnEnd(Callback<const Status&> handler) {
  if (core_) {
    const core::WorkerLock lock(core_->context());
    if (!core::WorkerCore::Of(core_->context()).retired()) {
      // The old handler may own this handle.
      const core::Ref worker(core::WorkerCore::Of(core_->context()));
      const core::CallbackId id{core_.get()};
      core_->SetEndHandler(lock.Wrap(std::move(handler), id, core::Sharing::Calls::kOnce));
      return lock.AwaitReturnOf(id);
    }
  }
  handler(status());
}

Status Endpoint::status() const {
  return core_ ? Ask(core_, &core::Channel::status) : core::EmptyHandle("Endpoint");
}

EndpointId Endpoint::id() const { return core_ ? core_->channel().id() : EndpointId::kNone; }
WorkerId Endpoint::peer() const { return Ask(core_, &core::Channel::peer); }
std::string Endpoint::peer_name() const { return Ask(core_, &core::Channel::peer_name); }
std::string_view Endpoint::transport() const { return Ask(core_, &core::Channel::transport); }
std::string Endpoint::transport_reason() const {
  return Ask(core_, [](core::Channel& channel) { return std::string(channel.transport_reason()); });
}
Counters Endpoint::counters() const {
  return Ask(core_, [](core::Channel& channel) { return channel.counters(); });
}
std::vector<LaneInfo> Endpoint::lanes() const { return Ask(core_, &core::Channel::lanes); }

std::string_view ToString(LaneRole role) {
  switch (role) {
    case LaneRole::kPrimary: return "primary";
    case LaneRole::kRail: return "rail";
    case LaneRole::kStandby: break;
  }
  return "standby";
}

}  // namespace towline
