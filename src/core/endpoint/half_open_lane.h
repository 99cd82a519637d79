#pragma once

#include <chrono>
#include <optional>

#include "core/endpoint/handshake.h"

namespace towline::core {

// A dialer that has not sent its hello after this long may be dropped to make room for others.
inline constexpr Duration kHelloGrace = std::chrono::seconds(2);

// One whose handshake is over.
struct NewLane {
  LanePtr lane;
  std::optional<Key> session_key{};  // As Handshake's.
};

// Owns a new lane until an endpoint takes it over, and runs a Handshake on it.
class HalfOpenLane final : private LaneEvents {
 public:
  // Each call but the second may destroy the HalfOpenLane.
  class Observer {
   public:
    // These two are only for a dialer. It calls Send in the first.
    virtual void OnLaneUp() {}
    virtual void OnHelloSent() {}
    // As Handshake::Step has it.
    virtual void OnHello(Hello hello) = 0;
    // May follow OnHello. Destroy the HalfOpenLane.
    virtual void OnHandshakeFailed(const Status& cause) = 0;

   protected:
    ~Observer() = default;
  };

  // For a dialer, and for an acceptor.
  HalfOpenLane(LanePtr lane, Credentials credentials, Observer& observer);
  HalfOpenLane(LanePtr lane, Gatekeeper& gatekeeper, Observer& observer);
  // For a handshake that has begun elsewhere.
  HalfOpenLane(LanePtr lane, Handshake handshake, Observer& observer);
  HalfOpenLane(const HalfOpenLane&) = delete;
  HalfOpenLane& operator=(const HalfOpenLane&) = delete;
  ~HalfOpenLane() = default;

  // Once.
  void Send(Hello hello);

  const Handshake& handshake() const { return handshake_; }
  Handshake TakeHandshake() { return std::move(handshake_); }
  Lane& lane() const { return *lane_; }
  NewLane TakeLane() {
    lane_->EndHandshake();
    return {std::move(lane_), handshake_.session_key()};
  }

 private:
  void Write(const Handshake::Outgoing& frame);
  void OnReadable() override;
  void OnPayloadEnd() override;
  void OnWritable() override;
  void OnLaneFailed(const Status& cause) override { observer_.OnHandshakeFailed(cause); }

  Observer& observer_;
  Handshake handshake_;
  LanePtr lane_;
};

}  // namespace towline::core
