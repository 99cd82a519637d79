// Copies of message data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "towline/types.h"

namespace towline::core {

// Starts to take a cache line from memory or from another core.
inline void PrefetchForWrite(const std::byte& line) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(line));  // The builtin would need a compiler flag for this.
#else
  __builtin_prefetch(&line, 1);
#endif
}

// As memcpy. For some KiB and more, libc's uses `rep movsb`, which on AMD Zen is five times slower
// at some distances between the buffers, such as that from a large malloc to a page.
void CopyLong(std::byte* to, Bytes from);

// The same for one piece of a long copy through a ring. It fetches ahead in the buffer at the other
// end, even past the piece, since the processor's own prefetcher stops at the end of each page.
// Fetching ahead in the ring would take lines from the core that is still at work on them.
enum class FetchAhead : std::uint8_t { kNowhere, kInSource, kInDestination };
void CopyPiece(std::byte* to, Bytes from, FetchAhead ahead);

// As CopyLong, but with no call for the sizes that headers and small messages have.
[[gnu::always_inline]] inline void Copy(std::byte* to, Bytes from) {
  const auto copy_ends = [to, from]<std::size_t kBytes>() {
    std::memcpy(to, from.data(), kBytes);
    std::memcpy(to + from.size() - kBytes, from.last(kBytes).data(), kBytes);
  };
  if (from.size() - 8 <= 8) [[likely]] {
    copy_ends.operator()<8>();
  } else if (from.size() - 16 <= 112) {
    // Even where the call copies them again: on Zen 5 this starts the misses of a cold buffer
    // early enough to halve the cost of a batched send.
    copy_ends.operator()<16>();
    if (from.size() > 32) CopyLong(to, from);
  } else if (!from.empty()) {
    CopyLong(to, from);
  }
}

}  // namespace towline::core
