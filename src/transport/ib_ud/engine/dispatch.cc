#include "transport/ib_ud/engine/dispatch.h"

namespace towline::ud {
namespace {

bool IsWellFormed(const Header& header, Bytes payload) {
  const bool to_someone = header.to != Incarnation::kNone;
  const bool from_someone = header.from != Incarnation::kNone;
  switch (header.type) {
    case PacketType::kCreq: return !to_someone && from_someone && Call::Decode(payload);
    case PacketType::kData: return to_someone && from_someone && !payload.empty();
    case PacketType::kCrep:
    case PacketType::kAck:
    case PacketType::kFin: return to_someone && from_someone && payload.empty();
    case PacketType::kReset: return to_someone && payload.empty();
  }
  return false;
}

Connection* FindOwner(const Commons& commons, const Header& header) {
  const bool call = header.type == PacketType::kCreq;
  const auto& table = call ? commons.by_caller : commons.connections;
  const auto found = table.find(call ? header.from : header.to);
  if (found == table.end()) return nullptr;
  return found->second->Owns(header) ? found->second : nullptr;
}

}  // namespace

Dispatched Dispatch(Commons& commons, Datagram& datagram, core::Instant now, OnCall on_call) {
  commons.spent.PushBack(datagram);  // Unless a connection takes it.
  const auto drop = [&commons](const Dispatched& outcome) {
    ++commons.counters.dropped;
    return outcome;
  };
  if (datagram.bytes.size() < Header::kBytes) return drop({});
  const Header& header = datagram.header = Header::Decode(datagram.bytes.data());
  if (!IsWellFormed(header, datagram.payload())) return drop({});

  if (Connection* owner = FindOwner(commons, header)) [[likely]] {
    return owner->Receive(datagram, now) ? Dispatched{owner} : drop({owner});
  }
  if (header.type == PacketType::kReset) return drop({});
  if (header.type == PacketType::kCreq) {
    if (commons.half_open == kMaxHalfOpen) return drop({});
    if (Connection* answering = on_call(*Call::Decode(datagram.payload()))) {
      answering->Answer(header);
      return {answering};
    }
  }
  return drop({.reset = Header{.type = PacketType::kReset, .to = header.from, .from = header.to}});
}

}  // namespace towline::ud
