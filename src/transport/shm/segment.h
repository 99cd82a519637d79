// The shared memory of a lane. Each side writes one segment, which the other maps read-only.
// docs/wire-format.md describes it.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/lane/lane.h"

namespace towline::shm {

inline constexpr std::size_t kCacheLine = 64;
// A power of two, like the next.
inline constexpr std::uint32_t kCells = 256;
// Both cores' copies stay within their own caches.
inline constexpr std::uint32_t kDataBytes = 256 << 10;
// The reader starts on one piece while the writer copies the next.
inline constexpr std::uint32_t kMaxPiece = 16 << 10;

// One cache line: a reader that sees the stamp has a small frame too. A payload that does not fit
// follows in pieces of the data ring, one with this cell and one with each that continues it.
struct alignas(kCacheLine) Cell {
  // The lap in the low byte, which tells a new cell from the last. Above it, the piece's size.
  std::atomic<std::uint32_t> stamp;
  std::uint32_t prefix;  // As on a stream, or 0 if it continues a frame.
  std::array<std::byte, core::kMaxFrameHeader> bytes;
};

constexpr std::uint8_t LapOf(std::uint32_t cell) {
  return static_cast<std::uint8_t>((cell / kCells) + 1);
}
// A piece never wraps, and the next starts on a cache line.
constexpr std::uint32_t FootprintOf(std::uint32_t piece) {
  return (piece + std::uint32_t{kCacheLine} - 1) & ~(std::uint32_t{kCacheLine} - 1);
}

// Both counts wrap.
struct Position {
  std::uint32_t cell = 0;
  std::uint32_t data = 0;
};

// Neighbouring cache lines are fetched together, so what changes apart lies two apart.
struct Segment {
  // A new value asks the other side to ring the socket, once, when it has written or has read.
  alignas(2 * kCacheLine) std::atomic<std::uint32_t> wake_for_data;
  std::atomic<std::uint32_t> wake_for_room;
  // How far this side has read the other's ring.
  alignas(2 * kCacheLine) std::atomic<std::uint32_t> cells_read;
  std::atomic<std::uint32_t> data_read;
  alignas(2 * kCacheLine) std::array<Cell, kCells> cells;
  alignas(4096) std::array<std::byte, kDataBytes> data;
};

static_assert(sizeof(Cell) == kCacheLine);

}  // namespace towline::shm
