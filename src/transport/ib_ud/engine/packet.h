// UD's packets. docs/wire-format.md describes them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/base/intrusive_list.h"
#include "core/base/wire.h"

namespace towline::ud {

// One end of one connection. Each end draws its own at random, so a packet of an earlier
// connection, or for an earlier owner of the queue pair, names nothing.
enum class Incarnation : std::uint64_t { kNone = 0 };

// Both wrap. A PSN numbers a piece of the stream, and a serial each transmission of any piece.
using Psn = std::uint32_t;
using Serial = std::uint32_t;

using core::Distance;

// The PSNs that one selective acknowledgement covers, and so that may be outstanding.
inline constexpr std::int32_t kMaxWindow = 64;

enum class PacketType : std::uint8_t {
  kCreq = 1,
  kCrep = 2,
  kAck = 3,
  kData = 4,
  kFin = 5,  // Takes a PSN, so it comes after all data.
  kReset = 6,
};

struct Header {
  static constexpr std::size_t kBytes = 44;

  // Flags.
  static constexpr std::uint8_t kAckNow = 1;
  static constexpr std::uint8_t kDelayed = 2;  // This acknowledgement is no measure of the path.
  static constexpr std::uint8_t kAnswer = 4;   // To a kAck that had kAckNow.

  void Encode(std::byte* out) const {
    const auto put = [&out](auto... fields) {
      ((core::Store(out, fields), out += sizeof fields), ...);
    };
    put(type, flags, window, psn, to, from, serial, echo, sack, ack);
  }
  static Header Decode(const std::byte* in) {
    Header header;
    const auto get = [&in]<typename... Fields>(Fields&... fields) {
      ((fields = core::Load<Fields>(in), in += sizeof fields), ...);
    };
    get(header.type, header.flags, header.window, header.psn, header.to, header.from, header.serial,
        header.echo, header.sack, header.ack);
    return header;
  }

  PacketType type{};
  std::uint8_t flags = 0;
  std::uint16_t window = 0;  // The packets that may be on their way to this one's sender.
  Psn psn = 0;               // In kCreq and kCrep: where the data will start.
  Incarnation to{};
  Incarnation from{};
  Serial serial = 0;
  Serial echo = 0;         // The latest that has arrived.
  std::uint64_t sack = 0;  // Bit i: ack + i has arrived.
  Psn ack = 0;             // All before it have arrived.
};

// The payload of kCreq.
struct Call {
  static constexpr std::uint32_t kMagic = 'T' | ('W' << 8) | ('U' << 16) | (1 << 24);
  static constexpr std::uint16_t kMinPacketBytes = 256;
  using Encoded = std::array<std::byte, 12>;

  Encoded Encode() const {
    Encoded out;
    core::Store(out.data(), kMagic);
    core::Store(&out[4], service);
    core::Store(&out[6], packet_bytes);
    core::Store(&out[8], sentry_qp);
    return out;
  }
  static std::optional<Call> Decode(Bytes payload) {
    core::WireReader in(payload);
    const auto magic = in.Get<std::uint32_t>();
    const Call call{in.Get<std::uint16_t>(), in.Get<std::uint16_t>(), in.Get<std::uint32_t>()};
    const bool ok = in.ok() && magic == kMagic && call.packet_bytes >= kMinPacketBytes;
    return ok ? std::optional(call) : std::nullopt;
  }

  std::uint16_t service = 0;
  std::uint16_t packet_bytes = 0;  // The most that both ports carry.
  std::uint32_t sentry_qp = 0;     // Where to ask whether the caller lives.
};

// One to send. Its payload lasts until the next call to its connection.
struct Packet {
  Header header;
  Bytes payload{};
};

// One that has arrived, in its owner's buffer. The engine passes it around, and never copies it.
struct Datagram : core::ListLink<Datagram> {
  // The caller has checked that there is a header.
  MutableBytes payload() const { return bytes.subspan(Header::kBytes); }

  MutableBytes bytes;
  Header header;  // Set by the engine.
};

using DatagramList = core::IntrusiveList<Datagram, Datagram>;

}  // namespace towline::ud
