#pragma once

#include <chrono>
#include <thread>

#include "gpu/cuda/library.h"

namespace towline::cuda {

// Names one of the application's CUDA contexts. One that is reset keeps its handle, and not its id.
struct ContextHandle {
  using Id = unsigned long long;  // NOLINT(google-runtime-int)

  // Makes it current for `calls`, which return a CUresult, and leaves the thread as it was.
  template <typename Calls>
  CUresult Within(Calls calls) const {
    Id now = 0;
    if (const CUresult result = cuda.cuCtxGetId(handle, &now); result != CUDA_SUCCESS)
      return result;
    if (now != id) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    if (const CUresult result = cuda.cuCtxPushCurrent(handle); result != CUDA_SUCCESS)
      return result;
    // Otherwise even a query of ours would spoil a graph that the application is capturing.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = calls();
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    cuda.cuCtxPopCurrent(&popped);
    return result;
  }

  // For BlockingCalls. While such a call waits, the driver lets no thread start a copy or a kernel.
  // So this first waits for the default stream to be idle. There is no asking about all streams:
  // that would spoil a graph that is being captured.
  template <typename Calls>
  void WithinOnceIdle(Calls calls) const {
    const auto query = [this] {
      CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
      cuda.cuStreamIsCapturing(nullptr, &capture);
      return capture == CU_STREAM_CAPTURE_STATUS_NONE ? cuda.cuStreamQuery(nullptr)
                                                      : CUDA_ERROR_NOT_READY;
    };
    while (Within(query) == CUDA_ERROR_NOT_READY) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    Within(calls);
  }

  const Library& cuda;
  CUcontext handle;
  Id id;
};

}  // namespace towline::cuda
