// Telling the datagrams of the model apart.
#pragma once

#include <optional>

#include "transport/ib_common/setup_format.h"
#include "transport/ib_ud/engine/packet.h"

namespace towline::test {

// None for a datagram between control threads.
inline std::optional<ud::Header> EngineHeader(Bytes datagram) {
  ud::Header header;
  return ud::Header::Parse(datagram, header) ? std::optional(header) : std::nullopt;
}

// A request to connect, or the reply that accepts one.
struct ConnectPacket {
  // In a reply, where its sender's id is.
  static constexpr std::size_t kIdOffset = 33;

  static std::optional<ConnectPacket> Parse(Bytes datagram) {
    core::WireReader in(datagram);
    const bool is_setup = core::AsText(in.GetBytes(4)).starts_with("TWS");
    const bool is_reply = in.Get<std::uint8_t>() == 2;
    in.GetBytes(19 + 8);  // The port, and the id of the exchange.
    const auto first = in.Get<std::uint8_t>();
    if (!is_reply) in.GetBytes(3);  // The transport and the service.
    const auto sender = in.Get<ib::ConnectionId>();
    const bool fits = first == (is_reply ? 0 : static_cast<int>(ib::RequestType::kConnect));
    if (!is_setup || !fits || !ib::Terms::Decode(in)) return std::nullopt;
    return ConnectPacket{is_reply, sender};
  }

  bool is_reply;
  ib::ConnectionId sender;
};

}  // namespace towline::test
