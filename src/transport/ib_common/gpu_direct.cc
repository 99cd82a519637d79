#include "transport/ib_common/gpu_direct.h"

#include <cerrno>

#include "core/base/format.h"
#include "towline/units.h"

namespace towline::ib {
namespace {

// A registration takes the driver about as long as staging this takes the bus.
constexpr std::size_t kLeastBytesToRegister = std::size_t{4} << 20;
constexpr int kSkippedAfterFailure = 256;

}  // namespace

GpuDirect::Known& GpuDirect::Of(core::Gpu& gpu) {
  const auto found = gpus_.find(&gpu);
  if (found != gpus_.end()) return found->second;
  const int distance = Locality::Of(device_.port().locality.path, gpu.pci_address()).gpu_distance;
  return gpus_.emplace(&gpu, Known{distance}).first->second;
}

bool GpuDirect::IsWorthRegistering(Bytes memory, core::Gpu& gpu) {
  if (memory.size() < kLeastBytesToRegister || !IsNear(gpu)) return false;
  int& to_skip = Of(gpu).to_skip;
  return std::exchange(to_skip, std::max(to_skip - 1, 0)) == 0;
}

Result<GpuDirect::Registered> GpuDirect::Register(MutableBytes memory, core::Gpu& gpu,
                                                  std::uint64_t address, unsigned flags) {
  if (!IsNear(gpu)) {
    return Status(Code::kUnavailable,
                  "it is further from GPU " + gpu.pci_address() + " than the first port");
  }
  Known& known = Of(gpu);
  gpu.PrepareForRdma(memory);
  // Without the module this fails at once, as for any address that is not mapped.
  Registered made{MrPtr(Verbs().ibv_reg_mr_iova2(device_.domain(), memory.data(), memory.size(),
                                                 address, flags)),
                  flags};
  const char* way = "the peer-memory module";
  if (made.registration == nullptr) {
    way = "dma-buf";
    made.flags &= ~unsigned{IBV_ACCESS_MW_BIND};
    Result<MrPtr> by_dma_buf = RegisterDmaBuf(memory, gpu, address, made.flags);
    if (!by_dma_buf.ok()) {
      known.to_skip = kSkippedAfterFailure;
      const Status failure(
          Code::kUnavailable,
          core::Formatted(
              "%s reaches GPU %s neither by the module nvidia-peermem nor by dma-buf: %s",
              device_.port().name(), gpu.pci_address(), by_dma_buf.status().message()),
          by_dma_buf.status().system_error());
      log_(LogLevel::kInfo, "op=register leaves GPU memory to be staged: %s", failure.ToString());
      return failure;
    }
    made.registration = *std::move(by_dma_buf);
  }
  if (!std::exchange(known.has_worked, true)) {
    log_(LogLevel::kInfo, "op=register opens GPU %s to %s by %s", gpu.pci_address(),
         device_.port().name(), way);
  }
  return made;
}

Result<MrPtr> GpuDirect::RegisterDmaBuf(MutableBytes memory, core::Gpu& gpu, std::uint64_t address,
                                        unsigned flags) const {
  if (Verbs().ibv_reg_dmabuf_mr == nullptr)
    return Status(Code::kUnavailable, "libibverbs is older than 34");
  const Result<core::Gpu::DmaBuf> exported = gpu.ExportDmaBuf(memory);
  if (!exported.ok()) return exported.status();
  MrPtr registration(Verbs().ibv_reg_dmabuf_mr(device_.domain(), exported->offset, memory.size(),
                                               address, exported->fd.get(),
                                               static_cast<int>(flags)));
  if (registration != nullptr) return registration;
  const int error = errno;
  return Status(Code::kUnavailable, "cannot register " + FormatSize(memory.size()), error);
}

}  // namespace towline::ib
