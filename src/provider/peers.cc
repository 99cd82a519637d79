#include "provider/peers.h"

namespace towline::provider {

Peers::Peers(Worker& worker, AddressVector& addresses) : worker_(worker), addresses_(addresses) {
  addresses.watchers().push_back(this);
  worker.OnEndpoint([this](Endpoint endpoint) {
    const WorkerId peer = endpoint.peer();
    // Taking up with a failed peer unasked would hide a gap in its messages.
    if (!endpoints_.contains(peer) || IndexOf(peer) == FI_ADDR_NOTAVAIL)
      Keep(peer, std::move(endpoint));
  });
}

Peers::~Peers() { std::erase(addresses_->watchers(), static_cast<Watcher*>(this)); }

Result<Endpoint*> Peers::At(fi_addr_t index) {
  const AddressVector::Slot* slot = addresses_->Find(index);
  if (slot == nullptr) return Status(Code::kInvalidArgument);
  if (const auto known = endpoints_.find(slot->worker); known != endpoints_.end()) {
    return &known->second;
  }
  Result<Endpoint> fresh = worker_.Connect(slot->address, {.timeout = kForever});
  if (!fresh.ok()) return fresh.status();
  return &Keep(slot->worker, *std::move(fresh));
}

Endpoint& Peers::Keep(WorkerId worker, Endpoint endpoint) {
  endpoint.OnEnd([this, worker](const Status&) { OnRemoved(worker); });
  return endpoints_[worker] = std::move(endpoint);
}

// An endpoint is needed while its peer may send, an index names it, or it has a message that a
// directed receive may yet ask for.
void Peers::OnRemoved(WorkerId worker) {
  const auto found = endpoints_.find(worker);
  if (found == endpoints_.end() || IndexOf(worker) != FI_ADDR_NOTAVAIL) return;
  Endpoint& endpoint = found->second;
  if (endpoint.status().ok()) return;
  if (endpoint.Probe(kAnyTag).ok()) {
    kept_for_messages_.insert(worker);
  } else {
    endpoints_.erase(found);
  }
}

std::vector<Request> Peers::CloseAll() {
  std::vector<Request> closes;
  closes.reserve(endpoints_.size());
  for (auto& [worker, endpoint] : endpoints_) closes.push_back(endpoint.Close());
  return closes;
}

}  // namespace towline::provider
