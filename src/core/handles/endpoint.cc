#include "core/handles/handles.h"

namespace towline {

using core::Handles;

Request Endpoint::Send(Tag tag, Bytes data, const SendOptions& options) {
  return Send(tag, std::span(&data, 1), options);
}

Request Endpoint::Send(Tag tag, std::span<const Bytes> data, const SendOptions& options) {
  return core_ ? Handles::Wrap(core_->sender().SendTagged(tag, data, options)) : Request();
}

Request Endpoint::SendMessage(HandlerId handler, Bytes header, std::span<const Bytes> segments,
                              const SendOptions& options) {
  if (!core_) return {};
  return Handles::Wrap(core_->sender().SendActive(handler, header, segments, options));
}

Request Endpoint::Receive(TagMatch match, MutableBytes buffer) {
  return Receive(match, std::span(&buffer, 1));
}

Request Endpoint::Receive(TagMatch match, std::span<const MutableBytes> buffers) {
  if (!core_) return {};
  return Handles::Wrap(core::PostReceive(core_->context(), &core_->receiver(), match, buffers));
}

Result<Envelope> Endpoint::Probe(TagMatch match) {
  if (!core_) return status();
  return core::ProbeEnvelope(core_->context(), &core_->receiver(), match);
}

Result<Message> Endpoint::Claim(TagMatch match) {
  if (!core_) return status();
  return core::ClaimMessage(core_->context(), &core_->receiver(), match);
}

Request Endpoint::Flush() { return core_ ? Handles::Wrap(core_->sender().Flush()) : Request(); }

Request Endpoint::ShutdownSend() {
  return core_ ? Handles::Wrap(core_->ShutdownSend()) : Request();
}

Request Endpoint::Close(std::optional<Duration> timeout) {
  if (!core_) return {};
  return Handles::Wrap(core_->Close(timeout.value_or(core_->context().settings.close_timeout)));
}

void Endpoint::Abort() {
  if (core_) core_->Abort({Code::kAborted, "the endpoint was aborted"});
}

void Endpoint::OnEnd(Callback<const Status&> handler) {
  if (!core_ || core::WorkerCore::Of(core_->context()).retired()) return handler(status());
  core_->SetEndHandler(std::move(handler));
}

Status Endpoint::status() const {
  return core_ ? core_->channel().status() : core::EmptyHandle("Endpoint");
}

EndpointId Endpoint::id() const { return core_ ? core_->channel().id() : EndpointId::kNone; }
WorkerId Endpoint::peer() const { return core_ ? core_->channel().peer() : WorkerId::kNone; }
std::string Endpoint::peer_name() const { return core_ ? core_->channel().peer_name() : ""; }
std::string_view Endpoint::transport() const { return core_ ? core_->channel().transport() : ""; }
Counters Endpoint::counters() const { return core_ ? core_->channel().counters() : Counters{}; }

}  // namespace towline
