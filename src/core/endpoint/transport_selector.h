// Which of a worker's transports lead to a peer, and why the others do not.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/hash_table.h"
#include "core/endpoint/hello.h"
#include "core/lane/transport.h"

namespace towline::core {

// A transport of this build, as a worker has found it: usable, or not and why.
struct Candidate {
  std::string_view name;
  Result<Transport*> transport;  // Or why it may not carry this worker's data.
};

// One of a peer's contacts, and our transport that dials it.
struct Route {
  Transport* transport;
  Contact contact;
};

// Orders the routes of one connect, and remembers why the better transports were passed over.
class TransportSelector {
 public:
  // `candidates` are best first, and must outlive this.
  TransportSelector(std::span<const Candidate> candidates, HostId here)
      : candidates_(candidates), here_(here) {}

  std::vector<TransportId> data_transports() const;
  // Best first.
  std::vector<Route> RoutesTo(HostId host, std::span<const Contact> contacts) const;

  // A transport keeps the first reason that it is given.
  void PassOver(const Transport& transport, std::string_view why) {
    passed_over_.try_emplace(&transport, why);
  }
  // As Endpoint::transport_reason.
  std::string Explain(const Transport& chosen, HostId host) const;

 private:
  std::string_view WhyNot(const Candidate& candidate, HostId host) const;

  std::span<const Candidate> candidates_;
  HostId here_;
  FlatMap<const Transport*, std::string> passed_over_;
};

}  // namespace towline::core
