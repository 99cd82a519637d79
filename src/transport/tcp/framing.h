// Frames on a byte stream: a 32-bit prefix, the header, the payload. The prefix holds the header's
// size in its low byte and the payload's above that.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/lane/lane.h"

namespace towline::tcp {

using Prefix = std::uint32_t;

inline constexpr std::size_t kMaxPreamble = sizeof(Prefix) + core::kMaxFrameHeader;

constexpr Prefix MakePrefix(std::size_t header_size, std::size_t payload_size) {
  return static_cast<Prefix>(header_size | (payload_size << 8));
}
constexpr std::size_t HeaderSize(Prefix prefix) { return prefix & 0xff; }
constexpr std::size_t PayloadSize(Prefix prefix) { return prefix >> 8; }

static_assert(PayloadSize(MakePrefix(core::kMaxFrameHeader, core::kMaxFramePayload)) ==
              core::kMaxFramePayload);

}  // namespace towline::tcp
