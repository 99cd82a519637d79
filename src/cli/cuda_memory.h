// GPU memory for towline perf, which uses CUDA as any application would.
#pragma once

#include <memory>

#include "towline/towline.h"

namespace towline::cli::cuda {

// Loads the driver, and makes the first GPU that CUDA_VISIBLE_DEVICES leaves this thread's. The
// rest need that.
Status Start();

struct Free {
  void operator()(std::byte* memory) const;
};
using Memory = std::unique_ptr<std::byte, Free>;

// These three throw std::runtime_error if the driver fails.
Memory Allocate(std::size_t size);
// Each side may be on the host or the GPU. It has ended once Synchronize has returned.
void StartCopy(MutableBytes to, Bytes from);
void Synchronize();

}  // namespace towline::cli::cuda
