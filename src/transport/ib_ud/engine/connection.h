#pragma once

#include <cstdint>

#include "transport/ib_ud/engine/inbound.h"
#include "transport/ib_ud/engine/outbound.h"

namespace towline::ud {

// A reliable stream each way over datagrams, between two ends that know each other's id. It does no
// I/O: packets and time go in, and its owner takes packets out. docs/ud.md has the rules.
class Connection {
 public:
  // The low half of each end's id is its first PSN.
  Connection(Context& context, std::uint64_t id)
      : context_(context), id_(id), outbound_(context, static_cast<Psn>(id)), inbound_(context) {}

  // Before any other call.
  void Open(std::uint64_t peer) {
    peer_ = peer;
    inbound_.Start(static_cast<Psn>(peer));
  }

  Outbound& outbound() { return outbound_; }
  const Outbound& outbound() const { return outbound_; }

  // Needs outbound().has_packet().
  [[gnu::always_inline]] Packet TakePacket(core::Instant now) {
    Packet packet = outbound_.TakePacket(now);
    Stamp(packet.header);
    return packet;
  }
  // Take it last, because any packet does its job.
  bool has_ack() const { return inbound_.owes_ack() || owes_question_; }
  Packet TakeAck();

  // For a packet that Header::Parse has passed. Calls `deliver` with each piece of the stream that
  // is now in order. Returns false if the packet was of no use.
  bool Receive(const Header& header, MutableBytes payload, core::Instant now, const auto& deliver) {
    if (header.from != peer_ || !outbound_.OnAck(header, now)) return false;
    question_answered_ |= (header.flags & Header::kAnswer) != 0;
    if (header.type == PacketType::kData) return inbound_.Receive(header, payload, now, deliver);
    if ((header.flags & Header::kAckNow) != 0) inbound_.OweAck(Header::kAnswer);
    return true;
  }

  core::Instant deadline() const { return std::min(outbound_.deadline(), inbound_.deadline()); }
  // May be called early. Returns false if the peer answers our small packets, but for the context's
  // patience no data has reached it.
  [[nodiscard]] bool OnTimeout(core::Instant now);

 private:
  void Stamp(Header& header) {
    header.to = peer_;
    header.from = id_;
    inbound_.Stamp(header);
  }

  Context& context_;
  const std::uint64_t id_;
  std::uint64_t peer_ = 0;
  Outbound outbound_;
  Inbound inbound_;
  Duration answered_in_vain_{};  // For this long the peer has answered, and received nothing.
  bool owes_question_ = false;
  bool question_answered_ = false;
};

}  // namespace towline::ud
