// The plain values that the API passes around, and its limits.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace towline {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

using Duration = std::chrono::nanoseconds;
inline constexpr Duration kForever = Duration::max();

// A Duration made from one of any unit. What is too long for it, like seconds::max(), is kForever.
struct Timeout : Duration {
  constexpr Timeout() : Duration(0) {}
  template <typename Rep, typename Period>
  // NOLINTNEXTLINE(*-explicit-*)
  constexpr Timeout(std::chrono::duration<Rep, Period> time) : Duration(Saturate(time)) {}

 private:
  template <typename Rep, typename Period>
  static constexpr Duration Saturate(std::chrono::duration<Rep, Period> time) {
    if constexpr (std::is_same_v<decltype(time), Duration>) {
      return time;
    } else {
      const std::chrono::duration<long double, std::nano> exact = time;
      if (exact <= Duration::min() && exact.count() < 0) return Duration::min();
      return exact < kForever ? std::chrono::duration_cast<Duration>(exact) : kForever;
    }
  }
};

using Tag = std::uint64_t;
using HandlerId = std::uint32_t;

// Drawn at random for each worker, so a restarted process is a different peer.
enum class WorkerId : std::uint64_t { kNone = 0 };
// Names an endpoint within its worker. Never reused.
enum class EndpointId : std::uint64_t { kNone = 0 };

// A call that passes one of these fails at once with Code::kLimit.
inline constexpr std::size_t kMaxSegments = std::size_t{1} << 17;  // Of an active message.
inline constexpr std::size_t kMaxPieces = std::size_t{1} << 24;    // Of a batch of puts or gets.
inline constexpr std::size_t kMaxHeaderBytes = std::size_t{64} << 10;
inline constexpr std::size_t kMaxPrivateDataBytes = std::size_t{16} << 10;

// Selects the messages whose tag equals `tag` in every bit that is set in `mask`.
struct TagMatch {
  // NOLINTNEXTLINE(*-explicit-*)
  constexpr TagMatch(Tag tag, Tag mask = ~Tag{0}) : tag(tag), mask(mask) {}

  Tag tag;
  Tag mask;
};
inline constexpr TagMatch kAnyTag{0, 0};

// Where the buffers of a call lie.
enum class MemoryKind : std::uint8_t {
  kDetect,  // Each is looked up, if this process uses CUDA. They may differ.
  kHost,
  kCuda,  // All on the GPU of the calling thread's CUDA context.
};

// The `stream` in a call's options is a cudaStream_t or CUstream. The operation touches its buffers
// only after the work that is queued there at the call. Null is the default stream of the buffers'
// GPU, which host memory does not wait for. With this one, nothing is waited for.
// NOLINTNEXTLINE(*-int-to-ptr,*-non-const-global-variables)
inline void* const kNoStream = reinterpret_cast<void*>(UINTPTR_MAX);

struct ReceiveOptions {
  MemoryKind memory = MemoryKind::kDetect;
  void* stream = nullptr;
};

// What a receiver knows about a message, apart from its bytes.
struct Envelope {
  Tag tag = 0;               // For an active message, its handler id.
  std::uint64_t length = 0;  // As sent, even if the receive truncated it.
  std::uint32_t immediate = 0;
  EndpointId source = EndpointId::kNone;
  WorkerId sender = WorkerId::kNone;
};

// Totals since an endpoint or worker was made.
struct Counters {
  std::uint64_t messages_sent = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t rendezvous_sends = 0;     // Sends that waited for the receiver's buffer.
  std::uint64_t unexpected_messages = 0;  // Tagged messages that came before their receive.
  std::uint64_t credit_waits = 0;         // Times that sending paused to ask for credit.
  std::uint64_t control_frames = 0;       // Answers, credit and the like, sent beside messages.
  std::uint64_t failovers = 0;            // Times that it went on after losing a lane in use.
};

enum class LaneRole : std::uint8_t {
  kPrimary,  // It carries the small messages, and its share of the large ones.
  kRail,     // It carries its share of the large ones.
  kStandby,  // We send nothing on it until another fails.
};
// "primary", "rail" or "standby". The text is static.
std::string_view ToString(LaneRole role);

// One of an endpoint's connections to its peer.
struct LaneInfo {
  std::string_view transport;  // Static text.
  std::string peer_name;
  LaneRole role = LaneRole::kPrimary;
  bool stalled = false;  // Its link seems to be down, and there is no other yet.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  bool encrypted = false;
};

struct WorkerCounters {
  Counters traffic;                      // Over all endpoints, ended ones too.
  std::uint64_t strangers_dropped = 0;   // Connections that never gave a valid hello.
  std::uint64_t packets_resent = 0;      // Over UD.
  std::uint64_t packets_dropped = 0;     // Over UD: malformed, stale, repeated or foreign.
  std::uint64_t endpoints = 0;           // Now: not yet ended.
  std::uint64_t pending_operations = 0;  // Now: accepted and not complete.
  std::uint64_t held_bytes = 0;          // Now: budget used by messages not yet received.
  std::uint64_t secret_mismatches = 0;   // Those of the strangers that had no secret, or another.
};

}  // namespace towline
