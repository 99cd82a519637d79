#include "provider/peers.h"

#include <tuple>

#include "provider/errors.h"
#include "provider/operations.h"
#include "provider/tags.h"

namespace towline::provider {

Peers::Peers(Worker& worker, AddressVector& addresses, const std::optional<ServiceName>& service)
    : worker_(worker),
      addresses_(addresses),
      introduction_(service && service->has_node() ? service->Encode(FI_FORMAT_UNSPEC) : Name()) {
  addresses.watchers().push_back(this);
  worker.OnEndpoint([this](Endpoint endpoint) { Adopt(std::move(endpoint)); });
  worker.OnActiveMessage(kIntroductionHandler,
                         [this](Message message) { OnIntroduction(message); });
}

Peers::~Peers() { std::erase(addresses_->watchers(), static_cast<Watcher*>(this)); }

int Peers::MakeRoute(fi_addr_t index, Peer*& peer) {
  const AddressVector::Slot* slot = addresses_->Find(index);
  if (slot == nullptr) return -FI_EINVAL;
  if (index >= routes_.size()) routes_.resize(index + 1);
  if (slot->worker == WorkerId::kNone) {
    if (const int error = AskForAddress(index, *slot->service); error != 0) return error;
  }
  const auto [entry, added] = peers_.try_emplace(slot->worker);
  if (added) {
    Result<Endpoint> fresh = worker_.Connect(slot->address, {.timeout = kForever});
    if (!fresh.ok()) {
      peers_.erase(entry);
      return -ErrorNumber(fresh.status());
    }
    Keep(entry->second, slot->worker, *std::move(fresh));
  }
  peer = &entry->second;
  routes_[index] = {.peer = peer};
  return 0;
}

Peer* Peers::FindIntroduced(fi_addr_t index) {
  const AddressVector::Slot* slot = addresses_->Find(index);
  if (slot == nullptr || slot->worker != WorkerId::kNone) return nullptr;
  const auto found = introduced_.find(slot->service->HostPort());
  return found == introduced_.end() ? nullptr : &peers_.at(found->second);
}

// After a failure, the next call asks again.
int Peers::AskForAddress(fi_addr_t index, const ServiceName& service) {
  std::unique_ptr<NameQuery>& query = routes_[index].query;
  if (query == nullptr) query = std::make_unique<NameQuery>(worker_, service);
  if (!query->done()) return TryLater();
  Result<Address> answer = std::exchange(query, nullptr)->TakeAnswer();
  if (!answer.ok()) return -ErrorNumber(answer.status());
  addresses_->Resolve(index, *std::move(answer));
  return 0;
}

int Peers::RequireConnection(Peer& peer) {
  if (const Status status = peer.endpoint.status(); !status.ok()) return -ErrorNumber(status);
  if (!peer.was_connected) peer.was_connected = !peer.endpoint.transport().empty();
  return peer.was_connected ? 0 : TryLater();
}

Peer* Peers::Find(WorkerId worker, EndpointId endpoint) {
  const auto found = peers_.find(worker);
  return found != peers_.end() && found->second.id == endpoint ? &found->second : nullptr;
}

fi_addr_t Peers::IndexOf(WorkerId worker) const {
  const fi_addr_t index = addresses_->IndexOf(worker);
  if (index != FI_ADDR_NOTAVAIL) return index;
  const auto found = peers_.find(worker);
  return found == peers_.end() ? index : addresses_->IndexOfUnused(found->second.service);
}

void Peers::OnIntroduction(const Message& message) try {
  Peer* peer = Find(message.envelope().sender, message.envelope().source);
  const auto service = ServiceName::Decode(message.header(), FI_FORMAT_UNSPEC);
  if (peer == nullptr || !service || !peer->service.empty()) return;
  peer->service = service->HostPort();
  introduced_[peer->service] = peer->worker;
} catch (const std::bad_alloc&) {
  std::ignore = FailForLackOfMemory(worker_);
}

// Taking up with a failed peer unasked would hide a gap in its messages. So would forgetting one
// for lack of memory.
void Peers::Adopt(Endpoint endpoint) try {
  const WorkerId worker = endpoint.peer();
  const auto [entry, added] = peers_.try_emplace(worker);
  if (added || addresses_->IndexOf(worker) == FI_ADDR_NOTAVAIL) {
    Keep(entry->second, worker, std::move(endpoint));
  }
} catch (const std::bad_alloc&) {
  std::ignore = FailForLackOfMemory(worker_);
}

void Peers::Keep(Peer& peer, WorkerId worker, Endpoint endpoint) {
  if (peer.id == endpoint.id()) return;
  peer = {.worker = worker,
          .id = endpoint.id(),
          .endpoint = std::move(endpoint),
          .service = std::move(peer.service)};
  if (introduction_.size != 0) {
    Detach(peer.endpoint.SendActiveMessage(kIntroductionHandler, introduction_.bytes()));
  }
  peer.endpoint.OnEnd([this, &peer](const Status&) {
    peer.ended = true;
    DropIfUnused(peer.worker);
  });
}

void Peers::OnRemoved(fi_addr_t index, WorkerId worker) {
  if (index < routes_.size()) routes_[index] = {};
  DropIfUnused(worker);
}

// An endpoint is needed while its peer may send, an index names it, or it has a message that a
// directed receive may yet ask for.
void Peers::DropIfUnused(WorkerId worker) {
  const auto found = peers_.find(worker);
  if (closing_ || found == peers_.end()) return;
  Peer& peer = found->second;
  // The data of a closing peer's messages may still be on its way.
  const Code code = peer.endpoint.status().code();
  if (code == Code::kOk || (code == Code::kPeerClosed && !peer.ended)) return;
  if (addresses_->IndexOf(worker) != FI_ADDR_NOTAVAIL) return;
  if (peer.endpoint.Probe(kAnyTag).ok()) {
    any_kept_for_messages_ = true;
    return;
  }
  const auto entry = introduced_.find(peer.service);
  if (entry != introduced_.end() && entry->second == worker) introduced_.erase(entry);
  peers_.erase(found);
}

void Peers::CloseAll() {
  closing_ = true;
  routes_.clear();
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
