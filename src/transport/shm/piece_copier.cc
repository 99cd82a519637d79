#include "transport/shm/piece_copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/base/copy.h"
#include "transport/shm/segment.h"

namespace towline::shm {
namespace {

// The first pieces of a lap are trials, and the best counts, since an interrupt spoils one.
constexpr std::uint32_t kTrials = 4;
// What the trials do in each lap. Lines that were last written past the cache are in memory, and
// would make the other way seem slow for ever.
enum Lap : std::uint8_t { kWarmsLines, kTimesThroughCache, kTimesPastCache };
constexpr std::uint32_t kLapsPerChoice = 8;
// Going past the cache must win clearly, because it also has the reader fetch from memory.
constexpr int kClearWin = 4;

void CopyThroughCache(std::byte* to, const std::byte* from) {
  core::CopyLong(to, {from, kMaxPiece});
}

void CopyPastCache(std::byte* to, const std::byte* from) {
#ifdef __SSE2__
  for (std::size_t at = 0; at < kMaxPiece; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  _mm_sfence();  // A release store does not wait for these.
#else
  CopyThroughCache(to, from);
#endif
}

}  // namespace

void PieceCopier::Copy(std::byte* to, const std::byte* from) {
  if (to < std::exchange(last_, to)) {
    lap_ = (lap_ + 1) % kLapsPerChoice;
    trials_ = 0;
    if (lap_ == kTimesPastCache + 1) {
      past_cache_ = kClearWin * best_past_cache_ < best_through_cache_;
    }
  }
  if (trials_ == kTrials || lap_ > kTimesPastCache) {
    return past_cache_ ? CopyPastCache(to, from) : CopyThroughCache(to, from);
  }
  const auto start = std::chrono::steady_clock::now();
  lap_ == kTimesPastCache ? CopyPastCache(to, from) : CopyThroughCache(to, from);
  const Duration time = std::chrono::steady_clock::now() - start;
  Duration& best = lap_ == kTimesPastCache ? best_past_cache_ : best_through_cache_;
  best = trials_++ == 0 ? time : std::min(best, time);
}

}  // namespace towline::shm
