// Scattered buffers, seen as one run of bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "core/base/block_pool.h"
#include "core/base/copy.h"
#include "towline/types.h"

namespace towline::core {

// A position in a list of buffers, and a length. Cheap to copy. It refers to the list, except for
// the piece that it stands in, so a cursor over one buffer needs no list at all.
template <typename Piece>
class Cursor {
 public:
  Cursor() = default;
  explicit Cursor(Piece only) : current_(only), size_(only.size()) {}
  // `size` is the total length of `pieces`.
  Cursor(std::span<const Piece> pieces, std::size_t size) : next_(pieces.data()), size_(size) {}

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // Whether the next `bytes` lie side by side at data().
  bool HasRun(std::size_t bytes) const { return bytes <= size_ && bytes <= current_.size(); }
  auto* data() const { return current_.data(); }

  // Steps over the next contiguous run, of at most `limit` bytes. The cursor must not be empty.
  Piece Next(std::size_t limit = SIZE_MAX) {
    while (current_.empty()) current_ = *next_++;
    const Piece run = current_.first(std::min({current_.size(), size_, limit}));
    current_ = current_.subspan(run.size());
    size_ -= run.size();
    return run;
  }

  // Steps over `bytes`, or all that is left.
  void Skip(std::size_t bytes) {
    while (bytes != 0 && !empty()) bytes -= Next(bytes).size();
  }

  // The first `bytes`, or all that is left.
  Cursor First(std::size_t bytes) const {
    Cursor head = *this;
    head.size_ = std::min(size_, bytes);
    return head;
  }

  Cursor Take(std::size_t bytes) {
    const Cursor head = First(bytes);
    Skip(bytes);
    return head;
  }

 private:
  Piece current_;
  const Piece* next_ = nullptr;
  std::size_t size_ = 0;
};

using Gather = Cursor<Bytes>;
using Scatter = Cursor<MutableBytes>;

// Copies what fits, and steps `to` over it.
inline void Fill(Scatter& to, Bytes from) {
  while (!from.empty() && !to.empty()) {
    const MutableBytes run = to.Next(from.size());
    CopyLong(run.data(), from.first(run.size()));
    from = from.subspan(run.size());
  }
}

// Copies out all of `from`, and returns the end of the copy.
template <typename Piece>
std::byte* Flatten(Cursor<Piece> from, std::byte* to) {
  while (!from.empty()) {
    const Piece run = from.Next();
    CopyLong(to, run);
    to += run.size();
  }
  return to;
}

// An operation's own copy of the caller's list of buffers.
template <typename Piece>
class BufferList {
 public:
  BufferList() = default;
  BufferList(BlockPool&, Piece only) : all_(only) {}
  BufferList(BlockPool& pool, std::span<const Piece> pieces) {
    if (pieces.size() == 1) {
      all_ = Cursor<Piece>(pieces.front());
    } else {
      PooledArray<Piece> copy(pool, pieces.size());
      std::ranges::copy(pieces, copy.span().begin());
      *this = BufferList(std::move(copy));
    }
  }
  explicit BufferList(PooledArray<Piece> pieces) : pieces_(std::move(pieces)) {
    std::size_t size = 0;
    for (const Piece piece : pieces_.span()) size += piece.size();
    all_ = Cursor<Piece>(pieces_.span(), size);
  }

  BufferList(BufferList&&) noexcept = default;
  BufferList& operator=(BufferList&&) noexcept = default;
  [[gnu::always_inline]] ~BufferList() = default;

  const Cursor<Piece>& all() const { return all_; }
  std::size_t count() const { return std::max<std::size_t>(pieces_.span().size(), 1); }

 private:
  PooledArray<Piece> pieces_;
  Cursor<Piece> all_;
};

}  // namespace towline::core
