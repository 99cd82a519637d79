// RC's contact, and the bodies of its set-up packets. docs/wire-format.md describes them.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/wire.h"
#include "core/lane/transport.h"
#include "transport/ib_common/datagram_socket.h"

namespace towline::rc {

// Tells a worker's acceptors apart.
using Service = std::uint16_t;

// Names one end of a lane. The dialler draws its own, and the other end's is the complement.
using LinkId = std::uint64_t;

struct Destination {
  core::Contact ToContact() const {
    core::WireWriter out;
    setup.port.Encode(out);
    out.Put(static_cast<std::uint16_t>(setup.qp));
    out.Put(static_cast<std::uint8_t>(setup.qp >> 16));
    out.Put(service);
    return {core::TransportId::kRc, false, std::move(out).Finish()};
  }
  static std::optional<Destination> FromContact(Bytes contact) {
    core::WireReader in(contact);
    Destination to{.setup = {ib::PortAddress::Decode(in), in.Get<std::uint16_t>()}};
    to.setup.qp |= std::uint32_t{in.Get<std::uint8_t>()} << 16;
    to.service = in.Get<Service>();
    return in.ok() ? std::optional(to) : std::nullopt;
  }

  ib::DatagramAddress setup;
  Service service = 0;
};

enum class SetupRequest : std::uint8_t { kConnect = 1, kRenew = 2 };
enum class SetupReply : std::uint8_t { kDone = 0, kUnknown = 1, kFailed = 2 };

// Queue pair numbers and sequence numbers have 24 bits.
inline constexpr std::uint32_t kNumberMask = 0xffffff;

// What each side tells the other when they connect.
struct Terms {
  void Encode(core::WireWriter& out) const {
    for (const std::uint32_t field : {messages, initiator, responder, psn, max_message})
      out.Put(field);
    for (const std::uint8_t field : {mtu, responder_depth}) out.Put(field);
  }
  static std::optional<Terms> Decode(core::WireReader& in) {
    const auto number = [&in] { return in.Get<std::uint32_t>() & kNumberMask; };
    const Terms terms{number(),
                      number(),
                      number(),
                      number(),
                      in.Get<std::uint32_t>(),
                      in.Get<std::uint8_t>(),
                      in.Get<std::uint8_t>()};
    const bool ok = in.ok() && terms.max_message >= 4096 && terms.mtu >= IBV_MTU_256 &&
                    terms.responder_depth != 0;
    return ok ? std::optional(terms) : std::nullopt;
  }

  // Its three queue pairs, which all start sending at `psn`.
  std::uint32_t messages = 0;
  std::uint32_t initiator = 0;
  std::uint32_t responder = 0;
  std::uint32_t psn = 0;
  std::uint32_t max_message = 0;
  std::uint8_t mtu = 0;
  std::uint8_t responder_depth = 0;
};

}  // namespace towline::rc
