// Endpoints and messages.
#include "operations.h"

namespace towline::python {
namespace {

// A call may copy all of its bytes, and from this size that is worth letting other threads run.
constexpr std::size_t kLongCopy = std::size_t{64} << 10;

using Self = const Owned<Peer>&;

SendOptions SendOptionsOf(nb::handle immediate, nb::handle mode) {
  return {.immediate = static_cast<std::uint32_t>(Unsigned(immediate, "immediate", UINT32_MAX)),
          .mode = static_cast<SendMode>(Unsigned(mode, "mode", 2))};
}

OperationHandle Send(Self self, nb::handle tag, nb::handle data, nb::handle immediate,
                     nb::handle mode) {
  Endpoint& endpoint = self.get().endpoint;
  PinsPtr pins(new Pins);
  const auto buffers = PinAll<Bytes>(*pins, data, Use::kRead);
  Request request = endpoint.Send(Unsigned(tag, "tag"), buffers, SendOptionsOf(immediate, mode));
  return Track(self.worker, std::move(request), Yield::kNothing, std::move(pins));
}

OperationHandle SendActive(Self self, nb::handle id, nb::handle header, nb::handle segments,
                           nb::handle immediate, nb::handle mode) {
  Endpoint& endpoint = self.get().endpoint;
  PinsPtr pins(new Pins);
  const Bytes head = pins->Add(header, Use::kReadNow);
  const auto buffers = PinAll<Bytes>(*pins, segments, Use::kRead);
  Request request =
      endpoint.SendActiveMessage(static_cast<HandlerId>(Unsigned(id, "id", UINT32_MAX)), head,
                                 buffers, SendOptionsOf(immediate, mode));
  return Track(self.worker, std::move(request), Yield::kNothing, std::move(pins));
}

// `pieces` yields pairs of an offset and a buffer.
template <typename Piece>
OperationHandle Access(Self self, const RemoteKey& key, nb::handle pieces, nb::handle notify,
                       nb::handle immediate) {
  constexpr bool kPuts = std::is_same_v<Piece, PutPiece>;
  Endpoint& endpoint = self.get().endpoint;
  AccessOptions options{
      .immediate = static_cast<std::uint32_t>(Unsigned(immediate, "immediate", UINT32_MAX))};
  if (!notify.is_none()) options.notify = Unsigned(notify, "notify");
  PinsPtr pins(new Pins);
  std::vector<Piece> list;
  std::size_t bytes = 0;
  for (const nb::handle piece : pieces) {
    if (nb::len(piece) != 2) throw nb::type_error("a piece must be an offset and a buffer");
    const MutableBytes buffer = pins->Add(piece[1], kPuts ? Use::kRead : Use::kWrite);
    list.push_back({Unsigned(piece[0], "offset"), buffer});
    bytes += buffer.size();
  }
  Request request;
  {
    const WithoutGil unlocked(bytes >= kLongCopy);
    if constexpr (kPuts) {
      request = endpoint.Put(key, list, options);
    } else {
      request = endpoint.Get(key, list, options);
    }
  }
  return Track(self.worker, std::move(request), Yield::kNothing, std::move(pins));
}

// With an `expected` value it is a compare-and-swap.
OperationHandle Atomic(Self self, const RemoteKey& key, nb::handle offset, int op,
                       nb::handle operand, nb::handle expected, bool is_wide) {
  Endpoint& endpoint = self.get().endpoint;
  const std::uint64_t max = is_wide ? UINT64_MAX : UINT32_MAX;
  const std::uint64_t at = Unsigned(offset, "offset");
  const std::uint64_t value = Unsigned(operand, "the operand", max);
  const auto narrow = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  Request request;
  if (expected.is_none()) {
    const auto kind = static_cast<AtomicOp>(op);
    request = is_wide ? endpoint.Atomic64(key, at, kind, value)
                      : endpoint.Atomic32(key, at, kind, narrow(value));
  } else {
    const std::uint64_t old = Unsigned(expected, "expected", max);
    request = is_wide ? endpoint.CompareSwap64(key, at, old, value)
                      : endpoint.CompareSwap32(key, at, narrow(old), narrow(value));
  }
  return Track(self.worker, std::move(request), Yield::kFetched);
}

template <Request (Endpoint::*kCall)()>
OperationHandle Confirm(Self self) {
  return Track(self.worker, (self.get().endpoint.*kCall)(), Yield::kNothing);
}

void BindMessage(nb::module_& module) {
  using Handle = const Owned<Message>&;
  nb::class_<Owned<Message>>(module, "Message")
      .def("describe",
           [](Handle self) {
             const Message& message = self.get();
             nb::list sizes;
             for (const std::uint64_t size : message.segment_sizes()) sizes.append(size);
             return nb::make_tuple(EnvelopeTuple(message.envelope()),
                                   nb::bytes(message.header().data(), message.header().size()),
                                   sizes);
           })
      .def(
          "receive",
          [](Handle self, nb::handle into) {
            PinsPtr pins(new Pins);
            const bool is_list = nb::isinstance<nb::list>(into) || nb::isinstance<nb::tuple>(into);
            const auto buffers = PinAll<MutableBytes>(*pins, into, Use::kWrite);
            Request request =
                is_list ? self.get().Receive(buffers) : self.get().Receive(buffers[0]);
            return Track(self.worker, std::move(request), Yield::kEnvelope, std::move(pins));
          },
          nb::arg().none())
      .def("put_back", [](Handle self) { self.get().PutBack(); })
      .def("decline", [](Handle self) { self.get().Decline(); });
}

}  // namespace

void BindEndpoint(nb::module_& module) {
  const auto any = nb::arg().none();
  BindMessage(module);
  nb::class_<Owned<Peer>> bound(module, "Endpoint");
  BindReceives(bound, [](Self self) { return &self.get().endpoint; });
  bound.def("send", &Send, any, any, any, any)
      .def("send_active", &SendActive, any, any, any, any, any)
      .def("put", &Access<PutPiece>, nb::arg(), any, any, any)
      .def("get", &Access<GetPiece>, nb::arg(), any, any, any)
      .def("atomic", &Atomic, nb::arg(), any, any, any, any, any)
      .def("fence", [](Self self) { self.get().endpoint.Fence(); })
      .def("flush", &Confirm<&Endpoint::Flush>)
      .def("close_send", &Confirm<&Endpoint::CloseSend>)
      .def("close", &Confirm<&Endpoint::Close>)
      .def("abort",
           [](Self self) {
             if (!self.worker->inherited()) self.value->endpoint.Abort();
           })
      .def("ended",
           [](Self self) {
             const auto never = [](const WorkerPtr&, std::monostate) { return nb::none(); };
             return Take<std::monostate>::Start(self.worker, {self.value, &self.value->end}, never);
           })
      .def("check", [](Self self) { Check(self.get().endpoint.status()); })
      .def("id", [](Self self) { return static_cast<std::uint64_t>(self.value->endpoint.id()); })
      .def("peer", [](Self self) { return static_cast<std::uint64_t>(self.get().endpoint.peer()); })
      .def("peer_name", [](Self self) { return Text(self.get().endpoint.peer_name()); })
      .def("transport", [](Self self) { return Text(self.get().endpoint.transport()); })
      .def("private_data", [](Self self) {
        return nb::bytes(self.value->private_data.data(), self.value->private_data.size());
      });
}

}  // namespace towline::python
