#include "provider/peers.h"

#include <cerrno>

#include "provider/errors.h"

namespace towline::provider {

Peers::Peers(Worker& worker, AddressVector& addresses) : worker_(worker), addresses_(addresses) {
  addresses.watchers().push_back(this);
  worker.OnEndpoint([this](Endpoint endpoint) { Adopt(std::move(endpoint)); });
}

Peers::~Peers() { std::erase(addresses_->watchers(), static_cast<Watcher*>(this)); }

Result<Peer*> Peers::At(fi_addr_t index) {
  const AddressVector::Slot* slot = addresses_->Find(index);
  if (slot == nullptr) return Status(Code::kInvalidArgument);
  const auto [entry, added] = peers_.try_emplace(slot->worker);
  if (!added) return &entry->second;
  Result<Endpoint> fresh = worker_.Connect(slot->address, {.timeout = kForever});
  if (!fresh.ok()) {
    peers_.erase(entry);
    return fresh.status();
  }
  Keep(entry->second, slot->worker, *std::move(fresh));
  return &entry->second;
}

Peer* Peers::Find(WorkerId worker, EndpointId endpoint) {
  const auto found = peers_.find(worker);
  return found != peers_.end() && found->second.endpoint.id() == endpoint ? &found->second
                                                                          : nullptr;
}

// Taking up with a failed peer unasked would hide a gap in its messages. So would forgetting one
// for lack of memory.
void Peers::Adopt(Endpoint endpoint) try {
  const WorkerId worker = endpoint.peer();
  const auto [entry, added] = peers_.try_emplace(worker);
  if (added || IndexOf(worker) == FI_ADDR_NOTAVAIL) {
    Keep(entry->second, worker, std::move(endpoint));
  }
} catch (const std::bad_alloc&) {
  Tell({Code::kUnavailable, "out of memory", ENOMEM});
  worker_.Shutdown();
}

void Peers::Keep(Peer& peer, WorkerId worker, Endpoint endpoint) {
  if (peer.endpoint.id() == endpoint.id()) return;
  peer = {.worker = worker, .endpoint = std::move(endpoint)};
  peer.endpoint.OnEnd([this, &peer](const Status&) {
    peer.ended = true;
    OnRemoved(peer.worker);
  });
}

// An endpoint is needed while its peer may send, an index names it, or it has a message that a
// directed receive may yet ask for.
void Peers::OnRemoved(WorkerId worker) {
  const auto found = peers_.find(worker);
  if (closing_ || found == peers_.end()) return;
  Peer& peer = found->second;
  // The data of a closing peer's messages may still be on its way.
  const Code code = peer.endpoint.status().code();
  if (code == Code::kOk || (code == Code::kPeerClosed && !peer.ended)) return;
  if (IndexOf(worker) != FI_ADDR_NOTAVAIL) return;
  if (peer.endpoint.Probe(kAnyTag).ok()) {
    any_kept_for_messages_ = true;
  } else {
    peers_.erase(found);
  }
}

void Peers::CloseAll() {
  closing_ = true;
  std::erase(addresses_->watchers(), static_cast<Watcher*>(this));
  for (auto& [worker, peer] : peers_) {
    peer.close_awaited = peer.owed();
    peer.close = peer.endpoint.Close();
  }
}

bool Peers::Settled() {
  for (auto& [worker, peer] : peers_) {
    if (!peer.close_awaited) continue;
    if (!peer.close.done()) return false;
    peer.close_awaited = false;
    if (const Status status = peer.close.Wait().status; status.code() == Code::kDeadline) {
      Tell(status);
    }
  }
  return true;
}

}  // namespace towline::provider
