#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>

#include "core/lane/lane.h"
#include "transport/stream/framing.h"
#include "transport/stream/partial_payload.h"

namespace towline::stream {

// Where one read puts what is not bound for a known buffer. Nothing stays in it between reads, so
// all lanes of a worker share one.
struct ReadSpace {
  std::array<iovec, 256> vectors;
  std::array<std::byte, std::size_t{64} << 10> bytes;
};

// Turns a byte stream into frames. It does no I/O: Plan says where to read to, and OnRead is told
// how much came. The rest of a payload that has begun goes straight to its destination.
class FrameReader {
 public:
  struct ReadPlan {
    std::span<const iovec> vectors;
    std::size_t direct = 0;  // The leading bytes, which go to the payload's destination.
    std::size_t total = 0;
  };

  ReadPlan Plan(ReadSpace& space) const;

  // Calls `events` until all is consumed. That pointer is read afresh each time, and the rest is
  // dropped if it becomes null. Returns false if the stream is not made of frames.
  [[nodiscard]] bool OnRead(const ReadPlan& plan, std::size_t size, ReadSpace& space,
                            core::LaneEvents* const& events);

  // Like OnRead, for bytes that arrived in memory of the transport's own. It may overwrite the
  // kMaxPreamble bytes in front of them.
  [[nodiscard]] bool Feed(MutableBytes input, core::LaneEvents* const& events) {
    if (stashed_ != 0 || payload_.missing() != 0) [[unlikely]] {
      input = Resume(input, events);
    }
    for (input_ = input; !input_.empty();) {
      const std::size_t before = input_.size();
      if (events == nullptr) break;
      events->OnReadable();
      if (input_.size() == before) return Stash();
    }
    return true;
  }

  bool between_frames() const { return stashed_ == 0 && payload_.missing() == 0; }

  // As those of Lane.
  core::Frame Peek() {
    if (input_.size() < sizeof(Prefix)) return {};
    const auto prefix = core::Load<Prefix>(input_.data());
    if (!IsValid(prefix) || input_.size() < PreambleSize(prefix)) return {};
    const Bytes rest = input_.subspan(PreambleSize(prefix));
    const std::size_t size = PayloadSize(prefix);
    previous_payload_size_ = std::exchange(payload_size_, size);
    frame_size_ = PreambleSize(prefix) + size;
    return {.header = input_.subspan(sizeof(Prefix), HeaderSize(prefix)),
            .data = rest.first(std::min(size, rest.size())),
            .payload_size = size};
  }
  void Consume() {
    if (frame_size_ <= input_.size()) [[likely]] {
      input_ = input_.subspan(frame_size_);
    } else {
      payload_.Begin(payload_size_, frame_size_ - std::exchange(input_, {}).size());
    }
  }
  std::size_t Redirect(core::Scatter destination) { return payload_.Redirect(destination); }

 private:
  MutableBytes Resume(MutableBytes input, core::LaneEvents* const& events);
  bool Stash();

  Bytes input_;  // What Feed has been given, and is not consumed yet.
  // Of the latest frame to be shown.
  std::size_t frame_size_ = 0;
  std::size_t payload_size_ = 0;
  std::size_t previous_payload_size_ = 0;
  PartialPayload payload_;
  // A preamble that a read has cut in two.
  std::array<std::byte, kMaxPreamble> stash_{};
  std::size_t stashed_ = 0;
};

}  // namespace towline::stream
