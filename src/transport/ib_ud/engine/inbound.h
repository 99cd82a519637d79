#pragma once

#include <cstdint>

#include "transport/ib_ud/engine/commons.h"
#include "transport/ib_ud/engine/timing.h"

namespace towline::ud {

// The receiving half of a connection: it puts packets in order, and knows what to acknowledge.
class Inbound {
 public:
  explicit Inbound(Commons& commons) : commons_(commons) {}
  Inbound(const Inbound&) = delete;
  Inbound& operator=(const Inbound&) = delete;
  ~Inbound() { DropHeld(); }

  void Start(Psn first) { expected_ = echo_ = first; }
  // Whether the peer's kFin has come, and all before it.
  bool finished() const { return finished_; }

  // For kData and kFin. Returns false if it has no use for the datagram.
  bool Receive(Datagram& datagram, core::Instant now);
  void DropHeld();

  bool owes_ack() const { return owes_ack_; }
  void OweAck(std::uint8_t flags = 0) {
    owes_ack_ = true;
    flags_ |= flags;
  }
  // Every packet that leaves acknowledges all there is.
  void Stamp(Header& header) {
    header.flags |= std::exchange(flags_, 0);
    header.window = commons_.share.window();
    header.echo = echo_;
    header.sack = held_psns_;
    header.ack = expected_;
    owes_ack_ = false;
    ack_due_ = core::kNever;
  }

  core::Instant deadline() const { return ack_due_; }
  void OnTimeout(core::Instant now) {
    if (ack_due_ > now) return;
    ack_due_ = core::kNever;
    if (!owes_ack_) OweAck(Header::kDelayed);
  }

 private:
  void Pass(Datagram& datagram);
  void PassHeld();

  Commons& commons_;
  DatagramList held_;            // As they came.
  std::uint64_t held_psns_ = 0;  // Bit i: expected_ + i.
  core::Instant ack_due_ = core::kNever;
  Psn expected_ = 0;
  Serial echo_ = 0;
  std::uint32_t share_epoch_ = 0;
  std::uint8_t flags_ = 0;
  bool owes_ack_ = false;
  bool finished_ = false;
};

}  // namespace towline::ud
