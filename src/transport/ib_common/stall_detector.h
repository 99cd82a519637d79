#pragma once

#include <chrono>
#include <cstdint>
#include <utility>

#include "towline/types.h"

namespace towline::ib {

// Tells a silent link from a peer that computes, well before a device or a keepalive gives up. If
// what a lane has sent draws no answer, the peer's control thread is asked. It does no I/O.
class StallDetector {
 public:
  static constexpr Duration kTick = std::chrono::milliseconds(150);

  enum class Finding : std::uint8_t {
    kIdle,  // No more ticks until the next output.
    kWatching,
    kAskPeer,
    kStalled,
  };

  void OnOutput() { sent_ = true; }
  // Anything that has come from the peer, or from its device.
  void OnAnswer() { heard_ = true; }

  Finding Tick() {
    const bool sent = std::exchange(sent_, false);
    if (std::exchange(heard_, false)) {
      silent_ticks_ = 0;
      // The link may have failed between that answer and our last output.
      return sent ? Finding::kWatching : Finding::kIdle;
    }
    if (silent_ticks_ == kTicksToStall) return Finding::kStalled;
    return ++silent_ticks_ == 1 ? Finding::kAskPeer : Finding::kWatching;
  }

 private:
  // A control thread may have to wait for a CPU.
  static constexpr std::uint8_t kTicksToStall = 3;

  bool sent_ = false;
  bool heard_ = false;
  std::uint8_t silent_ticks_ = 0;
};

}  // namespace towline::ib
