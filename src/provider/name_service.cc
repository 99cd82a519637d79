#include "provider/name_service.h"

#include "provider/operations.h"
#include "provider/tags.h"
#include "towline/host.h"

namespace towline::provider {

Result<Listener> ServeName(Worker& worker, ServiceName& where, const Address& name) {
  Result<Listener> listener = worker.Listen(where.HostPort(), [&name](ConnectionRequest request) {
    Endpoint caller = request.Accept();
    Detach(caller.Send(kNameTag, name.bytes(), {.memory = MemoryKind::kHost}));
    Detach(caller.Close());
  });
  if (listener.ok()) where.set_port(listener->port());
  return listener;
}

Result<ServiceName> OnBestInterface(const ServiceName& where) {
  const Result<HostInfo> host = InspectHost({.transports = "tcp"});
  if (!host.ok()) return host.status();
  for (const HostInfo::Device& device : host->devices) {
    if (device.transport != "tcp" || !device.problem.empty()) continue;
    std::optional<ServiceName> found = ServiceName::Resolve(device.address.c_str(), nullptr,
                                                            FI_NUMERICHOST, where.socket_format());
    if (!found) continue;
    found->set_port(where.port());
    return *found;
  }
  return Status(Code::kUnavailable, "no interface has an address of that format", EADDRNOTAVAIL);
}

NameQuery::NameQuery(Worker& worker, const ServiceName& where)
    : server_(worker.Connect(where.HostPort(), {.timeout = kForever})),
      reply_(server_->Receive(kNameTag, name_, {.memory = MemoryKind::kHost})) {}

Result<Address> NameQuery::TakeAnswer() {
  if (!server_.ok()) return server_.status();
  const Completion done = reply_.Wait();
  Detach(server_->Close());
  return done.ok() ? Address::FromBytes(name_) : done.status;
}

}  // namespace towline::provider
