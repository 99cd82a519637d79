#pragma once

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "provider/address_vector.h"

namespace towline::provider {

// A worker's endpoints, by the indices of an address vector. Each is made on first use, by either
// side. One that has failed stays so until its address is removed and inserted again.
class Peers final : AddressVector::Watcher {
 public:
  Peers(Worker& worker, AddressVector& addresses);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  Result<Endpoint*> At(fi_addr_t index);
  fi_addr_t IndexOf(WorkerId worker) const { return addresses_->IndexOf(worker); }
  void OnMessageTaken(WorkerId sender) {
    if (!kept_for_messages_.empty() && kept_for_messages_.erase(sender) != 0) OnRemoved(sender);
  }

  std::vector<Request> CloseAll();

 private:
  Endpoint& Keep(WorkerId worker, Endpoint endpoint);
  void OnRemoved(WorkerId worker) override;

  Worker& worker_;
  Hold<AddressVector> addresses_;
  absl::node_hash_map<WorkerId, Endpoint> endpoints_;
  absl::flat_hash_set<WorkerId> kept_for_messages_;
};

}  // namespace towline::provider
