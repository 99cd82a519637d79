#include "transport/ip/topology.h"

#include <arpa/inet.h>
#include <linux/rtnetlink.h>
#include <net/if_arp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/unique_fd.h"
#include "transport/ip/netlink.h"

namespace towline::ip {
namespace {

std::string_view AsName(Bytes attribute) {
  const std::string_view text(reinterpret_cast<const char*>(attribute.data()), attribute.size());
  return text.substr(0, text.find('\0'));
}

Status NetlinkFailure() {
  const int error = errno;
  return {Code::kUnavailable, "cannot list the network links and routes", error};
}

// A sandbox that does not know the request has nothing to list.
template <typename Filter>
Status Dump(int fd, std::uint16_t type, absl::FunctionRef<void(Bytes)> take) {
  struct {
    nlmsghdr header;
    Filter everything;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = type;
  request.header.nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP;
  if (TEMP_FAILURE_RETRY(send(fd, &request, sizeof request, 0)) < 0) return NetlinkFailure();

  std::vector<std::byte> buffer(32 << 10);  // The most that the kernel puts in one datagram.
  while (true) {
    const ssize_t size = TEMP_FAILURE_RETRY(recv(fd, buffer.data(), buffer.size(), 0));
    if (size < 0) return NetlinkFailure();
    for (Bytes rest(buffer.data(), static_cast<std::size_t>(size)); !rest.empty();) {
      const auto header = Front<nlmsghdr>(rest);
      if (header.nlmsg_type == NLMSG_DONE || header.nlmsg_type == NLMSG_ERROR) return {};
      if (header.nlmsg_len < sizeof header || header.nlmsg_len > rest.size()) break;
      take(After(rest.first(header.nlmsg_len), sizeof header));
      rest = After(rest, header.nlmsg_len);
    }
  }
}

// An adapter has no kind.
Reach ReachOfKind(std::string_view kind) {
  constexpr auto kOnAdapters =
      std::to_array<std::string_view>({"", "bond", "team", "vlan", "ipoib", "macvlan", "ipvlan"});
  if (std::ranges::count(kOnAdapters, kind) != 0) return Reach::kPhysical;
  return kind == "bridge" || kind == "dummy" ? Reach::kInternal : Reach::kVirtual;
}

}  // namespace

Result<Topology> Topology::Read() {
  const core::UniqueFd netlink = OpenNetlink(0);
  if (!netlink.valid()) return NetlinkFailure();
  Topology topology;
  Status status = Dump<ifinfomsg>(netlink.get(), RTM_GETLINK,
                                  [&topology](Bytes message) { topology.AddLink(message); });
  if (!status.ok()) return status;
  status = Dump<rtmsg>(netlink.get(), RTM_GETROUTE,
                       [&topology](Bytes message) { topology.AddRoute(message); });
  if (!status.ok()) return status;
  return topology;
}

void Topology::AddLink(Bytes message) {
  const auto header = Front<ifinfomsg>(message);
  const Bytes attributes = After(message, sizeof header);
  const Bytes kind = FindAttribute(FindAttribute(attributes, IFLA_LINKINFO), IFLA_INFO_KIND);
  const Reach reach =
      header.ifi_type == ARPHRD_LOOPBACK ? Reach::kInternal : ReachOfKind(AsName(kind));
  links_.emplace(AsName(FindAttribute(attributes, IFLA_IFNAME)),
                 Link{static_cast<std::uint32_t>(header.ifi_index), reach});
  if (reach == Reach::kPhysical) {
    with_physical_port_.insert(Front<std::uint32_t>(FindAttribute(attributes, IFLA_MASTER)));
  }
}

void Topology::AddRoute(Bytes message) {
  const auto header = Front<rtmsg>(message);
  if (header.rtm_dst_len != 0 || header.rtm_table != RT_TABLE_MAIN ||
      header.rtm_type != RTN_UNICAST) {
    return;
  }
  const Bytes attributes = After(message, sizeof header);
  default_routes_.emplace(header.rtm_family,
                          Front<std::uint32_t>(FindAttribute(attributes, RTA_OIF)));
  const Bytes source = FindAttribute(attributes, RTA_PREFSRC);
  const auto address = Front<in6_addr>(source);
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (!source.empty() && inet_ntop(header.rtm_family, &address, text.data(), text.size())) {
    default_sources_.emplace(text.data());
  }
}

Reach Topology::ReachOf(std::string_view interface, const SocketAddress& address) const {
  if (address.loopback()) return Reach::kLoopback;
  // As on the USB link to a server's management controller.
  if (address.self_assigned()) return Reach::kInternal;
  if (default_sources_.contains(address.host())) return Reach::kDefaultSource;
  // "eth0:1" labels a further address of eth0.
  const auto found = links_.find(interface.substr(0, interface.find(':')));
  if (found == links_.end()) return Reach::kVirtual;
  const auto [index, reach] = found->second;
  if (default_routes_.contains({address.family(), index})) return Reach::kDefaultRoute;
  return with_physical_port_.contains(index) ? Reach::kPhysical : reach;
}

}  // namespace towline::ip
