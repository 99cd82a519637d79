#include "core/handles/handles.h"

namespace towline {
namespace {

using Inbox = core::ListenerCore::Inbox;

// Returns the connection if it is to be carried over. Otherwise its dialer has been told what to
// do.
std::unique_ptr<core::DetachedConnection> DetachOrRefer(core::IncomingConnection& incoming,
                                                        const Inbox& inbox) {
  if (!incoming.failure().ok()) return nullptr;
  if (inbox.in_transit >= core::AcceptContext::kMaxUnanswered) {
    incoming.Refuse(core::Refusal::kTryAgain);
    return nullptr;
  }
  std::unique_ptr<core::DetachedConnection> detached = incoming.Detach();
  if (detached == nullptr) incoming.Move(inbox.contacts, inbox.referral);
  return detached;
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
  if (inbox->listener == nullptr) return {Code::kAborted, "that listener's worker was shut down"};

  const auto incoming = std::move(incoming_);
  auto detached =
      core::Locked(incoming->context(), [&] { return DetachOrRefer(*incoming, *inbox); });
  if (detached == nullptr) return {};
  core::WorkerCore& worker = core::WorkerCore::Of(listener.core_->context());
  ++inbox->in_transit;
  core::Post(worker, [&worker, inbox, detached = std::move(detached)] {
    --inbox->in_transit;
    core::Locked(worker, [&] {
      if (core::ListenerCore* target = inbox->listener) target->Attach(*detached);
    });
  });
  return {};
} catch (const std::bad_alloc&) {
  return core::OutOfMemory();
}

std::string Listener::host_port() const { return core_ ? core_->address() : ""; }
std::uint16_t Listener::port() const { return core_ ? core_->port() : 0; }

}  // namespace towline
