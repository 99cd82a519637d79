// Telling a silent link from a short outage, and from a peer that does not read (G6).
//
// The evidence is the peer's kernel, which answers whatever its application does. An outage shows
// only when a probe goes unanswered, and its end only when a later one is answered. So a link is
// lost once a probe fails that was sent a whole peer_timeout after the outage must have begun.
//
// Keepalive does that for an idle connection at no cost to us, but pauses while data is queued.
// TCP_USER_TIMEOUT would then kill a live peer whose window is full, so the lane asks a
// LivenessMonitor instead.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "core/base/clock.h"

namespace towline::tcp {

// How the kernel is to probe, for one peer_timeout.
struct ProbeSchedule {
  explicit ProbeSchedule(Duration peer_timeout);

  std::chrono::seconds keepalive_idle;
  std::chrono::seconds keepalive_interval;
  int keepalive_count;
  // Caps the back-off of retransmissions and window probes, from Linux 6.15.
  std::chrono::milliseconds max_rto;
};

// What the kernel knows of a connection.
struct ConnectionInfo {
  enum class State : std::uint8_t { kIdle, kConnecting, kSending };

  State state = State::kIdle;
  std::uint32_t retransmissions = 0;  // Of the oldest segment that is unacknowledged.
  std::uint32_t segments_in = 0;      // Of any kind, even the peer's keepalives.
  Duration since_answer{};            // Since data or an acknowledgement came.
  Duration since_sent{};              // Since data was last sent, or sent again.
  Duration round_trip{};
};

inline constexpr Duration kStallCheckInterval = std::chrono::milliseconds(125);

// Whether another link would be the better bet. One timeout of the kernel's, which comes after at
// least 200 ms, may be congestion. If that retransmission has no answer either, it is hardly that.
inline bool IsStalled(const ConnectionInfo& info) {
  return info.state == ConnectionInfo::State::kSending && info.retransmissions != 0 &&
         info.since_answer >= std::chrono::milliseconds(400) &&
         info.since_sent >= 2 * info.round_trip;
}

// Watches one connection while it connects or has data queued. It does no I/O.
class LivenessMonitor {
 public:
  enum class Finding : std::uint8_t {
    kIdle,      // Keepalive has taken over.
    kWatching,  // Check again after CheckInterval.
    kSilent,
  };

  static constexpr Duration CheckInterval(Duration peer_timeout) { return peer_timeout / 20; }

  // For a connection that has been idle until now, or has just been dialled.
  void Start(const ConnectionInfo& info, core::Instant now);
  Finding Check(const ConnectionInfo& info, core::Instant now, Duration peer_timeout);

 private:
  bool LastRetransmissionFailed(std::uint32_t retransmissions);

  core::Instant last_segment_{};  // None has come after this.
  std::uint32_t segments_in_ = 0;
  // The count when any outage that we must survive was over.
  std::optional<std::uint32_t> retransmissions_at_timeout_;
  bool retransmitted_since_ = false;
};

}  // namespace towline::tcp
