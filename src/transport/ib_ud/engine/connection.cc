#include "transport/ib_ud/engine/connection.h"

namespace towline::ud {
namespace {

constexpr unsigned kTimeoutsBeforeQuestion = 4;

}  // namespace

Packet Connection::TakeAck() {
  Packet packet{{.type = PacketType::kAck}};
  if (std::exchange(owes_question_, false)) packet.header.flags = Header::kAckNow;
  Stamp(packet.header);
  return packet;
}

// A busy peer and a path that drops large packets are both silent about data. But only in the
// second case is a small question answered, when the probe just before it is not.
bool Connection::OnTimeout(core::Instant now) {
  inbound_.OnTimeout(now);
  if (!outbound_.OnTimeout(now)) return true;
  const bool answered = std::exchange(question_answered_, false);
  if (outbound_.timeouts() < kTimeoutsBeforeQuestion) {
    answered_in_vain_ = {};
    return true;
  }
  owes_question_ = true;
  if (answered) answered_in_vain_ += outbound_.probe_delay();
  // The last probe that failed must have left after the patience had run out. The sum also has the
  // wait for that one, and for the next.
  return answered_in_vain_ < context_.patience + (2 * kLongestTimeout);
}

}  // namespace towline::ud
