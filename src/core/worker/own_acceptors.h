#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/worker/accept_queue.h"

namespace towline::core {

// Where a worker accepts lanes apart from its listeners: for its address, and for the sessions of
// its endpoints. Each acceptor is opened when it is first needed, and lasts as long as the worker.
class OwnAcceptors {
 public:
  OwnAcceptors(AcceptContext& shared, AcceptQueue::OnHello on_hello)
      : context_(shared.context), queue_(shared, std::move(on_hello)) {}

  // Opens those for the worker's address. `transports` are best first.
  Status Advertise(std::span<Transport* const> transports);
  std::vector<Contact> advertised() const;

  // As LocalNetwork::JoinContacts, for one transport. None if it cannot accept.
  std::vector<Contact> JoinContacts(Transport& transport, bool same_host);

 private:
  enum class Purpose : std::uint8_t { kAny, kJoins, kJoinsOnThisHost };

  struct Entry {
    const Transport* transport;
    Purpose purpose;
    std::unique_ptr<Acceptor> acceptor;  // Null if the one for any purpose serves.
  };

  const Entry* Find(const Transport& transport, Purpose purpose) const;
  Result<Acceptor*> Open(Transport& transport, Purpose purpose);

  Context& context_;
  AcceptQueue queue_;
  std::vector<Entry> open_;
  std::vector<const Acceptor*> advertised_;
};

}  // namespace towline::core
