#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "floor.h"

namespace floor_bench {
namespace {

// `Way` is one direction's shared memory, and End<Way> a process's view of the two.
template <typename End>
double TimeShared(const Plan& plan) {
  using Ways = std::array<typename End::Way, 2>;
  void* memory =
      mmap(nullptr, sizeof(Ways), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Require(memory != MAP_FAILED, "floor: mmap");
  Ways& ways = *new (memory) Ways{};
  return Time(plan, [&ways](bool client, pid_t peer) {
    return End{ways[client ? 0 : 1], ways[client ? 1 : 0], peer};
  });
}

// In a stream it would lose messages, so it only serves an echo.
struct LineEnd {
  struct alignas(128) Way {
    std::atomic<std::uint64_t> count;
    std::array<char, 56> bytes;
  };

  void Send(std::span<char> data) {
    std::memcpy(out.bytes.data(), data.data(), data.size());
    out.count.store(++sent, std::memory_order_release);
  }
  void Receive(std::span<char> data) {
    for (++received; in.count.load(std::memory_order_acquire) < received;) {
    }
    std::memcpy(data.data(), in.bytes.data(), data.size());
  }

  Way& out;
  Way& in;
  pid_t peer;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
};

struct Counts {
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;

  // These wait, and return the number of the next place.
  std::uint64_t AwaitRoom(std::size_t places) const {
    while (written - read == places) {
    }
    return written % places;
  }
  std::uint64_t AwaitData(std::size_t places) const {
    while (written == read) {
    }
    return read % places;
  }
  static void Step(std::atomic<std::uint64_t>& count) {
    count.store(count + 1, std::memory_order_release);
  }
};

struct RingEnd {
  static constexpr std::size_t kPiece = 16 << 10;
  static constexpr std::size_t kPieces = 128;

  struct Way : Counts {
    alignas(4096) std::array<std::array<char, kPiece>, kPieces> pieces;
  };

  void Send(std::span<char> data) const {
    for (std::size_t at = 0; at < data.size(); at += kPiece, Way::Step(out.written)) {
      std::memcpy(out.pieces[out.AwaitRoom(kPieces)].data(), &data[at],
                  std::min(kPiece, data.size() - at));
    }
  }
  void Receive(std::span<char> data) const {
    for (std::size_t at = 0; at < data.size(); at += kPiece, Way::Step(in.read)) {
      std::memcpy(&data[at], in.pieces[in.AwaitData(kPieces)].data(),
                  std::min(kPiece, data.size() - at));
    }
  }

  Way& out;
  Way& in;
  pid_t peer;
};

struct ReadvEnd {
  static constexpr std::size_t kWindow = 32;

  using Way = Counts;

  // The buffer is at the same address in both processes.
  void Send(std::span<char>) const {
    out.AwaitRoom(kWindow);
    Way::Step(out.written);
  }
  void Receive(std::span<char> data) const {
    in.AwaitData(kWindow);
    const iovec place{data.data(), data.size()};
    Require(process_vm_readv(peer, &place, 1, &place, 1, 0) == std::ssize(data),
            "floor: process_vm_readv");
    Way::Step(in.read);
  }

  Way& out;
  Way& in;
  pid_t peer;
};

}  // namespace

double TimeCacheLine(const Plan& plan) { return TimeShared<LineEnd>(plan); }
double TimeRing(const Plan& plan) { return TimeShared<RingEnd>(plan); }
double TimeReadv(const Plan& plan) { return TimeShared<ReadvEnd>(plan); }

}  // namespace floor_bench
