// The functions of CUDA's driver API, from the libcuda that the application has loaded.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <string_view>

#include "core/base/library_watch.h"
#include "towline/status.h"

// cuda.h turns many a name into that of its latest version, which is the symbol to look for.
#define TOWLINE_CUDA_SYMBOL(name) #name
// NOLINTBEGIN(*-macro-parentheses): it is a declarator.
#define TOWLINE_CUDA_IMPORT(name) \
  decltype(&::name) name = Find<decltype(::name)>(TOWLINE_CUDA_SYMBOL(name))
// NOLINTEND(*-macro-parentheses)

namespace towline::cuda {

class Library {
  const core::LibraryHandle handle_;
  const char* missing_ = nullptr;

  template <typename Function>
  Function* Find(const char* name) {
    void* const address = dlsym(handle_.get(), name);
    if (address == nullptr) missing_ = name;
    return reinterpret_cast<Function*>(address);
  }

 public:
  explicit Library(core::LibraryHandle handle) : handle_(std::move(handle)) {}

  // Whether it has all of them. If not, it can still tell a GPU's memory from the host's.
  Status Check() const;
  // "cannot ACTION", with the driver's words.
  Status ToStatus(CUresult result, std::string_view action) const;

  TOWLINE_CUDA_IMPORT(cuCtxGetCurrent);
  TOWLINE_CUDA_IMPORT(cuCtxGetDevice);
  TOWLINE_CUDA_IMPORT(cuCtxGetId);
  TOWLINE_CUDA_IMPORT(cuCtxPopCurrent);
  TOWLINE_CUDA_IMPORT(cuCtxPushCurrent);
  TOWLINE_CUDA_IMPORT(cuDeviceGet);
  TOWLINE_CUDA_IMPORT(cuDeviceGetPCIBusId);
  TOWLINE_CUDA_IMPORT(cuDevicePrimaryCtxRelease);
  TOWLINE_CUDA_IMPORT(cuDevicePrimaryCtxRetain);
  TOWLINE_CUDA_IMPORT(cuEventCreate);
  TOWLINE_CUDA_IMPORT(cuEventDestroy);
  TOWLINE_CUDA_IMPORT(cuEventQuery);
  TOWLINE_CUDA_IMPORT(cuEventRecord);
  TOWLINE_CUDA_IMPORT(cuEventSynchronize);
  TOWLINE_CUDA_IMPORT(cuGetErrorName);
  TOWLINE_CUDA_IMPORT(cuGetErrorString);
  TOWLINE_CUDA_IMPORT(cuIpcCloseMemHandle);
  TOWLINE_CUDA_IMPORT(cuIpcGetMemHandle);
  TOWLINE_CUDA_IMPORT(cuIpcOpenMemHandle);
  TOWLINE_CUDA_IMPORT(cuLaunchKernel);
  TOWLINE_CUDA_IMPORT(cuMemGetHandleForAddressRange);
  TOWLINE_CUDA_IMPORT(cuMemHostRegister);
  TOWLINE_CUDA_IMPORT(cuMemHostUnregister);
  TOWLINE_CUDA_IMPORT(cuMemcpyAsync);
  TOWLINE_CUDA_IMPORT(cuModuleGetFunction);
  TOWLINE_CUDA_IMPORT(cuModuleLoadData);
  TOWLINE_CUDA_IMPORT(cuModuleUnload);
  TOWLINE_CUDA_IMPORT(cuPointerGetAttributes);
  TOWLINE_CUDA_IMPORT(cuPointerSetAttribute);
  TOWLINE_CUDA_IMPORT(cuStreamAddCallback);
  TOWLINE_CUDA_IMPORT(cuStreamCreate);
  TOWLINE_CUDA_IMPORT(cuStreamDestroy);
  TOWLINE_CUDA_IMPORT(cuStreamGetCtx);
  TOWLINE_CUDA_IMPORT(cuStreamGetId);
  TOWLINE_CUDA_IMPORT(cuStreamIsCapturing);
  TOWLINE_CUDA_IMPORT(cuStreamQuery);
  TOWLINE_CUDA_IMPORT(cuStreamSynchronize);
  TOWLINE_CUDA_IMPORT(cuStreamWaitEvent);
  TOWLINE_CUDA_IMPORT(cuThreadExchangeStreamCaptureMode);

  // cuMemcpyBatchAsync as CUDA 12.8 has it, since a driver keeps every version. Null before that.
  using CopyBatch = CUresult(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes,
                             std::size_t count, CUmemcpyAttributes* attributes,
                             std::size_t* attributes_from, std::size_t attribute_count,
                             std::size_t* failed, CUstream stream);
  CopyBatch* copy_batch = reinterpret_cast<CopyBatch*>(dlsym(handle_.get(), "cuMemcpyBatchAsync"));
};

// What the driver knows of an address.
struct Pointer {
  static Pointer Of(const Library& cuda, const void* address);

  CUresult result = CUDA_SUCCESS;
  unsigned memory_type = 0;
  CUcontext context = nullptr;  // Null for memory from a pool, or that was mapped by hand.
  int device = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
  unsigned long long serial = 0;  // NOLINT(google-runtime-int)
};

inline CUdeviceptr AsDevicePointer(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address);
}
inline const std::byte* AsAddress(CUdeviceptr pointer) {
  return reinterpret_cast<const std::byte*>(pointer);  // NOLINT(*-int-to-ptr)
}

}  // namespace towline::cuda
