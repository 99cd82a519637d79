#pragma once

#include <chrono>

#include "core/endpoint/handshake.h"
#include "core/session/frame_io.h"

namespace towline::core {

// A dialer that has not sent its hello after this long may be dropped to make room for others.
inline constexpr Duration kHelloGrace = std::chrono::seconds(2);

// Owns a new lane until an endpoint takes it over, and runs a Handshake on it.
class HalfOpenLane final : private LaneEvents {
 public:
  // Each call may destroy the HalfOpenLane.
  class Observer {
   public:
    // Only for a dialer, which now sends its hello.
    virtual void OnLaneUp() {}
    // As Handshake::OnPayloadEnd returns it.
    virtual void OnHello(Hello hello) = 0;
    // May follow OnHello. Destroy the HalfOpenLane.
    virtual void OnHandshakeFailed(const Status& cause) = 0;

   protected:
    ~Observer() = default;
  };

  HalfOpenLane(LanePtr lane, Handshake::Role role, Observer& observer)
      : observer_(observer), handshake_(role), lane_(std::move(lane)) {
    lane_->Bind(*this);
  }
  HalfOpenLane(const HalfOpenLane&) = delete;
  HalfOpenLane& operator=(const HalfOpenLane&) = delete;
  ~HalfOpenLane() = default;

  // Once. A lane's first frame can find it busy only if it is about to fail.
  void Send(const Hello& hello) {
    handshake_.OnSent();
    WriteFrame(*lane_, FrameClass::kControl, EncodedHeader(hello).bytes(), hello.EncodePayload());
  }

  Lane& lane() const { return *lane_; }
  LanePtr TakeLane() { return std::move(lane_); }

 private:
  // Only one frame is read: those after it are for the endpoint.
  void OnReadable() override {
    const Frame frame = lane_->PeekFrame();
    if (!frame) return;
    const std::optional<MutableBytes> room = handshake_.OnFrame(frame.header, frame.payload_size);
    if (!room) return FailMalformed();
    if (ReadFrame(*lane_, frame, Scatter(*room))) OnPayloadEnd();
  }
  void OnPayloadEnd() override {
    std::optional<Hello> hello = handshake_.OnPayloadEnd();
    hello ? observer_.OnHello(*std::move(hello)) : FailMalformed();
  }
  void OnWritable() override {
    if (handshake_.state() == Handshake::State::kConnecting) observer_.OnLaneUp();
  }
  void OnLaneFailed(const Status& cause) override { observer_.OnHandshakeFailed(cause); }

  void FailMalformed() {
    observer_.OnHandshakeFailed({Code::kProtocol, "the other side does not speak Towline"});
  }

  Observer& observer_;
  Handshake handshake_;
  LanePtr lane_;
};

}  // namespace towline::core
