#include "transport/ib_common/port_ranking.h"

#include <net/if.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <tuple>

#include "core/base/format.h"

namespace towline::ib {
namespace {

// Ports that agree in this are equals. The kind of network comes before the distance, so that all
// ranks of a node choose the same kind, and can reach each other.
auto Demerits(const Port& port, const core::Settings& settings) {
  const PortAddress& address = port.source.address;
  const bool roce = address.link != Link::kInfiniBand;
  return std::tuple(!port.problem.ok(), port.problem.system_error() == ENODEV,
                    settings.RankOfDevice(port.name()).value_or(SIZE_MAX),
                    roce && address.link_local(), -port.gigabits_per_second, roce,
                    address.link == Link::kRoceV1, !address.ipv4(), port.locality.gpu_distance,
                    port.locality.numa_distance);
}

// A claim is a name in the abstract namespace of sockets, which the kernel frees however its
// process ends. Nothing listens there. Returns 0 or an errno.
int BindClaim(int socket, const Port& port, int turn) {
  const std::string name = core::Formatted("towline-port/%x/%s/%d", port.guid, port.name(), turn);
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t size = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + size);
  return bind(socket, reinterpret_cast<const sockaddr*>(&address), length) == 0 ? 0 : errno;
}

HostInfo::Port Describe(const Port& port, int rank) {
  constexpr std::array kLinks{"InfiniBand", "RoCE v1", "RoCE v2"};
  const Source& source = port.source;
  std::array<char, IF_NAMESIZE> interface{};
  if (source.interface != 0) if_indextoname(source.interface, interface.data());
  return {.rank = rank,
          .link = kLinks[static_cast<std::size_t>(source.address.link)],
          .gigabits_per_second = port.gigabits_per_second,
          .numa_distance = port.locality.numa_distance,
          .pci_bridges = port.locality.pci_bridges,
          .gid_index = source.gid_index,
          .interface = interface.data(),
          .link_local = source.address.link != Link::kInfiniBand && source.address.link_local(),
          .mtu = BytesOf(port.mtu),
          .largest_mtu = BytesOf(port.largest_mtu),
          .partition_key = source.partition_key};
}

}  // namespace

std::vector<Port> RankPorts(const core::Settings& settings) {
  std::vector<Port> ports = FindPorts(settings);
  // A bridge more costs far less than sharing a port, so bridges only order equals.
  std::ranges::sort(ports, {}, [&settings](const Port& port) {
    return std::tuple(Demerits(port, settings), port.locality.pci_bridges, port.device,
                      port.number);
  });
  return ports;
}

core::UniqueFd ClaimPort(std::span<Port> ranked, const core::Settings& settings) {
  const auto best = Demerits(ranked.front(), settings);
  const auto worse = std::ranges::find_if(
      ranked, [&](const Port& port) { return Demerits(port, settings) != best; });
  if (worse == ranked.begin() + 1) return {};
  core::UniqueFd claim =
      core::UniqueFd::Open([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  for (int turn = 0;; ++turn) {
    for (auto port = ranked.begin(); port != worse; ++port) {
      if (BindClaim(claim.get(), *port, turn) == EADDRINUSE) continue;
      std::rotate(ranked.begin(), port, port + 1);
      return claim;
    }
  }
}

std::vector<HostInfo::Device> InspectPorts(const core::Settings& settings,
                                           std::string_view transport) {
  std::vector<HostInfo::Device> devices;
  const Port* previous = nullptr;
  int rank = 0;
  for (const std::vector<Port> ports = RankPorts(settings); const Port& port : ports) {
    HostInfo::Device& device = devices.emplace_back(HostInfo::Device{
        std::string(transport), port.name(), "", std::string(port.problem.message())});
    if (!port.problem.ok()) continue;
    if (previous == nullptr || Demerits(*previous, settings) != Demerits(port, settings)) ++rank;
    previous = &port;
    device.address = port.source.address.ToString();
    device.port = Describe(port, rank);
  }
  return devices;
}

}  // namespace towline::ib
