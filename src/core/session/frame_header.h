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

}  // namespace towline::core
