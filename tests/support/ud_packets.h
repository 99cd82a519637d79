#pragma once

#include <optional>

#include "transport/ib_ud/engine/packet.h"

namespace towline::test {

// None for a datagram between sentries.
inline std::optional<ud::Header> EngineHeader(Bytes datagram) {
  if (datagram.size() < ud::Header::kBytes) return std::nullopt;
  const ud::Header header = ud::Header::Decode(datagram.data());
  return header.type <= ud::PacketType::kReset ? std::optional(header) : std::nullopt;
}

}  // namespace towline::test
