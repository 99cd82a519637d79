// What DC puts on the wire. docs/wire-format.md describes it.
#pragma once

#include <cstdint>
#include <optional>

#include "transport/ib_common/packet_credit.h"
#include "transport/ib_common/setup_format.h"

namespace towline::dc {

// In front of each piece of a lane's stream.
struct PacketHeader {
  static constexpr std::size_t kBytes = 16;

  void Encode(std::byte* out) const {
    core::Store(out, to);
    core::Store(out + 8, number);
    core::Store(out + 12, limit);
  }
  static PacketHeader Decode(const std::byte* in) {
    return {core::Load<ib::ConnectionId>(in), core::Load<ib::PacketNumber>(in + 8),
            core::Load<ib::PacketNumber>(in + 12)};
  }

  ib::ConnectionId to = 0;
  ib::PacketNumber number = 0;
  ib::PacketNumber limit = 0;  // As in a grant, for the other direction.
};

// A datagram about credit. Any may be lost, doubled or late.
struct CreditUpdate {
  static constexpr std::size_t kBytes = 18;

  enum class Kind : std::uint8_t {
    kRequest = 1,   // I have packets to send up to `limit`.
    kGrant = 2,     // Send those before `limit`.
    kRecall = 3,    // The same, but your window is gone. Answer.
    kRecalled = 4,  // The answer to `serial`.
  };

  void Encode(std::byte* out) const {
    core::Store(out, to);
    core::Store(out + 8, serial);
    core::Store(out + 12, limit);
    core::Store(out + 16, kind);
    core::Store(out + 17, window);
  }
  static std::optional<CreditUpdate> Decode(Bytes bytes) {
    core::WireReader in(bytes);
    const CreditUpdate update{in.Get<ib::ConnectionId>(), in.Get<std::uint32_t>(),
                              in.Get<ib::PacketNumber>(), in.Get<Kind>(), in.Get<std::uint8_t>()};
    return in.ok() ? std::optional(update) : std::nullopt;
  }

  ib::ConnectionId to = 0;
  std::uint32_t serial = 0;  // Orders grants and recalls.
  ib::PacketNumber limit = 0;
  Kind kind{};
  std::uint8_t window = 0;  // 0 makes a grant a lease.
};

}  // namespace towline::dc
