#include "core/endpoint/half_open_lane.h"

#include <utility>

namespace towline::core {

HalfOpenLane::HalfOpenLane(LanePtr lane, Credentials credentials, Observer& observer)
    : observer_(observer),
      handshake_(std::move(credentials), {lane->can_fail(), lane->can_encrypt()}),
      lane_(std::move(lane)) {
  lane_->Bind(*this);
}

HalfOpenLane::HalfOpenLane(LanePtr lane, Gatekeeper& gatekeeper, Observer& observer)
    : observer_(observer),
      handshake_(gatekeeper, {lane->can_fail(), lane->can_encrypt()}),
      lane_(std::move(lane)) {
  lane_->Bind(*this);
}

HalfOpenLane::HalfOpenLane(LanePtr lane, Handshake handshake, Observer& observer)
    : observer_(observer), handshake_(std::move(handshake)), lane_(std::move(lane)) {
  lane_->Bind(*this);
}

void HalfOpenLane::Send(Hello hello) {
  if (lane_->can_fail() && lane_->device().access != nullptr) {
    hello.port = static_cast<std::uint8_t>(lane_->link().id);
  }
  Write(handshake_.Send(std::move(hello)));
}

// The peer has read each earlier frame, so the lane is busy only if it is about to fail.
void HalfOpenLane::Write(const Handshake::Outgoing& frame) {
  WriteFrame(*lane_, FrameClass::kControl, frame.header.bytes(), frame.payload);
  if (handshake_.is_dialer() && handshake_.state() == Handshake::State::kAwaitingHello) {
    observer_.OnHelloSent();
  }
}

// One frame at a time: those after the last are for the endpoint.
void HalfOpenLane::OnReadable() {
  const Frame frame = lane_->PeekFrame();
  if (!frame) return;
  const std::optional<MutableBytes> room = handshake_.OnFrame(frame.header, frame.payload_size);
  if (!room) {
    return observer_.OnHandshakeFailed({Code::kProtocol, "the other side does not speak Towline"});
  }
  if (ReadFrame(*lane_, frame, Scatter(*room))) OnPayloadEnd();
}

void HalfOpenLane::OnPayloadEnd() {
  Handshake::Step step = handshake_.OnPayloadEnd();
  if (step.send) Write(*step.send);
  if (step.encrypt) step.failure = lane_->Encrypt(*step.encrypt, handshake_.is_dialer());
  if (!step.failure.ok()) return observer_.OnHandshakeFailed(step.failure);
  if (step.hello) observer_.OnHello(*std::move(step.hello));
}

void HalfOpenLane::OnWritable() {
  if (handshake_.state() == Handshake::State::kConnecting) return observer_.OnLaneUp();
  if (handshake_.state() == Handshake::State::kEncrypting && lane_->encrypted()) {
    Write(handshake_.TakeHello());
  }
}

}  // namespace towline::core
