// What DC puts on the wire. docs/wire-format.md describes it.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/wire.h"
#include "towline/options.h"
#include "transport/ib_common/connected_pair.h"
#include "transport/ib_common/paths.h"

namespace towline::dc {

// Names one end of a lane. The caller draws its own, and the other end's is the complement.
using ConnectionId = std::uint64_t;

// Counts a lane's packets in one direction, and wraps.
using PacketNumber = std::uint32_t;
// Just before the wrap, so that ordinary traffic meets it.
inline constexpr PacketNumber kFirstPacket = 0xffff'ffe0;

// What each side tells the other when they connect.
struct Terms {
  void Encode(core::WireWriter& out) const {
    out.Put(back_end);
    for (const std::uint8_t field : {mtu, read_depth}) out.Put(field);
    for (const std::uint32_t field : {max_message, notes_qp, target}) out.Put(field);
    out.Put(key);
  }
  static std::optional<Terms> Decode(core::WireReader& in) {
    const Terms terms{in.Get<DcBackEnd>(),
                      in.Get<std::uint8_t>(),
                      in.Get<std::uint8_t>(),
                      in.Get<std::uint32_t>(),
                      in.Get<std::uint32_t>() & ib::kNumberMask,
                      in.Get<std::uint32_t>() & ib::kNumberMask,
                      in.Get<std::uint64_t>()};
    const bool ok =
        in.ok() && terms.mtu >= IBV_MTU_256 && terms.read_depth != 0 && terms.max_message >= 4096;
    return ok ? std::optional(terms) : std::nullopt;
  }

  DcBackEnd back_end{};
  std::uint8_t mtu = 0;
  std::uint8_t read_depth = 0;  // The reads and atomics that it answers at a time.
  std::uint32_t max_message = 0;
  std::uint32_t notes_qp = 0;
  // Of its DC target, on mlx5.
  std::uint32_t target = 0;
  std::uint64_t key = 0;
};

// The other end of a lane. The limits in its terms have been lowered to ours.
struct Peer {
  ib::DatagramAddress agent;
  ib::Path path{};
  Terms terms{};
};

// In front of each piece of a lane's stream.
struct PacketHeader {
  static constexpr std::size_t kBytes = 16;

  void Encode(std::byte* out) const {
    core::Store(out, to);
    core::Store(out + 8, number);
    core::Store(out + 12, limit);
  }
  static PacketHeader Decode(const std::byte* in) {
    return {core::Load<ConnectionId>(in), core::Load<PacketNumber>(in + 8),
            core::Load<PacketNumber>(in + 12)};
  }

  ConnectionId to = 0;
  PacketNumber number = 0;
  PacketNumber limit = 0;  // As in a grant, for the other direction.
};

// A datagram about credit. Any may be lost, doubled or late.
struct Note {
  static constexpr std::size_t kBytes = 18;

  enum class Kind : std::uint8_t {
    kWant = 1,      // I have packets to send up to `limit`.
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
  static std::optional<Note> Decode(Bytes bytes) {
    core::WireReader in(bytes);
    const Note note{in.Get<ConnectionId>(), in.Get<std::uint32_t>(), in.Get<PacketNumber>(),
                    in.Get<Kind>(), in.Get<std::uint8_t>()};
    return in.ok() ? std::optional(note) : std::nullopt;
  }

  ConnectionId to = 0;
  std::uint32_t serial = 0;  // Orders grants and recalls.
  PacketNumber limit = 0;
  Kind kind{};
  std::uint8_t window = 0;  // 0 makes a grant a lease.
};

}  // namespace towline::dc
