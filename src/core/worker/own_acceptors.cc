#include "core/worker/own_acceptors.h"

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <utility>

namespace towline::core {

const OwnAcceptors::Entry* OwnAcceptors::Find(const Transport& transport, Purpose purpose) const {
  const auto found = std::ranges::find_if(open_, [&](const Entry& entry) {
    return entry.transport == &transport && entry.purpose == purpose;
  });
  return found == open_.end() ? nullptr : &*found;
}

Result<Acceptor*> OwnAcceptors::Open(Transport& transport, Purpose purpose) {
  if (const Entry* entry = Find(transport, purpose)) return entry->acceptor.get();
  Result<std::unique_ptr<Acceptor>> acceptor =
      purpose == Purpose::kAny ? transport.Advertise(queue_.HandlerFor(transport))
                               : transport.AcceptJoins(queue_.HandlerFor(transport),
                                                       purpose == Purpose::kJoinsOnThisHost);
  if (!acceptor.ok()) return acceptor.status();
  open_.push_back({&transport, purpose, *std::move(acceptor)});
  return open_.back().acceptor.get();
}

Status OwnAcceptors::Advertise(std::span<Transport* const> transports) {
  if (!advertised_.empty()) return {};
  std::vector<const Acceptor*> acceptors;
  Status failure;
  for (Transport* transport : transports) {
    const Result<Acceptor*> acceptor = Open(*transport, Purpose::kAny);
    if (acceptor.ok()) {
      acceptors.push_back(*acceptor);
      continue;
    }
    failure = acceptor.status();
    if (failure.system_error() == ENODEV) continue;
    if (!context_.settings.transports.empty()) return failure;
    context_.log(LogLevel::kWarning, "op=address goes on without %s: %s", transport->name(),
                 failure.ToString());
  }
  advertised_ = std::move(acceptors);
  return advertised_.empty() ? failure : Status();
}

std::vector<Contact> OwnAcceptors::advertised() const {
  std::vector<Contact> contacts;
  for (const Acceptor* acceptor : advertised_) {
    std::ranges::move(acceptor->contacts(), std::back_inserter(contacts));
  }
  return contacts;
}

std::vector<Contact> OwnAcceptors::JoinContacts(Transport& transport, bool same_host) {
  const auto contacts_of = [same_host](const Acceptor& acceptor) {
    std::vector<Contact> contacts = acceptor.contacts();
    const bool has_loopback = std::ranges::any_of(contacts, &Contact::host_only);
    std::erase_if(contacts, [&](const Contact& contact) {
      return contact.host_only != (same_host && has_loopback);
    });
    return contacts;
  };
  if (const Entry* open = Find(transport, Purpose::kAny)) return contacts_of(*open->acceptor);
  Result<Acceptor*> acceptor =
      Open(transport, same_host ? Purpose::kJoinsOnThisHost : Purpose::kJoins);
  if (acceptor.ok() && *acceptor == nullptr) acceptor = Open(transport, Purpose::kAny);
  if (acceptor.ok()) return contacts_of(**acceptor);
  context_.log(LogLevel::kInfo, "op=lane accepts no further lanes over %s: %s", transport.name(),
               acceptor.status().ToString());
  return {};
}

}  // namespace towline::core
