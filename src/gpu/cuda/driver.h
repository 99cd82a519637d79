#pragma once

#include <memory>

#include "core/memory/gpu.h"

namespace towline::cuda {

// As core::FindGpuDriver. It never loads or initialises CUDA.
std::unique_ptr<core::GpuDriver> FindDriver();

}  // namespace towline::cuda
