#pragma once

#include <chrono>
#include <span>
#include <string_view>
#include <vector>

#include "core/base/rate_limit.h"
#include "core/endpoint/hello.h"
#include "core/lane/transport.h"

namespace towline::core {

// A transport of this build, as a worker has found it: usable, or not and why.
struct Candidate {
  std::string_view name;
  Result<Transport*> transport;  // Or why it may not carry this worker's data.
};

// What an endpoint needs of its worker to open lanes.
class LocalNetwork {
 public:
  virtual WorkerId self() const = 0;
  virtual HostId here() const = 0;
  virtual std::span<const Candidate> candidates() const = 0;
  // Where the peer of an endpoint that began on transport `home` can join its session.
  virtual std::vector<Contact> JoinContacts(std::string_view home, bool same_host) = 0;

  // As those of Transport, for the one of that name. The second returns all that are open.
  virtual bool HasOtherPorts(std::string_view home) const = 0;
  virtual std::span<Transport* const> OpenOtherPorts(std::string_view home) = 0;
  virtual std::vector<Contact> JoinContacts(Transport& port) = 0;

  // One link can fail thousands of endpoints at once.
  RateLimit failover_warnings{10, std::chrono::seconds(10)};

 protected:
  ~LocalNetwork() = default;
};

}  // namespace towline::core
