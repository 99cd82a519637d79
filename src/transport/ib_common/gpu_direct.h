#pragma once

#include <map>

#include "core/base/log.h"
#include "core/memory/gpu.h"
#include "transport/ib_common/device.h"

namespace towline::ib {

// Registers a GPU's memory with one port: through the kernel's peer-memory module, or as a dma-buf.
class GpuDirect {
 public:
  // What a message's read window takes, if it needs a registration of its own. Two are open at a
  // time, so that one is registered while the other is read.
  static constexpr std::size_t kWindowBytes = std::size_t{8} << 20;

  struct Registered {
    MrPtr registration;
    unsigned flags = 0;  // A dma-buf takes no memory windows.
  };

  // `first` is that of the worker's first port, or null for that port itself.
  GpuDirect(const Device& device, const core::Log& log, GpuDirect* first)
      : device_(device), log_(log), first_(first) {}

  // Fails on a port that is further from the GPU than the first. Across the root complex a NIC
  // reaches it slowly or not at all, so such a port takes only what has been staged.
  Result<Registered> Register(MutableBytes memory, core::Gpu& gpu, std::uint64_t address,
                              unsigned flags);
  // For one operation.
  bool IsWorthRegistering(Bytes memory, core::Gpu& gpu);

 private:
  struct Known {
    int distance;
    bool has_worked = false;
    int to_skip = 0;  // After a failure, so many buffers are staged without a try.
  };

  Known& Of(core::Gpu& gpu);
  bool IsNear(core::Gpu& gpu) {
    return first_ == nullptr || Of(gpu).distance <= first_->Of(gpu).distance;
  }
  Result<MrPtr> RegisterDmaBuf(MutableBytes memory, core::Gpu& gpu, std::uint64_t address,
                               unsigned flags) const;

  const Device& device_;
  const core::Log& log_;
  GpuDirect* const first_;
  std::map<core::Gpu*, Known> gpus_;
};

}  // namespace towline::ib
