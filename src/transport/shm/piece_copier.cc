#include "transport/shm/piece_copier.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstring>

#include "transport/shm/segment.h"

namespace towline::shm {
namespace {

constexpr std::uint32_t kPiecesPerChoice = 512;
// Of each way. The best counts, since a page fault or an interrupt spoils one.
constexpr std::uint32_t kTrials = 4;

void CopyThroughCache(std::byte* to, const std::byte* from) { std::memcpy(to, from, kMaxPiece); }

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
  const std::uint32_t turn = pieces_++ % kPiecesPerChoice;
  if (turn >= 2 * kTrials) {
    // It must win clearly, because it also has the reader fetch from memory.
    return 2 * best_past_cache_ < best_through_cache_ ? CopyPastCache(to, from)
                                                      : CopyThroughCache(to, from);
  }
  const bool past = turn >= kTrials;
  const auto start = std::chrono::steady_clock::now();
  past ? CopyPastCache(to, from) : CopyThroughCache(to, from);
  const Duration time = std::chrono::steady_clock::now() - start;
  Duration& best = past ? best_past_cache_ : best_through_cache_;
  best = turn % kTrials == 0 ? time : std::min(best, time);
}

}  // namespace towline::shm
