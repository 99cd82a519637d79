#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/base/clock.h"
#include "core/session/session_frames.h"

namespace towline::core {

// Measures how fast a lane delivers while it has enough to do. It does no I/O.
class RateMeter {
 public:
  // A session with several lanes acknowledges this much at once. For less the receiver may delay,
  // which would make the lane look slow.
  static constexpr std::size_t kLeastSample = std::size_t{64} << 10;

  std::size_t in_flight() const { return in_flight_; }
  // With a sample's worth in flight: how long nothing has arrived.
  Duration Wait(Instant now) const { return now - since_; }

  // In bytes per nanosecond. 0 if it is unknown, which it becomes again after a long rest, so that
  // a lane that was slow gets another try.
  double rate(Instant now) const {
    const bool stale = in_flight_ == 0 && now - since_ > kMemory;
    return stale || busy_ == Duration::zero()
               ? 0
               : static_cast<double>(delivered_) / static_cast<double>(busy_.count());
  }

  // For frames, which the peer acknowledges by SessionFrame::lane_position.
  void OnSent(FrameNumber number, std::size_t bytes, Instant now) {
    // A peer that never reports its position must not make the list grow.
    if (frames_.size() == kWindowFrames) return;
    OnPosted(bytes, now);
    frames_.push_back({number, bytes});
  }
  void OnArrived(FrameNumber position, Instant now) {
    std::size_t bytes = 0;
    auto frame = frames_.begin();
    for (; frame != frames_.end() && frame->number < position; ++frame) bytes += frame->bytes;
    if (bytes == 0) return;
    frames_.erase(frames_.begin(), frame);
    Sample(bytes, now);
  }

  // For a device's work.
  void OnPosted(std::size_t bytes, Instant now) {
    if (in_flight_ == 0 && now - since_ > kMemory) *this = {};
    if (in_flight_ < kLeastSample) since_ = now;
    in_flight_ += bytes;
  }
  void OnCompleted(std::size_t bytes, Instant now) {
    // The first has waited for a queue pair or a registration, which says nothing of the link.
    if (std::exchange(warm_, true)) return Sample(bytes, now);
    in_flight_ -= bytes;
    since_ = now;
  }
  void OnAbandoned(std::size_t bytes) { in_flight_ -= bytes; }

 private:
  static constexpr Duration kAveragedOver = std::chrono::milliseconds(50);
  static constexpr Duration kMemory = std::chrono::seconds(5);

  struct SentFrame {
    FrameNumber number;
    std::size_t bytes;
  };

  void Sample(std::size_t bytes, Instant now) {
    if (in_flight_ >= kLeastSample) {
      delivered_ += bytes;
      busy_ += now - since_;
    }
    in_flight_ -= bytes;
    since_ = now;
    if (busy_ < kAveragedOver) return;
    delivered_ /= 2;
    busy_ /= 2;
  }

  std::vector<SentFrame> frames_;  // In flight, oldest first.
  std::size_t in_flight_ = 0;
  std::uint64_t delivered_ = 0;
  Duration busy_{};
  Instant since_{};
  bool warm_ = false;
};

}  // namespace towline::core
