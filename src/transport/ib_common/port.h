// Finding RDMA ports, and the addresses by which peers reach them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/base/settings.h"
#include "core/base/wire.h"
#include "transport/ib_common/verbs.h"

namespace towline::ib {

enum class Link : std::uint8_t { kInfiniBand = 0, kRoceV1 = 1, kRoceV2 = 2 };

// InfiniBand routes by the LID, and RoCE by the GID.
struct PortAddress {
  void Encode(core::WireWriter& out) const;
  static PortAddress Decode(core::WireReader& in);

  bool ipv4() const;
  bool link_local() const;
  // Ports of different links or IP versions cannot talk.
  bool CanReach(const PortAddress& other) const {
    return link == other.link && ipv4() == other.ipv4();
  }
  std::string ToString() const;

  auto operator<=>(const PortAddress&) const = default;

  Link link{};
  std::uint16_t lid = 0;
  std::array<std::uint8_t, 16> gid{};
};

// A UD queue pair somewhere.
struct DatagramAddress {
  bool operator==(const DatagramAddress&) const = default;

  PortAddress port;
  std::uint32_t qp = 0;
};

// A port of an RDMA device on this host.
struct Port {
  std::size_t mtu_bytes() const { return std::size_t{128} << mtu; }
  std::string name() const;  // As "mlx5_0:1".
  // Fails, with the remedy, unless the two addresses are of a kind.
  Status CheckReach(const PortAddress& peer) const;
  ibv_ah_attr PathTo(const PortAddress& peer) const;

  std::string device;
  std::uint8_t number = 0;
  Status problem{};  // OK if it is usable.
  PortAddress address{};
  std::uint8_t gid_index = 0;
  ibv_mtu mtu{};
  std::uint32_t max_message = 0;
};

// The usable ones come first, best first. Never empty: with no device, one entry says so. This
// loads libibverbs, unless the settings allow no RDMA.
std::vector<Port> ListPorts(const core::Settings& settings);

// The same, for people.
std::vector<HostInfo::Device> InspectPorts(const core::Settings& settings,
                                           std::string_view transport);

// One that ListPorts has named.
Result<ContextPtr> OpenDevice(const std::string& name);

}  // namespace towline::ib
