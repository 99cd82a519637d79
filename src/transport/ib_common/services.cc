#include "transport/ib_common/services.h"

#include "core/base/random.h"
#include "transport/ib_common/memory.h"

namespace towline::ib {

core::Contact Destination::ToContact(core::TransportId transport) const {
  core::WireWriter out;
  setup.port.Encode(out);
  out.Put(static_cast<std::uint16_t>(setup.qp));
  out.Put(static_cast<std::uint8_t>(setup.qp >> 16));
  out.Put(service);
  return {transport, false, std::move(out).Finish()};
}

std::optional<Destination> Destination::FromContact(Bytes contact) {
  core::WireReader in(contact);
  Destination to{.setup = {PortAddress::Decode(in), in.Get<std::uint16_t>()}};
  to.setup.qp |= std::uint32_t{in.Get<std::uint8_t>()} << 16;
  to.service = in.Get<Service>();
  return in.ok() ? std::optional(to) : std::nullopt;
}

// So that a stale contact is unlikely to name a service of our queue pair's next owner.
Services::Services() : last_(static_cast<Service>(core::DrawRandom())) {}

Result<Service> Services::Open(core::Acceptor::Handler handler) {
  if (handlers_.size() > UINT16_MAX) {
    return Status(Code::kLimit, "a worker can have up to 65,536 listeners over RDMA");
  }
  while (handlers_.contains(++last_)) {
  }
  const std::lock_guard lock(mutex_);
  handlers_[last_] = std::move(handler);
  return last_;
}

void Services::Close(Service service) {
  const std::lock_guard lock(mutex_);
  handlers_.erase(service);
}

void Services::Deliver(Service service, core::LanePtr lane) {
  const auto handler = handlers_.find(service);
  if (handler != handlers_.end()) handler->second(std::move(lane));
}

bool Services::IsOpen(Service service) const {
  const std::lock_guard lock(mutex_);
  return handlers_.contains(service);
}

}  // namespace towline::ib
