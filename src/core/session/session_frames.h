// The frames with which a session numbers all others. They have no number themselves.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/base/wire.h"
#include "core/lane/lane.h"

namespace towline::core {

// Counts the frames of one direction of a session, from 0, whichever lanes they take.
using FrameNumber = std::uint64_t;

// What a sender may have unacknowledged, in bytes and in frames, before it holds back data. Control
// frames may take twice as much, so that they get through when data has filled the window.
inline constexpr std::size_t kWindowBytes = std::size_t{16} << 20;
inline constexpr FrameNumber kWindowFrames = 1 << 16;

struct SessionFrame {
  // These share the first byte of a header with FrameType.
  enum class Type : std::uint8_t {
    kAck = 64,       // Every frame below `number` has arrived.
    kSequence = 65,  // The next frame on this lane has `number`.
  };

  static bool Is(Bytes header) { return Load<Type>(header.data()) >= Type::kAck; }

  static constexpr std::size_t encoded_size() { return 17; }
  void EncodeTo(std::byte* to) const { StoreAll(to, type, number, lane_position); }
  static std::optional<SessionFrame> Decode(const Frame& frame) {
    if (frame.header.size() != encoded_size() || frame.payload_size != 0 ||
        Load<Type>(frame.header.data()) > Type::kSequence) {
      return std::nullopt;
    }
    return SessionFrame{Load<Type>(frame.header.data()), Load<FrameNumber>(&frame.header[1]),
                        Load<FrameNumber>(&frame.header[9])};
  }

  Type type{};
  FrameNumber number = 0;
  // In kAck: the number that is next on the lane which carries it. It only tells that lane's rate.
  FrameNumber lane_position = 0;
};

}  // namespace towline::core
