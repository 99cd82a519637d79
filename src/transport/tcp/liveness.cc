#include "transport/tcp/liveness.h"

#include <algorithm>
#include <utility>

namespace towline::tcp {
namespace {

using namespace std::chrono_literals;

// It does not grow with our own timeout, because the peer counts on our keepalives.
constexpr std::chrono::seconds kMaxKeepaliveIdle = 2s;

std::chrono::seconds KeepaliveInterval(Duration peer_timeout) {
  return std::chrono::ceil<std::chrono::seconds>(peer_timeout / 10);
}

// The kernel gives up by itself after 15 tries, and those must outlast the timeout. The longer it
// is, the more of them are spent before the back-off reaches its cap.
std::chrono::milliseconds MaxRto(Duration peer_timeout) {
  const Duration share = peer_timeout / (peer_timeout <= 4min ? 8 : 4);
  return std::chrono::ceil<std::chrono::milliseconds>(std::clamp<Duration>(share, 1s, 120s));
}

}  // namespace

ProbeSchedule::ProbeSchedule(Duration peer_timeout)
    : keepalive_idle(std::min(KeepaliveInterval(peer_timeout), kMaxKeepaliveIdle)),
      keepalive_interval(KeepaliveInterval(peer_timeout)),
      // The last is sent at least peer_timeout after the first.
      keepalive_count(2 + static_cast<int>((peer_timeout - Duration(1)) / keepalive_interval)),
      max_rto(MaxRto(peer_timeout)) {}

void LivenessMonitor::Start(const ConnectionInfo& info, core::Instant now) {
  *this = {};
  segments_in_ = info.segments_in;
  last_segment_ = info.state == ConnectionInfo::State::kConnecting ? now : now - info.since_answer;
}

LivenessMonitor::Finding LivenessMonitor::Check(const ConnectionInfo& info, core::Instant now,
                                                Duration peer_timeout) {
  if (info.state == ConnectionInfo::State::kIdle) return Finding::kIdle;
  if (std::exchange(segments_in_, info.segments_in) != info.segments_in) last_segment_ = now;

  const ProbeSchedule probes(peer_timeout);
  const Duration slack = CheckInterval(peer_timeout);  // The kernel's timers run late.
  bool silent = false;
  if (info.state == ConnectionInfo::State::kSending && info.retransmissions == 0) {
    // The peer's window is full. Before Linux 6.15 our probes of it back off to two minutes apart,
    // but the peer has nothing to send, since we read, and so its keepalives come.
    silent = now - last_segment_ >=
             kMaxKeepaliveIdle + peer_timeout + probes.keepalive_interval + (2 * slack);
  } else if (info.state == ConnectionInfo::State::kConnecting
                 ? now - last_segment_ >= peer_timeout
                 : info.since_answer >= probes.keepalive_idle + peer_timeout + slack) {
    return LastRetransmissionFailed(info.retransmissions) ? Finding::kSilent : Finding::kWatching;
  }
  retransmissions_at_timeout_.reset();
  retransmitted_since_ = false;
  return silent ? Finding::kSilent : Finding::kWatching;
}

// The link may be back while the kernel still backs off, so one more retransmission must go out,
// and have until the next check to be answered.
bool LivenessMonitor::LastRetransmissionFailed(std::uint32_t retransmissions) {
  if (!retransmissions_at_timeout_) retransmissions_at_timeout_ = retransmissions;
  return std::exchange(retransmitted_since_, retransmissions != *retransmissions_at_timeout_);
}

}  // namespace towline::tcp
