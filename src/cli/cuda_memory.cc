#include "cli/cuda_memory.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace towline::cli::cuda {
namespace {

void* library = nullptr;  // NOLINT(*-non-const-global-variables)

// The driver's few calls take only integers and pointers, and so need no header.
template <typename... Args>
int Call(const char* name, Args... args) {
  return reinterpret_cast<int (*)(Args...)>(dlsym(library, name))(args...);
}

template <typename... Args>
void Check(const char* name, Args... args) {
  const int result = Call(name, args...);
  if (result == 0) return;
  const char* error = nullptr;
  Call("cuGetErrorName", result, &error);
  throw std::runtime_error(std::string(name) + " failed with " +
                           (error != nullptr ? error : std::to_string(result)));
}

}  // namespace

Status Start() try {
  if (!SupportsCuda()) throw std::runtime_error("Towline was built without cuda.h");
  library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());  // NOLINT(*-mt-unsafe)
  void* context = nullptr;
  Check("cuInit", 0U);
  Check("cuDevicePrimaryCtxRetain", &context, 0);
  Check("cuCtxPushCurrent_v2", context);
  return {};
} catch (const std::runtime_error& error) {
  return {Code::kUnavailable, std::string("cannot use CUDA: ") + error.what()};
}

void Free::operator()(std::byte* memory) const { Call("cuMemFree_v2", memory); }

Memory Allocate(std::size_t size) {
  std::byte* memory = nullptr;
  Check("cuMemAlloc_v2", &memory, std::max<std::size_t>(size, 1));
  return Memory(memory);
}

void StartCopy(MutableBytes to, Bytes from) {
  if (!from.empty()) Check("cuMemcpyAsync", to.data(), from.data(), from.size(), nullptr);
}

void Synchronize() { Check("cuStreamSynchronize", nullptr); }

}  // namespace towline::cli::cuda
