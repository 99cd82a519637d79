#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "transport/ib_ud/engine/context.h"
#include "transport/ib_ud/engine/timing.h"

namespace towline::ud {

// The receiving half of a connection: it puts packets in order, and knows what to acknowledge.
class Inbound {
 public:
  // In front of each piece that it has held and then delivers, for the reader's use.
  static constexpr std::size_t kHeadroom = 64;

  explicit Inbound(Context& context) : context_(context) {}
  Inbound(const Inbound&) = delete;
  Inbound& operator=(const Inbound&) = delete;
  ~Inbound() { context_.may_hold += static_cast<int>(held_.size()); }

  void Start(Psn first) { expected_ = echo_ = first; }

  // As Connection::Receive, for kData.
  bool Receive(const Header& header, MutableBytes payload, core::Instant now, const auto& deliver) {
    if (Distance(echo_, header.serial) > 0) echo_ = header.serial;
    if ((header.flags & Header::kAckNow) != 0) {
      context_.share.OnBusySender(share_epoch_);
      OweAck();
    }
    // The sender must hear at once of a gap, of its end, and of what it has sent twice.
    if (header.psn != expected_ || held_psns_ != 0) OweAck();
    if (header.psn != expected_) return Hold(header.psn, payload);
    ack_due_ = std::min(ack_due_, now + kAckDelay);
    ++expected_;
    held_psns_ >>= 1;
    deliver(payload);
    while ((held_psns_ & 1) != 0) {
      std::vector<std::byte> held = TakeHeld();
      OweAck();  // A packet that `deliver` has sent did not cover this one.
      deliver(std::span(held).subspan(kHeadroom));
    }
    return true;
  }

  bool owes_ack() const { return owes_ack_; }
  void OweAck(std::uint8_t flags = 0) {
    owes_ack_ = true;
    flags_ |= flags;
  }
  // Every packet that leaves acknowledges all there is.
  void Stamp(Header& header) {
    header.flags |= std::exchange(flags_, 0);
    header.window = context_.share.window();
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
  bool Hold(Psn psn, Bytes payload);
  std::vector<std::byte> TakeHeld();

  Context& context_;
  std::map<Psn, std::vector<std::byte>> held_;  // Copies of those that came early.
  std::uint64_t held_psns_ = 0;                 // Bit i: expected_ + i.
  core::Instant ack_due_ = core::kNever;
  Psn expected_ = 0;
  Serial echo_ = 0;
  std::uint32_t share_epoch_ = 0;
  std::uint8_t flags_ = 0;
  bool owes_ack_ = false;
};

}  // namespace towline::ud
