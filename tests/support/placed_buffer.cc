#include "support/placed_buffer.h"

#include "support/cuda.h"

namespace towline::test::placed {
namespace {

Placement current = Placement::kHost;  // NOLINT(*-non-const-global-variables)
int turn = 0;                          // NOLINT(*-non-const-global-variables)

}  // namespace

void SetPlacement(Placement placement) {
  current = placement;
  turn = 0;
}

Placement placement() { return current; }

// Seven turns, so that no pair or triple of buffers always meets the same.
void Buffer::Allocate(std::size_t size) {
  if (size == 0) return;
  constexpr std::string_view kTurns = "0h01hp0";
  char where = current == Placement::kGpu ? '0' : 'h';
  if (current == Placement::kVaried)
    where = kTurns[static_cast<std::size_t>(turn++) % kTurns.size()];
  if (where == 'h') {
    memory_ = std::shared_ptr<void>(::operator new(size),
                                    [](void* memory) { ::operator delete(memory); });
  } else {
    memory_ = cuda::Allocate(size, where == '1' ? 1 % cuda::CountGpus() : 0, where == 'p');
  }
  bytes_ = {static_cast<std::byte*>(memory_.get()), size};
}

Buffer::Buffer(std::size_t size) {
  Allocate(size);
  Fill(bytes_, std::byte{0});
}

Buffer::Buffer(Bytes contents) {
  Allocate(contents.size());
  CopyTo(bytes_, contents);
}

Buffer Poison(std::size_t size) {
  Buffer buffer(size);
  FillWithPoison(buffer);
  return buffer;
}

std::string TextOf(Bytes bytes) { return std::string(test::TextOf(OnHost(bytes))); }
std::byte FirstOf(Bytes bytes) { return OnHost(bytes.first(1)).front(); }

}  // namespace towline::test::placed
