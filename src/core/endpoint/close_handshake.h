#pragma once

#include <optional>
#include <utility>

#include "core/endpoint/frames.h"

namespace towline::core {

// The state of an orderly close (G4). It does no I/O.
//
// As in TCP, each direction closes by itself, so it makes no difference who begins, or whether both
// do. A direction takes three steps:
//
//   kEnd      from its sender: no more messages, though those announced may still be moving.
//   kEndAck   from its receiver: it holds them all. It says so before its application can see the
//             end and leave, so that leaving cannot fail the sender's close.
//   kFin      from its sender: it is closing, and all its sends have completed.
//
// A side that receives kFin closes too.
class CloseHandshake {
 public:
  // The steps that one direction has taken.
  struct Direction {
    bool ended = false;
    bool closing = false;  // A kEnd has said that the sender called Close, and not only CloseSend.
    bool confirmed = false;
    bool finished = false;
  };

  const Direction& outbound() const { return outbound_; }
  const Direction& inbound() const { return inbound_; }
  // This side is closing or has closed, by the application's call or after the peer's kFin.
  bool closing() const { return closing_; }
  // The peer has ended cleanly and needs nothing more from us.
  bool peer_satisfied() const { return inbound_.finished && outbound_.finished; }
  // The peer's hanging up is no failure: it has closed, or holds all that we sent before closing.
  bool peer_may_leave() const { return inbound_.finished || (closing_ && outbound_.confirmed); }
  bool complete() const { return peer_satisfied() && outbound_.confirmed; }

  // Returns false if it was closing already.
  bool Begin() { return !std::exchange(closing_, true); }
  void Fail() { closing_ = false; }

  // Each takes one of our steps and returns the frame to send, or nothing if it is not due.
  std::optional<Control> End(bool with_gap) {
    // It is sent a second time if a Close follows a CloseSend.
    if (outbound_.ended && outbound_.closing == closing_) return std::nullopt;
    outbound_.ended = true;
    outbound_.closing = closing_;
    return Control{.type = FrameType::kEnd,
                   .detail = (closing_ ? EndFlags::kClosing : 0) | (with_gap ? EndFlags::kGap : 0)};
  }
  std::optional<Control> EndAck() {
    if (!inbound_.ended || std::exchange(inbound_.confirmed, true)) return std::nullopt;
    return Control{.type = FrameType::kEndAck};
  }
  std::optional<Control> Fin() {
    if (!closing_ || std::exchange(outbound_.finished, true)) return std::nullopt;
    return Control{.type = FrameType::kFin};
  }

  // The peer's steps. Each returns false if it is out of order.
  [[nodiscard]] bool OnEnd(bool closing) {
    if (inbound_.ended && (inbound_.closing || !closing)) return false;
    inbound_.ended = true;
    inbound_.closing = closing;
    return true;
  }
  [[nodiscard]] bool OnEndAck() {
    return outbound_.ended && !std::exchange(outbound_.confirmed, true);
  }
  [[nodiscard]] bool OnFin() {
    if (!inbound_.confirmed || std::exchange(inbound_.finished, true)) return false;
    closing_ = true;
    return true;
  }

 private:
  Direction outbound_;
  Direction inbound_;
  bool closing_ = false;
};

}  // namespace towline::core
