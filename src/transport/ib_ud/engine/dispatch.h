// The engine's way in: it finds the connection that a datagram is for.
#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "transport/ib_ud/engine/connection.h"

namespace towline::ud {

// Further callers are ignored, and so try again.
inline constexpr std::size_t kMaxHalfOpen = 4096;

struct Dispatched {
  Connection* connection = nullptr;  // It may have data, packets, or a new state.
  std::optional<Header> reset{};     // For the datagram's sender.
};

// Returns a new connection, or null to refuse.
using OnCall = absl::FunctionRef<Connection*(const Call&)>;

// Takes any bytes at all. The datagram ends up in one of the commons' lists, now or later.
Dispatched Dispatch(Commons& commons, Datagram& datagram, core::Instant now, OnCall on_call);

}  // namespace towline::ud
