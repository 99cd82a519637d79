#include "core/handles/handles.h"

namespace towline {
namespace {

using Inbox = core::ListenerCore::Inbox;

Status CheckRoom(Inbox& inbox) {
  const std::lock_guard lock(inbox.mutex);
  if (inbox.listener == nullptr) return {Code::kAborted, "that listener's worker was shut down"};
  if (inbox.in_transit.size() < core::AcceptContext::kMaxUnanswered) return {};
  return {Code::kLimit, "too many callers wait for that listener's worker"};
}

// Returns whether the connection is in the inbox. Otherwise its dialer has been told where to go,
// or finds it dropped and dials again.
bool DetachOrRefer(core::IncomingConnection& incoming, Inbox& inbox) {
  if (!incoming.failure().ok()) return false;
  std::unique_ptr<core::DetachedConnection> detached = incoming.Detach();
  if (detached == nullptr) {
    incoming.Move(inbox.contacts, inbox.referral);
    return false;
  }
  const std::lock_guard lock(inbox.mutex);
  if (inbox.listener != nullptr) inbox.in_transit.push_back(std::move(detached));
  return inbox.listener != nullptr;
}

}  // namespace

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
  const core::WorkerLock lock(worker);
  if (worker.retired()) return {};
  return core::Guarded(worker,
                       [&] { return core::Handles::Wrap(*worker.endpoints().Accept(*incoming)); });
}

void ConnectionRequest::Reject(std::string_view reason) {
  const auto incoming = std::move(incoming_);
  if (!incoming) return;
  core::Locked(incoming->context(), [&] { incoming->Refuse(core::Refusal::kRejected, reason); });
}

// It holds one worker's lock at a time, or two that hand callers to each other would deadlock.
Status ConnectionRequest::HandTo(const Listener& listener) try {
  if (!incoming_) return core::EmptyHandle("ConnectionRequest");
  if (!listener) return core::EmptyHandle("Listener");
  const std::shared_ptr<Inbox> inbox = listener.core_->inbox();
  if (inbox == nullptr) {
    return {Code::kInvalidArgument, "callers can be handed only to a listener that has no port"};
  }
  if (incoming_->hello().moves >= core::kMaxMoves) {
    return {Code::kLimit,
            core::Formatted("the caller has been moved %d times already", core::kMaxMoves)};
  }
  if (Status status = CheckRoom(*inbox); !status.ok()) return status;

  const auto incoming = std::move(incoming_);
  if (!core::Locked(incoming->context(), [&] { return DetachOrRefer(*incoming, *inbox); }))
    return {};
  core::WorkerCore& worker = core::WorkerCore::Of(listener.core_->context());
  core::Post(worker, [&worker, inbox] {
    core::Locked(worker, [&] { core::ListenerCore::AttachNext(*inbox); });
  });
  return {};
} catch (const std::bad_alloc&) {
  return core::OutOfMemory();
}

std::string Listener::host_port() const { return core_ ? core_->address() : ""; }
std::uint16_t Listener::port() const { return core_ ? core_->port() : 0; }

}  // namespace towline
