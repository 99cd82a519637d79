#pragma once

#include <atomic>
#include <memory>

#include "core/memory/gpu.h"
#include "gpu/cuda/blocking_calls.h"
#include "gpu/cuda/context_handle.h"

namespace towline::cuda {

// Copies many pieces of GPU memory in one launch. Within a GPU, the driver launches a kernel of its
// own for each piece, also of a batch, which takes as long as copying ten megabytes.
class CopyKernel {
 public:
  // Its one parameter is an array of these, as long as the 4 KiB for parameters allow.
  struct Piece {
    std::uint64_t to;
    std::uint64_t from;
    std::uint64_t size;
  };
  static constexpr std::size_t kPiecesInLaunch = 170;

  CopyKernel(const ContextHandle& context, BlockingCalls& blocking)
      : context_(context), blocking_(blocking) {}
  CopyKernel(const CopyKernel&) = delete;
  CopyKernel& operator=(const CopyKernel&) = delete;
  ~CopyKernel();

  // The first call has the driver compile it. If that fails, it never is.
  bool IsReady();
  // Within the context, whose kernels must be able to reach both ends of each copy.
  CUresult Launch(const core::CopyList& copies, CUstream stream) const;

 private:
  struct Loaded {
    CUmodule module = nullptr;
    std::atomic<CUfunction> function = nullptr;
  };

  const ContextHandle context_;
  BlockingCalls& blocking_;
  const std::shared_ptr<Loaded> loaded_ = std::make_shared<Loaded>();
  bool requested_ = false;
};

}  // namespace towline::cuda
