#include "transport/ip/link_monitor.h"

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <utility>

#include "transport/ip/netlink.h"

namespace towline::ip {
namespace {

// The kernel answers a request for a route within the call that sends it.
Bytes AskForRoute(int netlink, const SocketAddress& peer, MutableBytes buffer) {
  const Bytes address = peer.host_bytes();
  struct Request {
    nlmsghdr header;
    rtmsg route;
    rtattr destination;
    std::array<std::byte, sizeof(in6_addr)> address;
  } request{};
  request.header.nlmsg_len =
      static_cast<std::uint32_t>(offsetof(Request, address) + address.size());
  request.header.nlmsg_type = RTM_GETROUTE;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.route.rtm_family = address.size() == sizeof(in_addr) ? AF_INET : AF_INET6;
  request.route.rtm_dst_len = static_cast<unsigned char>(8 * address.size());
  request.destination = {static_cast<std::uint16_t>(sizeof(rtattr) + address.size()), RTA_DST};
  std::ranges::copy(address, request.address.begin());
  if (send(netlink, &request, request.header.nlmsg_len, 0) < 0) return {};
  const ssize_t size = recv(netlink, buffer.data(), buffer.size(), 0);
  const Bytes answer = buffer.first(static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
  if (Front<nlmsghdr>(answer).nlmsg_type != RTM_NEWROUTE) return {};
  return After(answer, sizeof(nlmsghdr));
}

}  // namespace

bool LinkMonitor::Open() {
  core::UniqueFd queries = OpenNetlink(SOCK_NONBLOCK);
  core::UniqueFd events = OpenNetlink(SOCK_NONBLOCK);
  sockaddr_nl groups{};
  groups.nl_family = AF_NETLINK;
  groups.nl_groups = RTMGRP_LINK;
  if (!queries.valid() ||
      bind(events.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0) {
    return false;
  }
  Result<core::FdWatcher> watcher =
      core::FdWatcher::Create(loop_, events.get(), [this](auto) { ReadEvents(); });
  if (!watcher.ok()) return false;
  queries_ = std::move(queries);
  events_ = std::move(events);
  watcher_ = *std::move(watcher);
  watcher_.Watch({.readable = true, .writable = false});
  return true;
}

std::optional<LinkMonitor::Egress> LinkMonitor::EgressTo(const SocketAddress& peer) {
  if (peer.loopback() || (!queries_.valid() && !Open())) return Egress();
  std::array<std::byte, 1024> buffer;
  const Bytes route = AskForRoute(queries_.get(), peer, buffer);
  if (route.empty()) return std::nullopt;
  if (Front<rtmsg>(route).rtm_type == RTN_LOCAL) return Egress{.link = {}, .is_local = true};
  const auto index = Front<std::uint32_t>(FindAttribute(After(route, sizeof(rtmsg)), RTA_OIF));
  if (const auto found = known_.find(index); found != known_.end()) return found->second;
  return known_[index] = Describe(index);
}

LinkMonitor::Egress LinkMonitor::Describe(std::uint32_t index) {
  Egress egress{.link = {.id = index}};
  ifreq request{};
  request.ifr_ifindex = static_cast<int>(index);
  if (ioctl(queries_.get(), SIOCGIFNAME, &request) != 0) return egress;
  egress.interface = request.ifr_name;
  ethtool_cmd settings{};
  settings.cmd = ETHTOOL_GSET;
  request.ifr_data = reinterpret_cast<char*>(&settings);
  if (ioctl(queries_.get(), SIOCETHTOOL, &request) == 0 &&
      std::cmp_less(ethtool_cmd_speed(&settings), INT32_MAX)) {
    egress.link.megabits = ethtool_cmd_speed(&settings);
  }
  return egress;
}

// If events are lost to an overflow, the lanes still notice a dead link by its silence.
void LinkMonitor::ReadEvents() {
  // Each datagram has one event, and only its start matters.
  std::array<std::byte, sizeof(nlmsghdr) + sizeof(ifinfomsg)> event;
  while (recv(events_.get(), event.data(), event.size(), 0) == std::ssize(event)) {
    const auto type = Front<nlmsghdr>(event).nlmsg_type;
    const auto link = Front<ifinfomsg>(After(event, sizeof(nlmsghdr)));
    // A bridge reports on its ports in a family of its own.
    if (link.ifi_family != AF_UNSPEC) continue;
    const auto index = static_cast<std::uint32_t>(link.ifi_index);
    known_.erase(index);
    handler_(index, type == RTM_NEWLINK && (link.ifi_flags & IFF_RUNNING) != 0);
  }
}

}  // namespace towline::ip
