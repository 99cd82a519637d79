#pragma once

#include <map>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "core/memory/gpu.h"
#include "core/memory/ipc_guard.h"

namespace towline::core {

// Where the buffers of one operation or region lie, and which streams it waits for.
class GpuBuffers {
 public:
  struct Stream {
    Gpu* gpu;
    void* handle;
  };

  // Fails if the driver does. `pieces` is a range of spans. The other two are the caller's options.
  template <typename Pieces>
  static Result<GpuBuffers> Classify(GpuDriver& driver, Pieces&& pieces, MemoryKind kind,
                                     void* stream) {
    GpuBuffers buffers;
    for (const Bytes piece : pieces) {
      if (kind == MemoryKind::kHost || buffers.all_on_ != nullptr) break;
      if (Status status = buffers.Add(driver, piece, kind); !status.ok()) return status;
    }
    if (Status status = buffers.ChooseStreams(driver, stream); !status.ok()) return status;
    return buffers;
  }

  // If so, it is an ordinary operation on host memory.
  bool is_plain() const { return !has_gpu_memory() && streams_.empty(); }
  bool has_gpu_memory() const { return all_on_ != nullptr || !allocations_.empty(); }
  std::span<const Stream> streams() const { return streams_; }

  // Unless it is_plain.
  Gpu& any_gpu() const {
    if (all_on_ != nullptr) return *all_on_;
    return allocations_.empty() ? *streams_.front().gpu : *allocations_.begin()->second.gpu;
  }
  // For an address within the buffers. Null for host memory.
  Gpu* GpuOf(const std::byte* address) const;

  // `run` must be on a GPU. Fails if its allocation cannot be shared.
  Result<IpcReference> Export(Bytes run, IpcKey key) const;

 private:
  Status Add(GpuDriver& driver, Bytes piece, MemoryKind kind);
  Status ChooseStreams(GpuDriver& driver, void* stream);

  Gpu* all_on_ = nullptr;
  std::map<const std::byte*, GpuDriver::Allocation> allocations_;  // By their end.
  absl::InlinedVector<Stream, 1> streams_;
  mutable IpcHandle exported_;  // The latest, since pieces come in runs.
  mutable std::uint64_t exports_ = 0;
  mutable std::uint64_t exported_bytes_ = 0;
};

}  // namespace towline::core
