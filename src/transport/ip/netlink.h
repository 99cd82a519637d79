// Reading the kernel's routing messages.
#pragma once

#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "core/base/unique_fd.h"
#include "towline/types.h"

namespace towline::ip {

inline core::UniqueFd OpenNetlink(int flags) {
  return core::UniqueFd::Open(
      [flags] { return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | flags, NETLINK_ROUTE); });
}

// Zeroes stand in for what `bytes` lacks.
template <typename Plain>
Plain Front(Bytes bytes) {
  Plain value{};
  if (!bytes.empty()) std::memcpy(&value, bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

// Netlink pads each part to four bytes.
inline Bytes After(Bytes bytes, std::size_t size) {
  return bytes.subspan(std::min((size + 3) & ~std::size_t{3}, bytes.size()));
}

// Empty if there is none.
inline Bytes FindAttribute(Bytes attributes, int type) {
  while (true) {
    const auto header = Front<rtattr>(attributes);
    if (header.rta_len < sizeof header || header.rta_len > attributes.size()) return {};
    if ((header.rta_type & NLA_TYPE_MASK) == type) {
      return After(attributes.first(header.rta_len), sizeof header);
    }
    attributes = After(attributes, header.rta_len);
  }
}

}  // namespace towline::ip
