#include "core/endpoint/key_format.h"

#include "core/base/format.h"
#include "core/base/wire.h"
#include "core/endpoint/frames.h"

namespace towline::core {
namespace {

constexpr std::uint8_t kKeyFormat = 1;
constexpr std::size_t kKeyBodyBytes = RemoteKey::kBytes - sizeof(std::uint32_t);

std::uint32_t KeyChecksum(Bytes key) {
  return static_cast<std::uint32_t>(Digest(key.first(kKeyBodyBytes)));
}

}  // namespace

RegionKey::Encoded RegionKey::Encode() const {
  const auto flags = static_cast<std::uint8_t>(
      (rights.get ? kMayGet : 0) | (rights.put ? kMayPut : 0) | (rights.atomic ? kMayAtomic : 0) |
      (atomics_by == AtomicsBy::kNic ? kAtomicsByNic : 0) | (on_gpu ? kOnGpu : 0));
  Encoded key{};
  StoreAll(key.data(), kKeyFormat, flags, transport, std::uint8_t{0}, device.key, device.address,
           worker, token[0], token[1], size, shared_at);
  Store(&key[kKeyBodyBytes], KeyChecksum(key));
  return key;
}

Status RegionKey::Check(Bytes bytes) {
  const auto bad = [](std::string_view why) {
    return Status(Code::kInvalidArgument, Formatted("bad remote key: %s", why));
  };
  if (bytes.size() != RemoteKey::kBytes) {
    return bad(Formatted("it has %d bytes, not %d", bytes.size(), RemoteKey::kBytes));
  }
  if (Load<std::uint32_t>(&bytes[kKeyBodyBytes]) != KeyChecksum(bytes)) {
    return bad("its checksum is wrong, so it is damaged or was never set");
  }
  if (const auto format = Load<std::uint8_t>(bytes.data()); format != kKeyFormat) {
    return bad(Formatted("it has format %d, and this library reads %d", format, kKeyFormat));
  }
  return {};
}

}  // namespace towline::core
