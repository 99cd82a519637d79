#include "core/endpoint/handshake.h"

#include <utility>

namespace towline::core {

Handshake::Handshake(LanePtr lane, Observer& observer)
    : observer_(observer), lane_(std::move(lane)) {
  lane_->Bind(*this);
}

void Handshake::Send(const Greeting& greeting) {
  sent_ = true;
  const std::vector<std::byte> payload = greeting.EncodePayload();
  lane_->Send(greeting.EncodeHeader().bytes(), Gather(payload), nullptr);
}

void Handshake::OnWritable() {
  if (!sent_) observer_.OnLaneUp();
}

Scatter Handshake::OnFrame(Bytes header, std::size_t payload_size) {
  std::optional<Greeting> greeting = Greeting::DecodeHeader(header);
  if (std::exchange(received_, true) || !greeting ||
      (greeting->compatible() && payload_size > Greeting::kMaxPayload)) {
    FailMalformed();
    return {};
  }
  incoming_ = *std::move(greeting);
  if (incoming_.compatible()) payload_.resize(payload_size);
  return Scatter(payload_);
}

void Handshake::OnFrameEnd() {
  if (incoming_.compatible() && !incoming_.DecodePayload(payload_)) return FailMalformed();
  observer_.OnGreeting(std::move(incoming_));
}

void Handshake::FailMalformed() {
  observer_.OnHandshakeFailed({Code::kProtocol, "the other side does not speak Towline"});
}

}  // namespace towline::core
