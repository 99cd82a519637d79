#include "transport/shm/guarded_access.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "absl/cleanup/cleanup.h"

#if defined(__x86_64__) && __has_include(<sys/rseq.h>)
#include <immintrin.h>
#include <sys/rseq.h>
#define TOWLINE_HAS_RSEQ
#endif

namespace towline::shm {

#ifdef TOWLINE_HAS_RSEQ
namespace {

// Where the kernel looks for this thread's current sequence. glibc has registered it.
auto& CurrentSequence() {
  auto* thread = static_cast<std::byte*>(__builtin_thread_pointer());
  return reinterpret_cast<rseq*>(thread + __rseq_offset)->rseq_cs;
}

// The sequence runs from label 1 to label 2, and ends with the one instruction of `access` that
// stores. So one that was preempted has done nothing: the kernel sends it to label 4, which must
// follow the signature, and it starts again. `then` may jump to label 0 for another round.
// Label 9 is its struct rseq_cs, which is not left set: the library may be unloaded.
// clang-format off
#define TOWLINE_GUARDED(access, then)           \
  ".pushsection .data.rel.ro, \"aw\"\n"         \
  ".balign 32\n"                                \
  "9: .long 0, 0\n"                             \
  "   .quad 1f, 2f - 1f, 4f\n"                  \
  ".popsection\n"                               \
  "   leaq 9b(%%rip), %[shut]\n"                \
  "0: movq %[shut], %[sequence]\n"              \
  "1: cmpq %[token], %[region]\n"               \
  "   jne 3f\n"                                 \
  "   cmpl $0, %[lane_ended]\n"                 \
  "   jne 3f\n"                                 \
      access                                    \
  "2:\n"                                        \
      then                                      \
  "   xorl %k[shut], %k[shut]\n"                \
  "3: movq $0, %[sequence]\n"                   \
  ".pushsection .text.rseq_abort, \"ax\"\n"     \
  "   .long %c[signature]\n"                    \
  "4: jmp 0b\n"                                 \
  ".popsection\n"
#define TOWLINE_GUARD_OUTPUTS [shut] "=&r"(shut), [sequence] "+m"(CurrentSequence())
#define TOWLINE_GUARD_INPUTS                                                                \
  [region] "m"(guard.region), [token] "r"(guard.token), [lane_ended] "m"(guard.lane_ended), \
  [signature] "i"(RSEQ_SIG)
// Copies `value`s with those two instructions, from `at` up to `end`.
#define TOWLINE_GUARDED_MOVES(load, store, register_class)                               \
  asm volatile(TOWLINE_GUARDED(load " (%[from], %[at]), %[value]\n"                      \
                               store " %[value], (%[to], %[at])\n",                      \
                               "addq %[width], %[at]\n"                                  \
                               "cmpq %[end], %[at]\n"                                    \
                               "jb 0b\n")                                                \
               : TOWLINE_GUARD_OUTPUTS, [at] "+&r"(at), [value] register_class(value)    \
               : TOWLINE_GUARD_INPUTS, [from] "r"(from), [to] "r"(to), [end] "r"(end),   \
                 [width] "i"(sizeof value)                                               \
               : "cc", "memory")
// clang-format on

// These copy whole values from offset `at`, as far as `limit`, and step `at` over them. They return
// false if the guard has shut.
template <typename Word>
[[gnu::always_inline]] inline bool CopyWords(const Guard& guard, std::byte* to,
                                             const std::byte* from, std::size_t& at,
                                             std::size_t limit) {
  const std::size_t end = limit - ((limit - at) % sizeof(Word));
  if (at == end) return true;
  std::uint64_t shut = 0;
  Word value = 0;
  TOWLINE_GUARDED_MOVES("mov", "mov", "=&r");
  return shut == 0;
}

[[gnu::target("avx")]] bool CopyVectors(const Guard& guard, std::byte* to, const std::byte* from,
                                        std::size_t& done, std::size_t limit) {
  std::size_t at = done;
  const std::size_t end = limit - ((limit - at) % sizeof(__m256i));
  if (at == end) return true;
  std::uint64_t shut = 0;
  __m256i value{};
  TOWLINE_GUARDED_MOVES("vmovdqu", "vmovdqa", "=&x");
  done = at;
  return shut == 0;
}

// A block's loads all come first: one that follows such a store to the same offset of another page
// would wait for it. A load is harmless, as its store still checks the guard.
[[gnu::target("avx")]] bool CopyPastCache(const Guard& guard, std::byte* to, const std::byte* from,
                                          std::size_t& done, std::size_t limit) {
  constexpr std::size_t kVectors = 8;
  constexpr std::size_t kAhead = 2048;  // The processor's own prefetcher stops at each page's end.
  const absl::Cleanup fence = [] { _mm_sfence(); };  // A release store does not wait for these.
  std::size_t at = done;
  for (; limit - at >= kVectors * sizeof(__m256i); done = at) {
    __m256i block[kVectors];  // NOLINT(*-c-arrays): std::array would drop its attributes.
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kVectors; ++i) {
      const std::byte* const source = from + at + (i * sizeof(__m256i));
      __builtin_prefetch(source + kAhead);
      block[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
    }
#pragma GCC unroll 8
    for (const __m256i value : block) {
      std::uint64_t shut = 0;
      asm volatile(TOWLINE_GUARDED("vmovntdq %[value], (%[to], %[at])\n", "")
                   : TOWLINE_GUARD_OUTPUTS
                   : TOWLINE_GUARD_INPUTS, [value] "x"(value), [to] "r"(to), [at] "r"(at)
                   : "cc", "memory");
      if (shut != 0) {
        done = at;
        return false;
      }
      at += sizeof value;
    }
  }
  return true;
}

[[gnu::always_inline]] inline bool CopyShort(const Guard& guard, std::byte* to,
                                             const std::byte* from, std::size_t& at,
                                             std::size_t limit) {
  return CopyWords<std::uint64_t>(guard, to, from, at, limit) &&
         (at == limit || (CopyWords<std::uint32_t>(guard, to, from, at, limit) &&
                          CopyWords<std::uint8_t>(guard, to, from, at, limit)));
}

template <typename Word>
Guarded AddToWord(const Guard& guard, std::byte* word, std::uint64_t& operand) {
  std::uint64_t shut = 0;
  auto value = static_cast<Word>(operand);
  asm volatile(TOWLINE_GUARDED("lock xadd %[value], (%[word])\n", "")
               : TOWLINE_GUARD_OUTPUTS, [value] "+&r"(value)
               : TOWLINE_GUARD_INPUTS, [word] "r"(word)
               : "cc", "memory");
  operand = value;
  return shut == 0 ? Guarded::kDone : Guarded::kRefused;
}

template <typename Word>
Guarded SwapWord(const Guard& guard, std::byte* word, std::uint64_t& expected, Word desired) {
  std::uint64_t shut = 0;
  auto value = static_cast<Word>(expected);
  asm volatile(TOWLINE_GUARDED("lock cmpxchg %[desired], (%[word])\n", "")
               : TOWLINE_GUARD_OUTPUTS, "+&a"(value)
               : TOWLINE_GUARD_INPUTS, [word] "r"(word), [desired] "r"(desired)
               : "cc", "memory");
  expected = value;
  return shut == 0 ? Guarded::kDone : Guarded::kRefused;
}

}  // namespace

bool CanGuardAccesses() { return __rseq_size != 0; }

// Each store is a sequence of its own, so that none is made twice: the owner may have seen and
// changed the first. `rep movsb` would do that too, but is slow to start, and on AMD Zen five times
// slower at some distances between the buffers.
Guarded GuardedCopy(const Guard& guard, std::byte* to, const std::byte* from, std::size_t size,
                    Stores stores) {
  constexpr std::size_t kMostForWords = 64;
  std::size_t at = 0;
  bool open = true;
  if (size > kMostForWords && __builtin_cpu_supports("avx")) {
    const std::size_t unaligned = -reinterpret_cast<std::uintptr_t>(to) % sizeof(__m256i);
    open = CopyShort(guard, to, from, at, unaligned) &&
           (stores == Stores::kThroughCache || CopyPastCache(guard, to, from, at, size)) &&
           CopyVectors(guard, to, from, at, size);
  }
  if (open && CopyShort(guard, to, from, at, size)) return Guarded::kDone;
  return at == 0 ? Guarded::kRefused : Guarded::kCutShort;
}

Guarded GuardedAdd(const Guard& guard, std::byte* word, std::size_t size, std::uint64_t& operand) {
  return size == sizeof(std::uint32_t) ? AddToWord<std::uint32_t>(guard, word, operand)
                                       : AddToWord<std::uint64_t>(guard, word, operand);
}

Guarded GuardedCompareSwap(const Guard& guard, std::byte* word, std::size_t size,
                           std::uint64_t& expected, std::uint64_t desired) {
  return size == sizeof(std::uint32_t)
             ? SwapWord(guard, word, expected, static_cast<std::uint32_t>(desired))
             : SwapWord(guard, word, expected, desired);
}

#else

bool CanGuardAccesses() { return false; }
Guarded GuardedCopy(const Guard&, std::byte*, const std::byte*, std::size_t, Stores) {
  return Guarded::kRefused;
}
Guarded GuardedAdd(const Guard&, std::byte*, std::size_t, std::uint64_t&) {
  return Guarded::kRefused;
}
Guarded GuardedCompareSwap(const Guard&, std::byte*, std::size_t, std::uint64_t&, std::uint64_t) {
  return Guarded::kRefused;
}

#endif

// A running thread finishes its access within a millisecond, and this waits a hundred. It counts
// naps rather than time, which also passes while the whole machine is suspended.
void AwaitGuardedAccess(const std::atomic<std::uint64_t>& announced, std::uint64_t access) {
  constexpr int kRounds = 4;
  constexpr int kNapsPerRound = 250;
  constexpr std::chrono::microseconds kNap(100);
  for (int round = 0; round < kRounds; ++round) {
    for (int nap = 0; nap < kNapsPerRound; ++nap) {
      if (announced != access) return;
      std::this_thread::sleep_for(kNap);
    }
    // A hypervisor can take a CPU away unknown to the kernel. This returns once each has run again.
    syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0);
  }
}

}  // namespace towline::shm
