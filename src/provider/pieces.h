// The buffers of one call, as Towline takes them.
#pragma once

#include <rdma/fi_atomic.h>

#include <algorithm>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "provider/info.h"
#include "provider/memory_region.h"

namespace towline::provider {

inline bool HasMemory(const iovec& piece) {
  return piece.iov_base != nullptr || piece.iov_len == 0;
}
inline bool HasMemory(const fi_ioc& piece) { return piece.addr != nullptr || piece.count == 0; }

// The same as libfabric gives them: iovec or fi_ioc.
template <typename Buffer>
struct BufferList {
  bool valid() const {
    return count <= kIovLimit && (buffers != nullptr || count == 0) &&
           std::ranges::all_of(std::span(buffers, count),
                               [](const Buffer& piece) { return HasMemory(piece); });
  }

  const Buffer* buffers = nullptr;
  void** descriptors = nullptr;
  std::size_t count = 0;
};

template <typename Span>
struct Pieces {
  Pieces() = default;
  // Descriptors count only with FI_HMEM among the `capabilities`.
  Pieces(const BufferList<iovec>& given, std::uint64_t capabilities) {
    for (const iovec& piece : std::span(given.buffers, given.count)) {
      Add({static_cast<std::byte*>(piece.iov_base), piece.iov_len});
    }
    if ((capabilities & FI_HMEM) != 0) Describe(given);
  }
  Pieces(const BufferList<fi_ioc>& given, std::uint64_t capabilities, std::size_t element_size) {
    for (const fi_ioc& piece : std::span(given.buffers, given.count)) {
      // A count that would overflow stays too large for any atomic.
      Add({static_cast<std::byte*>(piece.addr),
           std::min(piece.count, kMaxAtomicBytes + 1) * element_size});
    }
    if ((capabilities & FI_HMEM) != 0) Describe(given);
  }

  void Clear() {
    list.clear();
    size = 0;
    memory = MemoryKind::kHost;
  }
  void Add(Span piece) {
    list.push_back(piece);
    size += piece.size();
  }
  // For host memory.
  void AppendTo(auto& bytes) const {
    for (const Span piece : list) bytes.insert(bytes.end(), piece.begin(), piece.end());
  }
  // Calls `start` with the one piece, which is quicker, or else with the list.
  Request Use(auto start) const { return list.size() == 1 ? start(list[0]) : start(list); }

  absl::InlinedVector<Span, 4> list;
  std::size_t size = 0;
  MemoryKind memory = MemoryKind::kHost;

 private:
  void Describe(const auto& given) {
    if (given.descriptors == nullptr) return;
    for (const void* descriptor : std::span(given.descriptors, given.count)) {
      if (descriptor != nullptr && static_cast<const MemoryRegion*>(descriptor)->on_device()) {
        memory = MemoryKind::kDetect;
      }
    }
  }
};

}  // namespace towline::provider
