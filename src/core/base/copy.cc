#include "core/base/copy.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstdint>

namespace towline::core {

#ifdef __x86_64__
namespace {

// Below this libc has vector loops too. Above the next, it writes past the cache, which is better.
constexpr std::size_t kLeastForVectors = 2048;
constexpr std::size_t kMostForVectors = std::size_t{8} << 20;
constexpr std::size_t kBlock = 4 * sizeof(__m256i);
constexpr std::size_t kFetchDistance = 4096;

// All loads come first: a load that follows a store to the same offset of another page would wait.
[[gnu::target("avx2")]] void CopyBlock(std::byte* to, const std::byte* from) {
  const auto* in = reinterpret_cast<const __m256i*>(from);
  auto* out = reinterpret_cast<__m256i*>(to);
  const __m256i first = _mm256_loadu_si256(in);
  const __m256i second = _mm256_loadu_si256(in + 1);
  const __m256i third = _mm256_loadu_si256(in + 2);
  const __m256i fourth = _mm256_loadu_si256(in + 3);
  _mm256_storeu_si256(out, first);
  _mm256_storeu_si256(out + 1, second);
  _mm256_storeu_si256(out + 2, third);
  _mm256_storeu_si256(out + 3, fourth);
}

// The first and the last block overlap their neighbours, so that all between store whole lines.
[[gnu::target("avx2")]] void CopyByVectors(std::byte* to, Bytes from, FetchAhead ahead) {
  const std::size_t last = from.size() - kBlock;
  CopyBlock(to, from.data());
  for (std::size_t at = kBlock - (reinterpret_cast<std::uintptr_t>(to) % 64); at < last;
       at += kBlock) {
    for (const std::size_t line : {at + kFetchDistance, at + kFetchDistance + 64}) {
      if (ahead == FetchAhead::kInSource) __builtin_prefetch(from.data() + line);
      if (ahead == FetchAhead::kInDestination) PrefetchForWrite(to[line]);
    }
    CopyBlock(to + at, &from[at]);
  }
  CopyBlock(to + last, &from[last]);
}

}  // namespace
#endif

void CopyLong(std::byte* to, Bytes from) { CopyPiece(to, from, FetchAhead::kNowhere); }

void CopyPiece(std::byte* to, Bytes from, [[maybe_unused]] FetchAhead ahead) {
#ifdef __x86_64__
  if (from.size() >= kLeastForVectors && from.size() <= kMostForVectors &&
      __builtin_cpu_supports("avx2")) {
    return CopyByVectors(to, from, ahead);
  }
#endif
  if (from.empty()) return;
  // A last line that only the far end of an unaligned vector touches is not fetched until that
  // store retires, and then the misses of successive messages no longer overlap.
  __builtin_prefetch(&from.back());
  PrefetchForWrite(to[from.size() - 1]);
  std::memcpy(to, from.data(), from.size());
}

}  // namespace towline::core
