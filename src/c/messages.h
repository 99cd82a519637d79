// What workers, endpoints and messages have in common.
#pragma once

#include "absl/container/inlined_vector.h"
#include "c/bridge.h"

namespace towline::c {

// `convert` of each of the caller's elements.
template <typename Element, typename Convert>
auto ListOf(const Element* elements, std::size_t count, Convert convert) {
  absl::InlinedVector<std::invoke_result_t<Convert, Element>, 8> list;
  if (count == 0) return list;
  if (count > PTRDIFF_MAX / sizeof(Element))
    throw InvalidArgument{"a list's count is more than memory can hold"};
  list.reserve(count);
  for (const Element& element : std::span(&Required(elements), count))
    list.push_back(convert(element));
  return list;
}

template <typename Span>
auto BuffersOf(const towline_buffer* buffers, std::size_t count) {
  return ListOf(buffers, count,
                [](towline_buffer buffer) { return Span(BytesAt(buffer.data, buffer.size)); });
}

inline towline_code WriteEnvelope(towline_envelope* out, const Result<Envelope>& envelope) {
  if (!envelope.ok()) return Report(envelope.status());
  if (out == nullptr) return TOWLINE_OK;
  WriteStruct(out, {.struct_size = 0,
                    .tag = envelope->tag,
                    .length = envelope->length,
                    .source = static_cast<std::uint64_t>(envelope->source),
                    .sender = static_cast<std::uint64_t>(envelope->sender),
                    .immediate = envelope->immediate,
                    .reserved = 0});
  return TOWLINE_OK;
}

inline towline_code WriteCounters(towline_counters* out, const WorkerCounters& all) {
  const Counters& traffic = all.traffic;
  WriteStruct(out, {.struct_size = 0,
                    .messages_sent = traffic.messages_sent,
                    .bytes_sent = traffic.bytes_sent,
                    .messages_received = traffic.messages_received,
                    .bytes_received = traffic.bytes_received,
                    .rendezvous_sends = traffic.rendezvous_sends,
                    .unexpected_messages = traffic.unexpected_messages,
                    .credit_waits = traffic.credit_waits,
                    .control_frames = traffic.control_frames,
                    .failovers = traffic.failovers,
                    .strangers_dropped = all.strangers_dropped,
                    .packets_resent = all.packets_resent,
                    .packets_dropped = all.packets_dropped,
                    .endpoints = all.endpoints,
                    .pending_operations = all.pending_operations,
                    .held_bytes = all.held_bytes,
                    .secret_mismatches = all.secret_mismatches});
  return TOWLINE_OK;
}

inline ReceiveOptions ReceiveOptionsOf(const towline_receive_options* theirs) {
  const towline_receive_options options = ReadStruct(theirs);
  return {.memory = MemoryKindOf(options.memory), .stream = options.stream};
}

// The calls that receive, of a worker or an endpoint.
template <typename Source>
towline_request* Receive(Source* source, TagMatch match, void* buffer, std::size_t size) {
  return StartOn(source, [&](auto& from) { return from.Receive(match, BytesAt(buffer, size)); });
}
template <typename Source>
towline_request* ReceiveList(Source* source, TagMatch match, const towline_buffer* buffers,
                             std::size_t count, const towline_receive_options* options) {
  return StartOn(source, [&](auto& from) {
    return from.Receive(match, BuffersOf<MutableBytes>(buffers, count), ReceiveOptionsOf(options));
  });
}
template <typename Source>
towline_code Probe(Source* source, TagMatch match, towline_envelope* envelope) {
  return Guarded([&] { return WriteEnvelope(envelope, Of(source).Probe(match)); });
}
template <typename Source>
towline_request* Claim(Source* source, TagMatch match, towline_message* message) {
  return StartOn(source, [&](auto& from) { return from.Claim(match, Required(message).value); });
}

}  // namespace towline::c
