// One-sided operations: memory that peers read and write without a matching call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "towline/detail/handle.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline {

// Who executes a region's atomics. All atomics on one region are atomic with each other.
enum class AtomicsBy : std::uint8_t {
  // Over any transport: in the owner's Progress, or by a peer that maps the allocated region. Also
  // atomic with the owner's own std::atomic_ref. On a GPU's memory they are refused.
  kCpu,
  // Only over RC and DC, with no help from the owner. Not atomic with the CPU's. The region's
  // address and size must be multiples of 8.
  kNic,
};

// What a key allows: only what is named, so {.get = true} is read-only.
struct Rights {
  bool get = false;
  bool put = false;
  bool atomic = false;
};

struct RegionOptions {
  Rights rights{.get = true, .put = true, .atomic = true};
  AtomicsBy atomics_by = AtomicsBy::kCpu;
};

// Names a region, with its size and rights: opaque, versioned and checksummed. Whoever has it and
// an endpoint to the owner can use it. A plain value, for any thread.
class RemoteKey {
 public:
  static constexpr std::size_t kBytes = 64;

  RemoteKey() = default;

  // Both fail with Code::kInvalidArgument, saying what is wrong. Parse ignores case and white
  // space.
  static Result<RemoteKey> FromBytes(Bytes bytes);
  static Result<RemoteKey> Parse(std::string_view text);

  // Valid as long as this RemoteKey, so a send needs one that outlasts it.
  Bytes bytes() const& { return bytes_; }
  void bytes() const&& = delete;
  std::string ToString() const;
  WorkerId worker() const;
  std::uint64_t size() const;

  bool operator==(const RemoteKey&) const = default;

 private:
  friend core::Handles;

  std::array<std::byte, kBytes> bytes_{};
};

// Memory that is open to peers. Over RDMA, a local buffer that lies within a region is also used
// with no copy and no further registration. Destroying it revokes it.
class Region {
 public:
  Region() = default;

  explicit operator bool() const { return core_ != nullptr; }

  // Both stay the same as long as the handle, even once it is revoked.
  MutableBytes bytes() const;
  RemoteKey key() const;

  // Opens `size` bytes at `offset` under a key of their own, whose offsets count from there. The
  // lease allows `rights`, which must be among this region's, and is revoked alone or with this
  // region. It owns no memory. With AtomicsBy::kNic, a lease that allows atomics must start and end
  // at multiples of 8. Fails with Code::kInvalidArgument, Code::kStaleHandle once this region is
  // revoked, or Code::kLimit.
  Result<Region> Lease(std::size_t offset, std::size_t size, Rights rights) const;

  // Once this returns, no peer touches the memory through its key or its leases', and the key fails
  // with Code::kRemoteAccess. A put in progress fails, and may be left half done. Other threads may
  // go on using the memory. It needs no call of any peer's, and waits about 0.2 s for one that is
  // stopped in mid-copy.
  void Revoke();

 private:
  friend core::Handles;

  core::Handle<core::RegionCore> core_;
};

// The pieces of a batch. Offsets count from the start of the region.
struct PutPiece {
  std::uint64_t offset = 0;
  Bytes data;
};
struct GetPiece {
  std::uint64_t offset = 0;
  MutableBytes buffer;
};

struct AccessOptions {
  // Once a put's data is visible, or a get has every byte, the peer gets an empty message with this
  // tag. If the operation fails before that, it gets none.
  std::optional<Tag> notify{};
  std::uint32_t immediate = 0;  // Of that message.
  MemoryKind memory = MemoryKind::kDetect;
  void* stream = nullptr;
};

enum class AtomicOp : std::uint8_t { kAdd, kSwap, kAnd, kOr, kXor };

}  // namespace towline
