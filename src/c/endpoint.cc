// Endpoints and messages.
#include <string>

#include "c/messages.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

static_assert(TOWLINE_SEND_SYNCHRONOUS == static_cast<int>(SendMode::kSynchronous) &&
              TOWLINE_LANE_STANDBY == static_cast<int>(LaneRole::kStandby));

namespace {

SendOptions SendOptionsOf(const towline_send_options* theirs) {
  const towline_send_options options = ReadStruct(theirs);
  return {
      .immediate = options.immediate,
      .mode = EnumOf(options.mode, SendMode::kSynchronous, "there is no such towline_send_mode"),
      .memory = MemoryKindOf(options.memory),
      .stream = options.stream};
}

}  // namespace

towline_request* towline_endpoint_send(towline_endpoint* endpoint, uint64_t tag, const void* data,
                                       size_t size, const towline_send_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Send(tag, BytesAt(data, size), SendOptionsOf(options));
  });
}

towline_request* towline_endpoint_send_list(towline_endpoint* endpoint, uint64_t tag,
                                            const towline_buffer* buffers, size_t count,
                                            const towline_send_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Send(tag, BuffersOf<Bytes>(buffers, count), SendOptionsOf(options));
  });
}

towline_request* towline_endpoint_send_active_message(towline_endpoint* endpoint, uint32_t handler,
                                                      const void* header, size_t header_size,
                                                      const towline_buffer* segments, size_t count,
                                                      const towline_send_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.SendActiveMessage(handler, BytesAt(header, header_size),
                                BuffersOf<Bytes>(segments, count), SendOptionsOf(options));
  });
}

towline_request* towline_endpoint_receive(towline_endpoint* endpoint, uint64_t tag, uint64_t mask,
                                          void* buffer, size_t size) {
  return Receive(endpoint, {tag, mask}, buffer, size);
}

towline_request* towline_endpoint_receive_list(towline_endpoint* endpoint, uint64_t tag,
                                               uint64_t mask, const towline_buffer* buffers,
                                               size_t count,
                                               const towline_receive_options* options) {
  return ReceiveList(endpoint, {tag, mask}, buffers, count, options);
}

towline_code towline_endpoint_probe(towline_endpoint* endpoint, uint64_t tag, uint64_t mask,
                                    towline_envelope* envelope) {
  return Probe(endpoint, {tag, mask}, envelope);
}

towline_request* towline_endpoint_claim(towline_endpoint* endpoint, uint64_t tag, uint64_t mask,
                                        towline_message* message) {
  return Claim(endpoint, {tag, mask}, message);
}

uint64_t towline_endpoint_discard(towline_endpoint* endpoint, uint64_t tag, uint64_t mask) {
  return Of(endpoint).Discard({tag, mask});
}

uint64_t towline_endpoint_discard_all(towline_endpoint* endpoint) { return Of(endpoint).Discard(); }

towline_request* towline_endpoint_flush(towline_endpoint* endpoint) {
  return StartOn(endpoint, [&](Endpoint& to) { return to.Flush(); });
}

towline_request* towline_endpoint_close_send(towline_endpoint* endpoint) {
  return StartOn(endpoint, [&](Endpoint& to) { return to.CloseSend(); });
}

towline_request* towline_endpoint_close(towline_endpoint* endpoint) {
  return StartOn(endpoint, [&](Endpoint& to) { return to.Close(); });
}

void towline_endpoint_abort(towline_endpoint* endpoint) { Of(endpoint).Abort(); }

towline_code towline_endpoint_on_end(towline_endpoint* endpoint,
                                     void (*handler)(void* context, towline_code code),
                                     void* context) {
  if (endpoint == nullptr) return ReportNullHandle();
  return Guarded([&] {
    const auto call = [handler, context](const Status& status) {
      handler(context, Report(status));
    };
    endpoint->value.OnEnd(handler != nullptr ? call : Callback<const Status&>());
    return TOWLINE_OK;
  });
}

towline_code towline_endpoint_share(const towline_endpoint* endpoint, towline_endpoint** other) {
  return Create(other, [&]() -> Result<Endpoint> {
    if (endpoint == nullptr) return Endpoint().status();
    return endpoint->value.Share();
  });
}

void towline_endpoint_free(towline_endpoint* endpoint) { delete endpoint; }

towline_code towline_endpoint_status(const towline_endpoint* endpoint) {
  return Guarded([&] { return Report(Of(endpoint).status()); });
}

uint64_t towline_endpoint_id(const towline_endpoint* endpoint) {
  return static_cast<uint64_t>(Of(endpoint).id());
}

uint64_t towline_endpoint_peer(const towline_endpoint* endpoint) {
  return static_cast<uint64_t>(Of(endpoint).peer());
}

size_t towline_endpoint_peer_name(const towline_endpoint* endpoint, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(endpoint).peer_name(); });
}

size_t towline_endpoint_transport(const towline_endpoint* endpoint, char* text, size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(endpoint).transport(); });
}

size_t towline_endpoint_transport_reason(const towline_endpoint* endpoint, char* text,
                                         size_t capacity) {
  return WriteText(text, capacity, [&] { return Of(endpoint).transport_reason(); });
}

towline_code towline_endpoint_counters(const towline_endpoint* endpoint,
                                       towline_counters* counters) {
  if (endpoint == nullptr) return ReportNullHandle();
  return Guarded([&] { return WriteCounters(counters, {.traffic = endpoint->value.counters()}); });
}

towline_code towline_endpoint_lanes(const towline_endpoint* endpoint,
                                    void (*visit)(void* context, const towline_lane* lane),
                                    void* context) {
  if (endpoint == nullptr) return ReportNullHandle();
  if (visit == nullptr) return ReportInvalid("the function to call is NULL");
  return Guarded([&] {
    for (const LaneInfo& info : endpoint->value.lanes()) {
      const std::string transport(info.transport);
      const towline_lane lane{.struct_size = sizeof lane,
                              .transport = transport.c_str(),
                              .peer_name = info.peer_name.c_str(),
                              .bytes_sent = info.bytes_sent,
                              .bytes_received = info.bytes_received,
                              .role = static_cast<towline_lane_role>(info.role),
                              .stalled = info.stalled,
                              .encrypted = info.encrypted};
      visit(context, &lane);
    }
    return TOWLINE_OK;
  });
}

towline_code towline_message_create(towline_message** message) {
  return Create(message, [] { return Message(); });
}

towline_code towline_message_envelope(const towline_message* message, towline_envelope* envelope) {
  return Guarded([&] {
    if (!Of(message)) return Report({Code::kStaleHandle, "the message is NULL or empty"});
    return WriteEnvelope(envelope, message->value.envelope());
  });
}

const void* towline_message_header(const towline_message* message, size_t* size) {
  return DataOf(Of(message).header(), size);
}

const uint64_t* towline_message_segment_sizes(const towline_message* message, size_t* count) {
  return DataOf(Of(message).segment_sizes(), count);
}

towline_request* towline_message_receive(towline_message* message, void* buffer, size_t size) {
  return StartOn(message, [&](Message& from) { return from.Receive(BytesAt(buffer, size)); });
}

towline_request* towline_message_receive_list(towline_message* message,
                                              const towline_buffer* buffers, size_t count,
                                              const towline_receive_options* options) {
  return StartOn(message, [&](Message& from) {
    return from.Receive(BuffersOf<MutableBytes>(buffers, count), ReceiveOptionsOf(options));
  });
}

void towline_message_put_back(towline_message* message) {
  if (message != nullptr) message->value.PutBack();
}

void towline_message_free(towline_message* message) { delete message; }
