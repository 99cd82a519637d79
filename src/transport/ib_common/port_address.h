// The addresses by which peers reach an RDMA port.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "core/base/wire.h"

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
  // Whether packets between the two need a global route header (GRH).
  bool NeedsGrhTo(const PortAddress& other) const;
  // The leading bits that the two have in common, of those that may name a subnet.
  int SharedPrefixWith(const PortAddress& other) const;
  std::string ToString() const;

  auto operator<=>(const PortAddress&) const = default;

  Link link{};
  bool requires_grh = false;  // On InfiniBand. The LID of a virtual function is not its own.
  std::uint16_t lid = 0;
  std::array<std::uint8_t, 16> gid{};
};

// A UD queue pair somewhere.
struct DatagramAddress {
  bool operator==(const DatagramAddress&) const = default;

  PortAddress port;
  std::uint32_t qp = 0;
};

}  // namespace towline::ib
