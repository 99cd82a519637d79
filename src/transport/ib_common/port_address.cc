#include "transport/ib_common/port_address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <span>

#include "core/base/format.h"

namespace towline::ib {
namespace {

constexpr std::uint8_t kRequiresGrh = 0x80;  // In the byte of the link.

}  // namespace

void PortAddress::Encode(core::WireWriter& out) const {
  out.Put(static_cast<std::uint8_t>(static_cast<int>(link) | (requires_grh ? kRequiresGrh : 0)));
  out.Put(lid);
  out.PutBytes(std::as_bytes(std::span(gid)));
}

PortAddress PortAddress::Decode(core::WireReader& in) {
  const auto link = in.Get<std::uint8_t>();
  PortAddress address{.link = static_cast<Link>(link & ~kRequiresGrh),
                      .requires_grh = (link & kRequiresGrh) != 0,
                      .lid = in.Get<std::uint16_t>()};
  for (std::uint8_t& byte : address.gid) byte = in.Get<std::uint8_t>();
  return address;
}

bool PortAddress::ipv4() const {
  constexpr std::array<std::uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kMapped.begin(), kMapped.end(), gid.begin());
}

bool PortAddress::link_local() const {
  return ipv4() ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
}

// Within one InfiniBand subnet, whose prefix leads the GID, the LID is usually enough.
bool PortAddress::NeedsGrhTo(const PortAddress& other) const {
  return link != Link::kInfiniBand || requires_grh || other.requires_grh ||
         !std::equal(gid.begin(), gid.begin() + 8, other.gid.begin());
}

int PortAddress::SharedPrefixWith(const PortAddress& other) const {
  if (!CanReach(other)) return 0;
  const auto* const end = gid.begin() + (ipv4() ? 15 : 8);
  const auto [ours, theirs] = std::mismatch(gid.begin(), end, other.gid.begin());
  const int rest = ours == end ? 0 : std::countl_zero(static_cast<std::uint8_t>(*ours ^ *theirs));
  return (8 * static_cast<int>(ours - gid.begin())) + rest;
}

std::string PortAddress::ToString() const {
  if (link == Link::kInfiniBand) return core::Formatted("LID %d", lid);
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(ipv4() ? AF_INET : AF_INET6, &gid[ipv4() ? 12 : 0], text.data(), text.size());
  return core::Formatted("%s%s", text.data(), link == Link::kRoceV1 ? " (RoCE v1)" : "");
}

}  // namespace towline::ib
