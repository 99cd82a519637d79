// The shared memory of a lane. Each side writes one segment, which the other maps read-only.
// docs/wire-format.md describes it.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/lane/lane.h"
#include "core/memory/ipc_guard.h"

namespace towline::shm {

inline constexpr std::size_t kCacheLine = 64;
// A power of two, like the next.
inline constexpr std::uint32_t kCells = 256;
// More than a core's own cache holds. Lines then pass through the shared cache, which is much
// faster than taking them out of the other core's.
inline constexpr std::uint32_t kDataBytes = 2 << 20;
// What a writer with little to send uses of them.
inline constexpr std::uint32_t kNarrowDataBytes = 256 << 10;
// The reader starts on one piece while the writer copies the next.
inline constexpr std::uint32_t kMaxPiece = 16 << 10;
inline constexpr std::uint32_t kLeastPiece = 4 << 10;  // Unless it is the last.
// Up to here a payload is one piece, and is built in place. It leaves room for a descriptor.
inline constexpr std::uint32_t kMaxInlinePayload = (8 << 10) + 64;

// In a stamp: the next piece is at the start of the data ring.
inline constexpr std::uint32_t kDataWraps = std::uint32_t{1} << 31;

// One cache line: a reader that sees the stamp has a small frame too. A payload that does not fit
// follows in pieces of the data ring, one with this cell and one with each that continues it.
struct alignas(kCacheLine) Cell {
  // The lap in the low byte, which tells a new cell from the last. Above it, the piece's size.
  std::atomic<std::uint32_t> stamp;
  std::uint32_t prefix;  // As on a stream, or 0 if it continues a frame.
  std::array<std::byte, core::kMaxFrameHeader> bytes;
};

constexpr std::uint8_t LapOf(std::uint32_t cell) {
  return static_cast<std::uint8_t>((cell + kCells) / kCells);
}
constexpr std::uint32_t PieceOf(std::uint32_t stamp) { return (stamp & ~kDataWraps) >> 8; }
// Where the piece follows that is at `place`, with that stamp. Each starts on a cache line.
constexpr std::uint32_t PlaceAfter(std::uint32_t place, std::uint32_t stamp) {
  const std::uint32_t unit = (stamp & kDataWraps) != 0 ? kDataBytes : kCacheLine;
  return (place + PieceOf(stamp) + unit - 1) & ~(unit - 1);
}

// Both counts wrap.
struct Position {
  std::uint32_t cell = 0;
  std::uint32_t data = 0;
};

// Part of a large message, which the other side may read where it lies.
struct alignas(kCacheLine) WindowSlot {
  // As in the ReadWindow frame, or 0 once it is revoked. Odd, and so never the place of a region.
  std::atomic<std::uint64_t> key;
  // If it lies in an allocated region: that region, and where in it.
  std::uint64_t place;
  core::RegionToken token;
  std::uint64_t offset;
};
constexpr bool IsWindowKey(std::uint64_t access) { return access % 2 != 0; }
constexpr std::size_t SlotOf(std::uint32_t key) { return (key / 2) % core::Registrar::kMaxWindows; }

// The time that a copy takes, in nanoseconds for each MiB. 0 until it has been measured.
using Cost = std::uint32_t;
inline constexpr Cost kImpossible = UINT32_MAX;

// Neighbouring cache lines are fetched together, so what changes apart lies two apart.
struct Segment {
  // A new value asks the other side to ring the socket, once, when it has written or has read.
  alignas(2 * kCacheLine) std::atomic<std::uint32_t> wake_for_data;
  std::atomic<std::uint32_t> wake_for_room;
  // Once this is set, the other side may no longer touch our regions or read our windows.
  std::atomic<std::uint32_t> ended;
  // With which the other side marks the regions that it maps. Set before the descriptors go.
  std::uint64_t visitor_bit;
  // Likewise: where this segment lies in its own process, and whether that can map regions.
  std::uint64_t address;
  std::uint32_t maps_regions;
  // How far this side has read the other's ring.
  alignas(2 * kCacheLine) std::atomic<std::uint32_t> cells_read;
  std::atomic<std::uint32_t> data_read;
  // The place of the region or lease, or the key of the window that this side is accessing, or 0.
  std::atomic<std::uint64_t> accessing;
  // What this side pays to copy out of the other's ring, and to read its memory through the kernel.
  std::atomic<Cost> ring_cost;
  std::atomic<Cost> kernel_cost;
  alignas(2 * kCacheLine) std::array<Cell, kCells> cells;
  std::array<WindowSlot, core::Registrar::kMaxWindows> windows;
  core::IpcGuard::Side ipc;
  alignas(4096) std::array<std::byte, kDataBytes> data;
};

static_assert(sizeof(Cell) == kCacheLine);

}  // namespace towline::shm
