#include "transport/tcp/socket.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "core/base/wire.h"

namespace towline::tcp {
namespace {

constexpr int kTcpRtoMaxMs = 44;  // TCP_RTO_MAX_MS, from Linux 6.15.
constexpr int kMostSynRetries = 127;
constexpr int kMostUnsentBytes = 256 << 10;
// Of tcpi_segs_in, which the C library's tcp_info lacks. <linux/tcp.h> has it, but cannot be
// included beside libuv's header.
constexpr std::size_t kSegmentsInOffset = 140;
constexpr std::size_t kSendWindowOffset = 228;  // Of tcpi_snd_wnd, from Linux 5.4.

// Every option here is an improvement that a connection works without.
void Set(int fd, int level, int option, int value) {
  setsockopt(fd, level, option, &value, sizeof value);
}

}  // namespace

void Tune(int fd, const ip::SocketAddress& peer, Duration peer_timeout) {
  Set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  // What the path cannot take yet waits in the core instead, where small messages can pass it.
  Set(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kMostUnsentBytes);
  // Loopback has no path to model or to pace for, and the default may spend time on both.
  constexpr std::string_view kPlainest = "reno";
  if (peer.loopback()) {
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, kPlainest.data(), kPlainest.size());
  }

  const ProbeSchedule probes(peer_timeout);
  Set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  Set(fd, IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(probes.keepalive_idle.count()));
  Set(fd, IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(probes.keepalive_interval.count()));
  Set(fd, IPPROTO_TCP, TCP_KEEPCNT, probes.keepalive_count);
  Set(fd, IPPROTO_TCP, kTcpRtoMaxMs, static_cast<int>(probes.max_rto.count()));
  // The LivenessMonitor decides when a connect has failed.
  Set(fd, IPPROTO_TCP, TCP_SYNCNT, kMostSynRetries);
}

bool PeerHasRoom(int fd) {
  constexpr std::uint32_t kNearlyClosed = 64 << 10;  // One segment, as the kernel offloads them.
  std::array<std::byte, kSendWindowOffset + sizeof(std::uint32_t)> raw{};
  socklen_t size = raw.size();
  return getsockopt(fd, IPPROTO_TCP, TCP_INFO, raw.data(), &size) != 0 || size < raw.size() ||
         core::Load<std::uint32_t>(&raw[kSendWindowOffset]) >= kNearlyClosed;
}

ConnectionInfo QueryConnection(int fd) {
  std::array<std::byte, std::max(sizeof(tcp_info), kSegmentsInOffset + sizeof(std::uint32_t))>
      raw{};
  socklen_t size = raw.size();
  int queued = 0;
  if (ioctl(fd, SIOCOUTQ, &queued) != 0 ||
      getsockopt(fd, IPPROTO_TCP, TCP_INFO, raw.data(), &size) != 0) {
    return {};
  }
  tcp_info info{};
  std::memcpy(&info, raw.data(), sizeof info);

  using enum ConnectionInfo::State;
  const ConnectionInfo::State established = queued == 0 ? kIdle : kSending;
  return {.state = info.tcpi_state == TCP_SYN_SENT ? kConnecting : established,
          .retransmissions = info.tcpi_retransmits,
          .segments_in = core::Load<std::uint32_t>(&raw[kSegmentsInOffset]),
          .since_answer = std::chrono::milliseconds(
              std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv)),
          .since_sent = std::chrono::milliseconds(info.tcpi_last_data_sent),
          .round_trip = std::chrono::microseconds(info.tcpi_rtt)};
}

}  // namespace towline::tcp
