#include "transport/tcp/socket.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "absl/strings/str_format.h"

namespace towline::tcp {
namespace {

using std::chrono::duration_cast;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kTcpRtoMaxMs = 44;  // TCP_RTO_MAX_MS, from Linux 6.15.

// Every option here is an improvement that a connection works without.
void Set(int fd, int level, int option, int value) {
  setsockopt(fd, level, option, &value, sizeof value);
}

// So that the check that follows the limit still falls within peer_timeout.
constexpr Duration SilenceLimit(Duration peer_timeout) {
  return peer_timeout - LivenessInterval(peer_timeout);
}

}  // namespace

void Tune(int fd, const ip::SocketAddress& peer, Duration peer_timeout) {
  Set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  // Loopback has no path to model or to pace for, and the default may spend time on both.
  constexpr std::string_view kPlainest = "reno";
  if (peer.loopback()) {
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, kPlainest.data(), kPlainest.size());
  }

  // Probe through the second half of the allowed silence.
  const auto limit = static_cast<int>(duration_cast<seconds>(SilenceLimit(peer_timeout)).count());
  const int interval = std::max(1, limit / 8);
  const int probes = std::max(1, limit / 2 / interval);
  Set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  Set(fd, IPPROTO_TCP, TCP_KEEPIDLE, limit - (probes * interval));
  Set(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  Set(fd, IPPROTO_TCP, TCP_KEEPCNT, probes);

  // Without this, probes of a full window back off to two minutes apart.
  const auto gap = duration_cast<milliseconds>(peer_timeout / 4).count();
  Set(fd, IPPROTO_TCP, kTcpRtoMaxMs,
      static_cast<int>(std::clamp<std::int64_t>(gap, 1000, 120'000)));
}

Liveness JudgeLiveness(int fd, Duration peer_timeout) {
  tcp_info info{};
  socklen_t size = sizeof info;
  int queued = 0;
  if (ioctl(fd, SIOCOUTQ, &queued) != 0 || queued == 0 ||
      getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) {
    return Liveness::kIdle;
  }

  // Silence alone proves nothing: the peer owes an answer only to what we have had to repeat. One
  // window probe may just be in flight.
  const bool unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
  const milliseconds silence(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
  return unanswered && silence >= SilenceLimit(peer_timeout) ? Liveness::kSilent
                                                             : Liveness::kWatching;
}

}  // namespace towline::tcp
