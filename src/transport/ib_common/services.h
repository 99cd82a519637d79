// A worker's acceptors, as callers name them.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "core/lane/transport.h"
#include "transport/ib_common/port.h"

namespace towline::ib {

using Service = std::uint16_t;

// The contents of a contact.
struct Destination {
  core::Contact ToContact(core::TransportId transport) const;
  static std::optional<Destination> FromContact(Bytes contact);

  DatagramAddress setup;
  Service service = 0;
};

class Services {
 public:
  Services();

  Result<Service> Open(core::Acceptor::Handler handler);
  void Close(Service service);
  // If the service has been closed meanwhile, so is the lane.
  void Deliver(Service service, core::LanePtr lane);

  // Only this is for other threads than the worker's.
  bool IsOpen(Service service) const;

 private:
  mutable std::mutex mutex_;  // Held for changes.
  std::map<Service, core::Acceptor::Handler> handlers_;
  Service last_;
};

}  // namespace towline::ib
