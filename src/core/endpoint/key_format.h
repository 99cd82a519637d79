// What is inside a towline::RemoteKey. docs/wire-format.md describes the bytes.
#pragma once

#include <array>
#include <cstdint>

#include "core/base/wire.h"
#include "core/lane/remote_access.h"
#include "towline/region.h"

namespace towline::core {

// A RemoteKey, decoded.
struct RegionKey {
  using Encoded = std::array<std::byte, RemoteKey::kBytes>;
  enum Flag : std::uint8_t {
    kMayGet = 1,
    kMayPut = 2,
    kMayAtomic = 4,
    kAtomicsByNic = 8,
    kOnGpu = 16
  };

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
  bool on_gpu = false;
};

[[gnu::always_inline]] inline RegionKey RegionKey::Decode(Bytes bytes) {
  const auto flags = Load<std::uint8_t>(&bytes[1]);
  return {.worker = Load<WorkerId>(&bytes[16]),
          .token = {Load<std::uint64_t>(&bytes[24]), Load<std::uint64_t>(&bytes[32])},
          .size = Load<std::uint64_t>(&bytes[40]),
          .rights = {.get = (flags & kMayGet) != 0,
                     .put = (flags & kMayPut) != 0,
                     .atomic = (flags & kMayAtomic) != 0},
          .atomics_by = (flags & kAtomicsByNic) != 0 ? AtomicsBy::kNic : AtomicsBy::kCpu,
          .transport = Load<TransportId>(&bytes[2]),
          .device = {Load<std::uint64_t>(&bytes[8]), Load<std::uint32_t>(&bytes[4])},
          .shared_at = Load<std::uint64_t>(&bytes[48]),
          .on_gpu = (flags & kOnGpu) != 0};
}

}  // namespace towline::core
