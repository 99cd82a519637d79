// Modules, and the launch of the one kernel that there is.

#include <span>
#include <string_view>

#include "cuda_model/state.h"

struct CUmod_st {
  CUcontext context;
};

namespace towline::cuda_model {

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return Call(__func__, Needs::kContext, [&](Lock& lock) {
    SynchronizeAll(lock, CurrentContext());
    *module = new CUmod_st{CurrentContext()};
    ++Model().counts["modules"];
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return Call(__func__, Needs::kContext, [&](Lock& lock) {
    SynchronizeAll(lock, CurrentContext());
    delete module;
    --Model().counts["modules"];
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Call(__func__, Needs::kContext, [&] {
    if (std::string_view(name) != "copy_pieces") return CUDA_ERROR_NOT_FOUND;
    *function = reinterpret_cast<CUfunction>(module);
    return CUDA_SUCCESS;
  });
}

// NOLINTNEXTLINE(*-non-const-parameter): as cuda.h has it.
CUresult cuLaunchKernel(CUfunction function, unsigned columns, unsigned rows, unsigned, unsigned,
                        unsigned, unsigned, unsigned, CUstream stream, void** parameters, void**) {
  struct Piece {
    CUdeviceptr to, from;
    std::size_t size;
  };
  return Call(__func__, Needs::kContext, [&] {
    if (reinterpret_cast<CUmodule>(function)->context != CurrentContext()) {
      return CUDA_ERROR_INVALID_HANDLE;
    }
    if (columns == 0 || rows == 0 || rows * sizeof(Piece) > 4096) return CUDA_ERROR_INVALID_VALUE;
    for (const auto& [to, from, size] : std::span(static_cast<const Piece*>(*parameters), rows)) {
      EnqueueKernelsCopy(to, from, size, stream);
    }
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
}  // namespace towline::cuda_model
