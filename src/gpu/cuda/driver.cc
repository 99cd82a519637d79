#include "gpu/cuda/driver.h"

#include <map>

#include "gpu/cuda/context.h"
#include "gpu/cuda/library.h"

namespace towline::cuda {
namespace {

class Driver final : public core::GpuDriver {
 public:
  explicit Driver(core::LibraryHandle library)
      : library_(std::make_shared<Library>(std::move(library))) {}
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() override {
    contexts_.clear();
    for (const auto& entry : retained_) {
      blocking_.Post(
          [&cuda = cuda_, device = entry.first] { cuda.cuDevicePrimaryCtxRelease(device); });
    }
  }

  // A stub that programs link against has this too, and fails it.
  bool initialized() override {
    CUcontext context = nullptr;
    return cuda_.cuCtxGetCurrent != nullptr && cuda_.cuCtxGetCurrent(&context) == CUDA_SUCCESS;
  }

  Result<Allocation> Locate(const std::byte* address) override {
    Pointer pointer = Pointer::Of(cuda_, address);
    // As in a forked child, where only host memory is left to use.
    if (pointer.result == CUDA_ERROR_NOT_INITIALIZED ||
        pointer.result == CUDA_ERROR_DEINITIALIZED) {
      return Allocation();
    }
    if (pointer.result != CUDA_SUCCESS) return cuda_.ToStatus(pointer.result, "look up a buffer");
    if (pointer.memory_type != CU_MEMORYTYPE_DEVICE) return Allocation();
    const Result<core::Gpu*> gpu =
        pointer.context != nullptr ? Find(pointer.context) : FindPrimary(pointer.device);
    if (!gpu.ok()) return gpu.status();
    return Allocation{*gpu, {AsAddress(pointer.start), pointer.size}};
  }

  Result<core::Gpu*> Current() override {
    CUcontext context = nullptr;
    cuda_.cuCtxGetCurrent(&context);
    return context == nullptr ? nullptr : Find(context);
  }

  Result<core::Gpu*> OfStream(void* stream) override {
    CUcontext context = nullptr;
    const CUresult result = cuda_.cuStreamGetCtx(static_cast<CUstream>(stream), &context);
    return result == CUDA_SUCCESS ? Find(context) : cuda_.ToStatus(result, "use that stream");
  }

 private:
  // By its id, since a context that is reset keeps its handle and loses our streams.
  Result<core::Gpu*> Find(CUcontext handle) {
    if (Status status = cuda_.Check(); !status.ok()) return status;
    ContextHandle::Id id = 0;
    if (const CUresult result = cuda_.cuCtxGetId(handle, &id); result != CUDA_SUCCESS) {
      return cuda_.ToStatus(result, "use a CUDA context");
    }
    return &contexts_.try_emplace(id, ContextHandle{cuda_, handle, id}, blocking_).first->second;
  }

  Result<core::Gpu*> FindPrimary(int ordinal) {
    CUdevice device = 0;
    CUresult result = cuda_.cuDeviceGet(&device, ordinal);
    CUcontext& primary = retained_[device];
    if (result == CUDA_SUCCESS && primary == nullptr) {
      result = cuda_.cuDevicePrimaryCtxRetain(&primary, device);
    }
    if (result == CUDA_SUCCESS) return Find(primary);
    if (primary == nullptr) retained_.erase(device);
    return cuda_.ToStatus(result, "use a GPU");
  }

  const std::shared_ptr<const Library> library_;
  const Library& cuda_ = *library_;
  BlockingCalls blocking_{library_};
  std::map<ContextHandle::Id, Context> contexts_;
  std::map<CUdevice, CUcontext> retained_;
};

}  // namespace

std::unique_ptr<core::GpuDriver> FindDriver() {
  core::LibraryHandle library = core::FindLoadedLibrary("libcuda.so");
  return library == nullptr ? nullptr : std::make_unique<Driver>(std::move(library));
}

}  // namespace towline::cuda
