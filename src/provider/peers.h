#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "provider/address_vector.h"
#include "provider/name_service.h"

namespace towline::provider {

struct Peer {
  static constexpr std::size_t kMaxInjectsPending = 256;  // Of messages, and as many of accesses.

  void OnInjectEnded(std::uint64_t flags) {
    if ((flags & FI_SEND) == 0) {
      --accesses_injected;
    } else {
      --injects_pending;
      stalled_since.reset();
    }
  }
  // Whether the application counts a message as sent that the peer may not hold yet.
  bool owed() const { return has_unconfirmed || injects_pending + accesses_injected != 0; }

  WorkerId worker = WorkerId::kNone;
  EndpointId id = EndpointId::kNone;
  Endpoint endpoint;
  std::string service;  // Its own ServiceName, as a host and port, if it has told us one.
  bool was_connected = false;
  bool has_unconfirmed = false;  // A send has completed, or a reply has left, with no confirmation.
  std::size_t accesses_injected = 0;  // And not yet answered.
  std::size_t injects_pending = 0;
  // Since when injects have been refused, with none leaving.
  std::optional<std::chrono::steady_clock::time_point> stalled_since;
  bool ended = false;
  Request close;
  bool close_awaited = false;
};

// A worker's endpoints, by the indices of an address vector. Each is made on first use, by either
// side. One that has failed stays so until its address is removed and inserted again.
class Peers final : AddressVector::Watcher {
 public:
  // `service` is where this endpoint tells its address, if it does.
  Peers(Worker& worker, AddressVector& addresses, const std::optional<ServiceName>& service);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  // These four return 0 or a negative FI_E*. With -FI_EAGAIN they have made progress.
  // `peer` lasts until the worker's next Progress.
  int Reach(fi_addr_t index, Peer*& peer) {
    peer = index < routes_.size() ? routes_[index].peer : nullptr;
    return peer != nullptr ? 0 : MakeRoute(index, peer);
  }
  // For a receive. A peer that has introduced itself need not be asked, and may have gone.
  int ReachSender(fi_addr_t index, Peer*& peer) {
    peer = index < routes_.size() ? routes_[index].peer : nullptr;
    if (peer == nullptr) peer = FindIntroduced(index);
    return peer != nullptr ? 0 : MakeRoute(index, peer);
  }
  int RequireConnection(Peer& peer);
  int TryLater() {
    addresses_->domain().OnCallRefused();
    Progress();
    return -FI_EAGAIN;
  }

  void Progress() { addresses_->domain().Progress(worker_); }

  // Null if that endpoint has been dropped.
  Peer* Find(WorkerId worker, EndpointId endpoint);
  // Also if it was inserted as a service, and has not been used.
  fi_addr_t IndexOf(WorkerId worker) const;
  void OnMessageTaken(WorkerId sender) {
    if (any_kept_for_messages_) DropIfUnused(sender);
  }

  // Tells every peer that we are closing. From then on the address vector does not call us.
  void CloseAll();
  // Whether all that were owed something have it, or never will.
  bool Settled();

 private:
  struct Route {
    Peer* peer = nullptr;
    std::unique_ptr<NameQuery> query;
  };

  [[gnu::noinline]] int MakeRoute(fi_addr_t index, Peer*& peer);
  [[gnu::noinline]] Peer* FindIntroduced(fi_addr_t index);
  int AskForAddress(fi_addr_t index, const ServiceName& service);
  void Adopt(Endpoint endpoint);
  void OnIntroduction(const Message& message);
  void Keep(Peer& peer, WorkerId worker, Endpoint endpoint);
  void OnRemoved(fi_addr_t index, WorkerId worker) override;
  [[gnu::noinline]] void DropIfUnused(WorkerId worker);

  Worker& worker_;
  Hold<AddressVector> addresses_;
  const Name introduction_;  // Empty if there is none to make.
  std::unordered_map<WorkerId, Peer> peers_;
  std::unordered_map<std::string, WorkerId> introduced_;  // The latest, by Peer::service.
  std::vector<Route> routes_;                             // By index.
  bool any_kept_for_messages_ = false;
  bool closing_ = false;
};

}  // namespace towline::provider
