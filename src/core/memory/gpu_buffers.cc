#include "core/memory/gpu_buffers.h"

#include <algorithm>

namespace towline::core {

Status GpuBuffers::Add(GpuDriver& driver, Bytes piece, MemoryKind kind) {
  if (piece.empty() || GpuOf(piece.data()) != nullptr) return {};
  if (kind == MemoryKind::kCuda) {
    const Result<Gpu*> current = driver.Current();
    all_on_ = *current;
    if (!current.ok() || all_on_ != nullptr) return current.status();
  }
  const Result<GpuDriver::Allocation> found = driver.Locate(piece.data());
  if (found->gpu == nullptr) return found.status();
  // Memory that is mapped in parts may pass the end of its first.
  const std::byte* end =
      std::max(std::to_address(found->bytes.end()), std::to_address(piece.end()));
  allocations_.emplace(end, *found);
  return {};
}

Status GpuBuffers::ChooseStreams(GpuDriver& driver, void* stream) {
  if (stream == kNoStream) return {};
  if (stream != nullptr) {
    const Result<Gpu*> gpu = driver.OfStream(stream);
    if (gpu.ok()) streams_.push_back({*gpu, stream});
    return gpu.status();
  }
  if (all_on_ != nullptr) streams_.push_back({all_on_, nullptr});
  for (const auto& [end, allocation] : allocations_) {
    if (std::ranges::count(streams_, allocation.gpu, &Stream::gpu) != 0) continue;
    streams_.push_back({allocation.gpu, nullptr});
  }
  return {};
}

Gpu* GpuBuffers::GpuOf(const std::byte* address) const {
  if (all_on_ != nullptr) return all_on_;
  const auto next = allocations_.upper_bound(address);
  const bool inside = next != allocations_.end() && next->second.bytes.data() <= address;
  return inside ? next->second.gpu : nullptr;
}

Result<IpcReference> GpuBuffers::Export(Bytes run, IpcKey key) const {
  const auto offset = [&] {
    return reinterpret_cast<std::uintptr_t>(run.data()) - exported_.address;
  };
  if (offset() >= exported_.size) {
    // Mapping an allocation costs the peer far more than staging a small one does.
    constexpr std::uint64_t kFreeExports = 16;
    constexpr std::uint64_t kLeastMeanBytes = std::uint64_t{256} << 10;
    if (exports_ >= kFreeExports && exported_bytes_ / exports_ < kLeastMeanBytes) {
      return Status(Code::kUnavailable, "it lies in many small allocations");
    }
    Result<IpcHandle> handle = GpuOf(run.data())->Export(run.data());
    if (!handle.ok()) return handle.status();
    exported_ = *handle;
    ++exports_;
    exported_bytes_ += exported_.size;
  }
  if (run.size() <= exported_.size - offset()) return IpcReference{exported_, offset(), key};
  return Status(Code::kInvalidArgument, "the buffer passes the end of its allocation");
}

}  // namespace towline::core
