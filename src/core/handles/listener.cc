#include "core/handles/handles.h"

namespace towline {

WorkerId ConnectionRequest::peer() const {
  return incoming_ ? incoming_->hello().worker : WorkerId::kNone;
}

std::string ConnectionRequest::peer_name() const { return incoming_ ? incoming_->peer_name() : ""; }

Bytes ConnectionRequest::private_data() const {
  return incoming_ ? Bytes(incoming_->hello().data) : Bytes{};
}

Endpoint ConnectionRequest::Accept() {
  const auto incoming = std::move(incoming_);
  if (!incoming) return {};
  core::WorkerCore& worker = core::WorkerCore::Of(incoming->context());
  if (worker.retired()) return {};
  return core::Guarded(worker,
                       [&] { return core::Handles::Wrap(*worker.endpoints().Accept(*incoming)); });
}

void ConnectionRequest::Reject(std::string_view reason) {
  const auto incoming = std::move(incoming_);
  if (!incoming) return;
  core::Guarded(incoming->context(), [&] { incoming->Refuse(core::Refusal::kRejected, reason); });
}

std::string Listener::host_port() const { return core_ ? core_->address() : ""; }
std::uint16_t Listener::port() const { return core_ ? core_->port() : 0; }

}  // namespace towline
