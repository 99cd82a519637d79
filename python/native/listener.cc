// What comes to a worker unasked: callers, endpoints that peers open, and active messages.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "operations.h"

namespace towline::python {
namespace {

// Callers that have been accepted before Python has asked for them.
constexpr std::size_t kMaxBacklog = 65'536;

// It has one of the two.
struct Caller {
  ConnectionRequest request;
  std::shared_ptr<Peer> accepted;
};

struct Callers {
  std::shared_ptr<Inbox<Caller>> inbox;
  std::shared_ptr<Listener> listener;  // Null for the worker's own address, and once closed.
};

std::shared_ptr<Peer> Accept(Peers& peers, ConnectionRequest& request) {
  std::string data(reinterpret_cast<const char*>(request.private_data().data()),
                   request.private_data().size());
  return peers.Keep(request.Accept(), std::move(data));
}

Owned<Callers> Listen(const WorkerHandle& self, const std::optional<std::string>& host_port,
                      bool screens) {
  const std::shared_ptr<Worker> worker = self.worker->Get();
  auto inbox = std::make_shared<Inbox<Caller>>(self.worker->peers->ready);
  auto on_request = [inbox, peers = self.worker->peers, screens](ConnectionRequest request) {
    if (screens) return inbox->Add({std::move(request), nullptr});
    if (inbox->size() >= kMaxBacklog) return request.Reject("too many callers wait to be accepted");
    inbox->Add({{}, Accept(*peers, request)});
  };
  Listener listener = Unwrap(Blocking([&] {
    return host_port ? worker->Listen(*host_port, on_request) : worker->Listen(on_request);
  }));
  return {self.worker, std::make_shared<Callers>(std::move(inbox),
                                                 std::make_shared<Listener>(std::move(listener)))};
}

Owned<Callers> ListenByAddress(const WorkerHandle& self) {
  auto inbox = std::make_shared<Inbox<Caller>>(self.worker->peers->ready);
  self.worker->Get()->OnEndpoint([inbox, peers = self.worker->peers](Endpoint endpoint) {
    inbox->Add({{}, peers->Keep(std::move(endpoint))});
  });
  return {self.worker, std::make_shared<Callers>(std::move(inbox), nullptr)};
}

void Close(const Owned<Callers>& self) {
  if (self.worker->inherited()) return;
  Blocking([listener = std::move(self.value->listener)]() mutable { listener.reset(); });
  for (const Caller& caller : self.value->inbox->Close({Code::kClosed, "the listener is closed"})) {
    if (caller.accepted != nullptr) caller.accepted->endpoint.Abort();
  }
  if (const auto worker = self.worker->Find()) worker->Wake();  // For those who wait to accept.
}

ConnectionRequest& Unanswered(const Owned<Caller>& self) {
  if (!self.get().request) Raise({Code::kStaleHandle, "the caller has been answered already"});
  return self.value->request;
}

template <typename Item>
nb::object Own(const WorkerPtr& worker, Item item) {
  return nb::cast(Owned<Item>{worker, std::make_shared<Item>(std::move(item))});
}

}  // namespace

void BindListener(nb::module_& module) {
  using Request = const Owned<Caller>&;
  nb::class_<Owned<Caller>>(module, "Caller")
      .def("describe",
           [](Request self) {
             const ConnectionRequest& request = Unanswered(self);
             return nb::make_tuple(
                 Text(request.peer_name()),
                 nb::bytes(request.private_data().data(), request.private_data().size()));
           })
      .def("accept",
           [](Request self) {
             std::shared_ptr<Peer> peer = std::move(self.get().accepted);
             return Owned<Peer>{self.worker, peer != nullptr
                                                 ? peer
                                                 : Accept(*self.worker->peers, Unanswered(self))};
           })
      .def("reject", [](Request self, std::string_view reason) { Unanswered(self).Reject(reason); })
      .def("hand_to", [](Request self, const Owned<Callers>& to) {
        const std::shared_ptr<Listener> listener = to.get().listener;
        if (listener == nullptr) Raise({Code::kClosed, "that listener is closed"});
        Check(Unanswered(self).HandTo(*listener));
      });

  using Source = const Owned<Callers>&;
  nb::class_<Owned<Callers>>(module, "Listener")
      .def_static("listen", &Listen, nb::arg(), nb::arg().none(), nb::arg())
      .def_static("by_address", &ListenByAddress)
      .def("host_port", [](Source self) { return Text(self.value->listener->host_port()); })
      .def("next",
           [](Source self) {
             return Take<Caller>::Start(self.worker, {self.value, self.value->inbox.get()},
                                        Own<Caller>);
           })
      .def("close", &Close);

  using Messages = Owned<Inbox<Message>>;
  nb::class_<Messages>(module, "ActiveMessages")
      .def_static("open",
                  [](const WorkerHandle& self, nb::handle id) {
                    auto inbox = std::make_shared<Inbox<Message>>(self.worker->peers->ready);
                    self.worker->Get()->OnActiveMessage(
                        static_cast<HandlerId>(Unsigned(id, "id", UINT32_MAX)),
                        [inbox](Message message) { inbox->Add(std::move(message)); });
                    return Messages{self.worker, std::move(inbox)};
                  })
      .def("next", [](const Messages& self) {
        return Take<Message>::Start(self.worker, self.value, Own<Message>);
      });
}

}  // namespace towline::python
