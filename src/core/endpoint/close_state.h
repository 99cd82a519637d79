#pragma once

#include <cstdint>

namespace towline::core {

// The orderly close (G4). Each direction takes the same steps, independently of the other, so it
// makes no difference who begins, or whether both do.
class CloseState {
 public:
  enum class Step : std::uint8_t {
    kOpen,
    kEnd,     // No more messages; those announced may still be moving.
    kFin,     // All of them are settled.
    kFinAck,  // The receiver has confirmed that it holds them.
  };

  Step outbound() const { return outbound_; }
  Step inbound() const { return inbound_; }

  // Both return false, and do nothing, unless `step` is the next one.
  [[nodiscard]] bool AdvanceOutbound(Step step) { return Advance(outbound_, step); }
  [[nodiscard]] bool AdvanceInbound(Step step) { return Advance(inbound_, step); }

  // The peer has ended cleanly and needs nothing more from us.
  bool peer_satisfied() const { return inbound_ == Step::kFinAck && outbound_ >= Step::kFin; }
  bool complete() const { return inbound_ == Step::kFinAck && outbound_ == Step::kFinAck; }

 private:
  static bool Advance(Step& current, Step next) {
    if (static_cast<int>(next) != static_cast<int>(current) + 1) return false;
    current = next;
    return true;
  }

  Step outbound_ = Step::kOpen;
  Step inbound_ = Step::kOpen;
};

}  // namespace towline::core
