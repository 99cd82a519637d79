// Buffers that lie where the Testbed says. A test that is written in this namespace takes them in
// place of the usual ones, and so also runs on GPU memory.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "support/buffers.h"

namespace towline::test::placed {

enum class Placement : std::uint8_t {
  kHost,
  kGpu,
  kVaried,  // By turns on the host, on each GPU, and in memory that IPC cannot share.
};
void SetPlacement(Placement placement);
Placement placement();

// Only the functions of buffers.h, and those below, may touch its bytes.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size);  // Of zeros.
  explicit Buffer(Bytes contents);
  Buffer(const Buffer& other) : Buffer(Bytes(other.begin(), other.end())) {}
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(const Buffer& other) { return *this = Buffer(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    memory_ = std::move(other.memory_);
    bytes_ = std::exchange(other.bytes_, {});
    return *this;
  }
  ~Buffer() = default;

  std::size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  std::byte* data() { return bytes_.data(); }
  std::byte* begin() { return data(); }
  std::byte* end() { return data() + size(); }
  const std::byte* data() const { return bytes_.data(); }
  const std::byte* begin() const { return data(); }
  const std::byte* end() const { return data() + size(); }

 private:
  void Allocate(std::size_t size);

  std::shared_ptr<void> memory_;
  MutableBytes bytes_;
};

inline Buffer Pattern(std::size_t size, std::uint64_t salt = 0) {
  return Buffer(Bytes(test::Pattern(size, salt)));
}
Buffer Poison(std::size_t size);
std::string TextOf(Bytes bytes);
std::byte FirstOf(Bytes bytes);

}  // namespace towline::test::placed
