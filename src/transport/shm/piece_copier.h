#pragma once

#include <cstddef>
#include <cstdint>

#include "towline/types.h"

namespace towline::shm {

// Copies a stream's pieces into a ring, through the cache or past it.
//
// If the reader's core shares no cache with ours, each line must be won back from it before we can
// write there, which takes several times longer than writing to memory. Threads move, and a virtual
// machine does not tell where to, so now and then both ways are timed.
class PieceCopier {
 public:
  // kMaxPiece bytes, to the start of a cache line.
  void Copy(std::byte* to, const std::byte* from);

 private:
  const std::byte* last_ = nullptr;
  std::uint32_t lap_ = 0;
  std::uint32_t trials_ = 0;
  bool past_cache_ = false;
  Duration best_through_cache_{};
  Duration best_past_cache_{};
};

}  // namespace towline::shm
