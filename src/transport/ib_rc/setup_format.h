// The bodies of RC's set-up packets. docs/wire-format.md describes them.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/wire.h"
#include "transport/ib_common/connected_pair.h"

namespace towline::rc {

// Names one end of a lane. The dialler draws its own, and the other end's is the complement.
using LinkId = std::uint64_t;

// What each side tells the other when they connect.
struct Terms {
  void Encode(core::WireWriter& out) const {
    for (const std::uint32_t field : {messages, initiator, responder, psn, max_message})
      out.Put(field);
    for (const std::uint8_t field : {mtu, responder_depth}) out.Put(field);
  }
  static std::optional<Terms> Decode(core::WireReader& in) {
    const auto number = [&in] { return in.Get<std::uint32_t>() & ib::kNumberMask; };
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
