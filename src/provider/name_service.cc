#include "provider/name_service.h"

#include "provider/operations.h"
#include "provider/tags.h"

namespace towline::provider {

Result<Listener> ServeName(Worker& worker, const ServiceName& where, const Address& name) {
  return worker.Listen(where.host_port(), [&name](ConnectionRequest request) {
    Endpoint caller = request.Accept();
    Detach(caller.Send(kNameTag, name.bytes(), {.memory = MemoryKind::kHost}));
    Detach(caller.Close());
  });
}

NameQuery::NameQuery(Worker& worker, const ServiceName& where)
    : server_(worker.Connect(where.host_port())),
      reply_(server_->Receive(kNameTag, name_, {.memory = MemoryKind::kHost})) {}

Result<Address> NameQuery::TakeAnswer() {
  if (!server_.ok()) return server_.status();
  const Completion done = reply_.Wait();
  Detach(server_->Close());
  return done.ok() ? Address::FromBytes(name_) : done.status;
}

}  // namespace towline::provider
