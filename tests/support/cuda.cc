#include "support/cuda.h"

#include <dlfcn.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "support/failing_allocations.h"

namespace towline::test::cuda {
namespace {

using towline::cuda::AsDevicePointer;

struct Own {
  std::recursive_mutex mutex;
  std::map<int, std::pair<CUcontext, CUstream>> gpus;
  std::map<const std::byte*, std::pair<std::size_t, int>>
      allocations;  // With the size and the GPU.
};

Own& Ours() {
  static auto& own = *new Own;
  return own;
}

std::atomic<bool> in_use = false;  // NOLINT(*-non-const-global-variables)

std::pair<CUcontext, CUstream> Open(int gpu) {
  const SpareAllocations harness;
  const std::lock_guard lock(Ours().mutex);
  auto& [context, stream] = Ours().gpus[gpu];
  if (context != nullptr) return {context, stream};
  TOWLINE_CUDA(cuInit, 0);
  TOWLINE_CUDA(cuDevicePrimaryCtxRetain, &context, gpu);
  TOWLINE_CUDA(cuCtxPushCurrent, context);
  TOWLINE_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  TOWLINE_CUDA(cuCtxPopCurrent, &context);
  in_use = true;
  return {context, stream};
}

// -1 for host memory.
int GpuOf(const void* address) {
  if (!in_use) return -1;
  const std::lock_guard lock(Ours().mutex);
  const auto next = Ours().allocations.upper_bound(static_cast<const std::byte*>(address));
  if (next == Ours().allocations.begin()) return -1;
  const auto& [start, facts] = *std::prev(next);
  return address < start + facts.first ? facts.second : -1;
}

}  // namespace

bool IsReal() { return std::getenv("TOWLINE_TEST_REAL_CUDA") != nullptr; }  // NOLINT(*-mt-unsafe)
bool InUse() { return in_use; }

void* Find(const char* name) {
  static void* const library = [] {
    const auto build = std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
    return dlopen(IsReal() ? "libcuda.so.1" : (build / "cuda_model/libcuda.so.1").c_str(),
                  RTLD_NOW);
  }();
  void* const function = library == nullptr ? nullptr : dlsym(library, name);
  if (function == nullptr) throw std::runtime_error(std::string("no libcuda.so.1 has ") + name);
  return function;
}

void Check(const char* call, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(call) + " returned " + std::to_string(result));
}

Context::Context(int gpu) { TOWLINE_CUDA(cuCtxPushCurrent, Open(gpu).first); }

Context::~Context() {
  CUcontext popped = nullptr;
  TOWLINE_CUDA_FUNCTION(cuCtxPopCurrent)(&popped);
}

int CountGpus() {
  Open(0);
  int count = 0;
  TOWLINE_CUDA(cuDeviceGetCount, &count);
  return count;
}

void Reset(int gpu) {
  const std::lock_guard lock(Ours().mutex);
  TOWLINE_CUDA(cuDevicePrimaryCtxReset, gpu);
  Ours().gpus.erase(gpu);
  std::erase_if(Ours().allocations,
                [gpu](const auto& entry) { return entry.second.second == gpu; });
}

void Free::operator()(std::byte* memory) const {
  const int gpu = GpuOf(memory);
  if (gpu < 0) return;  // It has gone in a reset.
  const Context context(gpu);
  TOWLINE_CUDA_FUNCTION(cuMemFree)(AsDevicePointer(memory));
  const std::lock_guard lock(Ours().mutex);
  Ours().allocations.erase(memory);
}

Memory Allocate(std::size_t size, int gpu, bool pooled) {
  const Context context(gpu);
  CUdeviceptr pointer = 0;
  pooled ? TOWLINE_CUDA(cuMemAllocAsync, &pointer, size, Open(gpu).second)
         : TOWLINE_CUDA(cuMemAlloc, &pointer, size);
  TOWLINE_CUDA(cuStreamSynchronize, Open(gpu).second);
  Memory memory(const_cast<std::byte*>(towline::cuda::AsAddress(pointer)));
  const std::lock_guard lock(Ours().mutex);
  Ours().allocations[memory.get()] = {size, gpu};
  return memory;
}

bool IsOnGpu(const void* address) { return GpuOf(address) >= 0; }

void Copy(void* to, const void* from, std::size_t size) {
  const int gpu = std::max(GpuOf(to), GpuOf(from));
  const Context context(gpu);
  TOWLINE_CUDA(cuMemcpyAsync, AsDevicePointer(to), AsDevicePointer(from), size, Open(gpu).second);
  TOWLINE_CUDA(cuStreamSynchronize, Open(gpu).second);
}

void Fill(MutableBytes memory, std::byte value) {
  const int gpu = GpuOf(memory.data());
  const Context context(gpu);
  TOWLINE_CUDA(cuMemsetD8Async, AsDevicePointer(memory.data()),
               std::to_integer<unsigned char>(value), memory.size(), Open(gpu).second);
  TOWLINE_CUDA(cuStreamSynchronize, Open(gpu).second);
}

HeldStream::HeldStream(Which which) {
  const Context context;
  if (which == Which::kNew) TOWLINE_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  const auto hold = [](CUstream, CUresult, void* released) {
    while (!*static_cast<std::atomic<bool>*>(released))
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  };
  TOWLINE_CUDA(cuStreamAddCallback, stream_, hold, &released_, 0);
}

HeldStream::~HeldStream() {  // NOLINT(*-exception-escape): the test has then failed anyway.
  Release();
  const Context context;
  TOWLINE_CUDA_FUNCTION(cuStreamSynchronize)(stream_);
  if (stream_ != nullptr) TOWLINE_CUDA_FUNCTION(cuStreamDestroy)(stream_);
}

void HeldStream::Fill(MutableBytes memory, std::byte value) const {
  const Context context;
  TOWLINE_CUDA(cuMemsetD8Async, AsDevicePointer(memory.data()),
               std::to_integer<unsigned char>(value), memory.size(), stream_);
}

std::int64_t Count(const char* what) { return TOWLINE_CUDA_FUNCTION(cuda_model_count)(what); }

}  // namespace towline::test::cuda
