#include "core/endpoint/transport_selector.h"

#include <algorithm>

#include "core/base/format.h"

namespace towline::core {

std::vector<TransportId> TransportSelector::data_transports() const {
  std::vector<TransportId> ids;
  for (const auto& [name, transport] : candidates_) {
    if (transport.ok()) ids.push_back((*transport)->id());
  }
  return ids;
}

std::vector<Route> TransportSelector::RoutesTo(HostId host,
                                               std::span<const Contact> contacts) const {
  std::vector<Route> routes;
  for (const auto& [name, transport] : candidates_) {
    for (const bool host_only : {true, false}) {
      if (!transport.ok() || (host_only && host != network_->here())) continue;
      for (const Contact& contact : contacts) {
        if (contact.transport != (*transport)->id() || contact.host_only != host_only) continue;
        if (Transport* port = NearerPortTo(contact, **transport)) routes.push_back({port, contact});
        routes.push_back({*transport, contact});
      }
    }
  }
  return routes;
}

// Where each rail is a network of its own, ports reach only their like.
Transport* TransportSelector::NearerPortTo(const Contact& contact, const Transport& first) const {
  if (!first.HasNearerPortTo(contact)) return nullptr;
  const std::span<Transport* const> ports = network_->OpenOtherPorts(first.name());
  const auto affinity = [&contact](const Transport* port) { return port->AffinityTo(contact); };
  const auto nearest = std::ranges::max_element(ports, {}, affinity);
  return nearest != ports.end() && affinity(*nearest) > affinity(&first) ? *nearest : nullptr;
}

std::string TransportSelector::Explain(const Transport& chosen, HostId host) const {
  std::string reason;
  for (const Candidate& better : candidates_) {
    if (better.name == chosen.name()) break;
    AppendFormatted(&reason, "%snot %s: %s", reason.empty() ? "" : "; ", better.name,
                    WhyNot(better, host));
  }
  return reason.empty() ? "the first choice" : reason;
}

std::string_view TransportSelector::WhyNot(const Candidate& candidate, HostId host) const {
  if (!candidate.transport.ok()) return candidate.transport.status().message();
  const Transport* transport = *candidate.transport;
  if (const auto found = passed_over_.find(transport); found != passed_over_.end()) {
    return found->second;
  }
  return transport->scope() == Transport::Scope::kThisHost && host != network_->here()
             ? "the peer is on another host, or in another network namespace"
             : "the peer does not offer it";
}

}  // namespace towline::core
