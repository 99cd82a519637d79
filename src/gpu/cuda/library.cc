#include "gpu/cuda/library.h"

#include <array>
#include <new>

#include "core/base/format.h"

namespace towline::cuda {

Status Library::Check() const {
  if (missing_ == nullptr) return {};
  return {Code::kUnavailable,
          core::Formatted("the CUDA driver has no %s; GPU memory needs that of CUDA 12.0 or later",
                          missing_)};
}

// Destructors come here, so a lack of memory costs only the words.
Status Library::ToStatus(CUresult result, std::string_view action) const try {
  if (result == CUDA_SUCCESS) return {};
  const char* name = nullptr;
  const char* meaning = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &meaning);
  if (name == nullptr || meaning == nullptr) {
    return {Code::kDevice,
            core::Formatted("cannot %s: CUDA error %d", action, static_cast<int>(result))};
  }
  return {Code::kDevice, core::Formatted("cannot %s: %s (%s)", action, meaning, name)};
} catch (const std::bad_alloc&) {
  return Status(Code::kDevice);
}

Pointer Pointer::Of(const Library& cuda, const void* address) {
  Pointer pointer;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_CONTEXT,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_BUFFER_ID};
  std::array<void*, attributes.size()> values{
      &pointer.memory_type, static_cast<void*>(&pointer.context),
      &pointer.device,      &pointer.start,
      &pointer.size,        &pointer.serial};
  pointer.result = cuda.cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                               AsDevicePointer(address));
  return pointer;
}

}  // namespace towline::cuda
