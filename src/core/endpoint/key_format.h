// What is inside a towline::RemoteKey. docs/wire-format.md describes the bytes.
#pragma once

#include <array>
#include <cstdint>

#include "core/lane/remote_access.h"
#include "towline/region.h"

namespace towline::core {

struct RegionKey {
  using Encoded = std::array<std::byte, RemoteKey::kBytes>;

  Encoded Encode() const;
  static Status Check(Bytes bytes);
  // For bytes that have passed Check, or are all zero.
  static RegionKey Decode(Bytes bytes);

  WorkerId worker = WorkerId::kNone;
  RegionToken token{};
  std::uint64_t size = 0;
  Rights rights;
  AtomicsBy atomics_by = AtomicsBy::kCpu;
  TransportId transport = TransportId::kNone;  // Whose device `device` is for, if any.
  // Even with no device, the address has the region's alignment.
  DeviceKey device;
  std::uint64_t shared_at = 0;  // 0 unless it is in SharedPages.
};

}  // namespace towline::core
