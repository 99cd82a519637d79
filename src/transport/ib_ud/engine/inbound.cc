#include "transport/ib_ud/engine/inbound.h"

namespace towline::ud {

bool Inbound::Receive(Datagram& datagram, core::Instant now) {
  const Header& header = datagram.header;
  const std::int32_t ahead = Distance(expected_, header.psn);
  if (Distance(echo_, header.serial) > 0) echo_ = header.serial;
  if ((header.flags & Header::kAckNow) != 0) {
    commons_.share.OnBusySender(share_epoch_);
    OweAck();
  }
  if (ahead == 0 && held_psns_ == 0) [[likely]] {
    ack_due_ = std::min(ack_due_, now + kAckDelay);
    Pass(datagram);
    return true;
  }

  OweAck();  // The sender must hear of a gap, of its end, and of what it has sent twice.
  if (ahead == 0) {
    Pass(datagram);
    PassHeld();
    return true;
  }
  if (ahead < 0 || ahead >= kMaxWindow || ((held_psns_ >> ahead) & 1) != 0 ||
      commons_.may_hold == 0) {
    return false;
  }
  --commons_.may_hold;
  held_psns_ |= std::uint64_t{1} << ahead;
  held_.PushBack(datagram);
  return true;
}

void Inbound::Pass(Datagram& datagram) {
  finished_ = datagram.header.type == PacketType::kFin;
  (finished_ ? commons_.spent : commons_.in_order).PushBack(datagram);
  ++expected_;
  held_psns_ >>= 1;
}

// Those behind a gap mostly came in order, so the search ends at once.
void Inbound::PassHeld() {
  while ((held_psns_ & 1) != 0 && !finished_) {
    auto next = held_.begin();
    while ((*next).header.psn != expected_) ++next;
    ++commons_.may_hold;
    Pass(*next);
  }
}

void Inbound::DropHeld() {
  held_psns_ = 0;
  for (Datagram& datagram : held_) {
    ++commons_.may_hold;
    commons_.spent.PushBack(datagram);
  }
}

}  // namespace towline::ud
