// Making RC queue pairs and connecting them. These calls may block, so they belong on a sideline.
#pragma once

#include <cstdint>

#include "transport/ib_rc/resources.h"

namespace towline::rc {

// A lane has one queue pair of each. An access error or a cancel destroys the two that carry one
// side's reads and writes, so those share nothing with messages or with the other side's.
enum class Role : std::uint8_t { kMessages, kInitiator, kResponder };

struct QueuePair {
  ib::QpPtr qp;
  std::uint32_t max_inline = 0;
};

Result<QueuePair> CreateQueuePair(const Resources& resources, Role role);

struct Wiring {
  ibv_ah_attr path;
  ibv_mtu mtu;
  std::uint32_t peer_qp;
  std::uint32_t send_psn;
  std::uint32_t receive_psn;
  std::uint8_t initiator_depth;  // Reads and atomics that we may have outstanding.
  std::uint8_t responder_depth;  // Those that the peer may.
  Duration peer_timeout;
  bool atomics;  // Whether the device has any.
};

// From any state.
Status Wire(ibv_qp& qp, Role role, const Wiring& wiring);

// How long the device waits for an acknowledgement before it sends again.
Duration AckTimeout(Duration peer_timeout);

}  // namespace towline::rc
