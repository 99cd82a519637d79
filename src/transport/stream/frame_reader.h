#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <span>

#include "core/lane/lane.h"
#include "transport/stream/framing.h"

namespace towline::stream {

// Where one read puts what is not bound for a known buffer. Nothing stays in it between reads, so
// all lanes of a worker share one.
struct ReadSpace {
  std::array<iovec, 256> vectors;
  std::array<std::byte, std::size_t{64} << 10> bytes;
};

// Turns a byte stream into frames. It does no I/O: Plan says where to read to, and Consume is told
// how much came. The rest of a payload that has begun goes straight to its destination.
class FrameReader {
 public:
  struct ReadPlan {
    std::span<const iovec> vectors;
    std::size_t direct = 0;  // The leading bytes, which go to the payload's destination.
    std::size_t total = 0;
  };

  ReadPlan Plan(ReadSpace& space) const;

  // Calls `events`, which is read afresh each time, and stops if it becomes null. Returns false if
  // the stream is not made of frames.
  [[nodiscard]] bool Consume(const ReadPlan& plan, std::size_t size, ReadSpace& space,
                             core::LaneEvents* const& events);

  // Like Consume, for bytes that arrived in memory of the transport's own. It may overwrite the
  // kMaxPreamble bytes in front of them.
  [[nodiscard]] bool Feed(MutableBytes input, core::LaneEvents* const& events);

  // As Lane::Redirect.
  std::size_t Redirect(core::Scatter replacement);

 private:
  bool Parse(Bytes input, core::LaneEvents* const& events);

  core::Scatter destination_;
  std::size_t payload_size_ = 0;
  std::size_t payload_missing_ = 0;
  std::size_t previous_payload_size_ = 0;
  // A preamble that a read has cut in two.
  std::array<std::byte, kMaxPreamble> stash_{};
  std::size_t stashed_ = 0;
};

}  // namespace towline::stream
