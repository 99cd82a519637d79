// From a node and a service to a worker's address. The connection that asks carries nothing else,
// so two workers still share one endpoint pair, however each names the other.
#pragma once

#include <array>

#include "provider/service_name.h"
#include "towline/worker.h"

namespace towline::provider {

// Tells each caller `name`, which must outlive the worker. `where` gets the port that was bound.
Result<Listener> ServeName(Worker& worker, ServiceName& where, const Address& name);
// `where`, on the interface that a worker's address would offer first.
Result<ServiceName> OnBestInterface(const ServiceName& where);

class NameQuery {
 public:
  NameQuery(Worker& worker, const ServiceName& where);

  bool done() const { return reply_.done(); }
  // Once done.
  Result<Address> TakeAnswer();

 private:
  std::array<std::byte, Address::kCompactBytes> name_{};
  Result<Endpoint> server_;
  Request reply_;
};

}  // namespace towline::provider
