// Writing and reading one frame, in a lane's own memory.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>

#include "core/base/wire.h"
#include "core/lane/lane.h"

namespace towline::core {

// The header of a frame, as a value that can write itself straight into a lane.
template <typename Header>
concept FrameHeader = requires(const Header header, std::byte* to) {
  { header.encoded_size() } -> std::same_as<std::size_t>;
  header.EncodeTo(to);
};

// The bytes of a header, for where they are needed outside a lane.
class EncodedHeader {
 public:
  template <FrameHeader Header>
  explicit EncodedHeader(const Header& header) : size_(header.encoded_size()) {
    header.EncodeTo(bytes_.data());
  }

  Bytes bytes() const { return {bytes_.data(), size_}; }

 private:
  std::array<std::byte, kMaxFrameHeader> bytes_;
  std::size_t size_;
};

// Copies a frame into a lane, as far as Lane::ReserveFrame allows. Returns false if that is busy.
inline bool WriteFrame(Lane& lane, FrameClass frame_class, Bytes header, Bytes payload = {}) {
  const FrameSpace space = lane.ReserveFrame(header.size(), payload.size(), frame_class);
  if (!space) return false;
  Copy(space.payload, payload);
  Copy(space.header, header);
  lane.CommitFrame();
  return true;
}

// Moves the payload of the frame that `source` shows to `destination`, as far as it fits. Returns
// false if the rest has yet to arrive, which OnPayloadEnd will report.
inline bool ReadFrame(FrameSource& source, const Frame& frame, Scatter destination) {
  Scatter rest = destination;
  Fill(rest, frame.data);
  source.ConsumeFrame();
  if (!frame.whole()) source.Redirect(destination);
  return frame.whole();
}

}  // namespace towline::core
