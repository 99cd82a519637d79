// Which of a worker's transports lead to a peer, and why the others do not.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/hash_table.h"
#include "core/endpoint/local_network.h"

namespace towline::core {

// One of a peer's contacts, and our transport that dials it.
struct Route {
  Transport* transport;
  Contact contact;
};

// Orders the routes of one connect, and remembers why the better transports were passed over.
class TransportSelector {
 public:
  // `candidates` are best first, and must outlive this.
  TransportSelector(std::span<const Candidate> candidates, LocalNetwork& network)
      : candidates_(candidates), network_(&network) {}

  std::vector<TransportId> data_transports() const;
  // Best first. It opens our other ports if one of them is on a contact's subnet, and the first is
  // not.
  std::vector<Route> RoutesTo(HostId host, std::span<const Contact> contacts) const;

  // A transport keeps the first reason that it is given.
  void PassOver(const Transport& transport, std::string_view why) {
    passed_over_.try_emplace(&transport, why);
  }
  // As Endpoint::transport_reason.
  std::string Explain(const Transport& chosen, HostId host) const;

 private:
  Transport* NearerPortTo(const Contact& contact, const Transport& first) const;
  std::string_view WhyNot(const Candidate& candidate, HostId host) const;

  std::span<const Candidate> candidates_;
  LocalNetwork* network_;
  FlatMap<const Transport*, std::string> passed_over_;
};

}  // namespace towline::core
