// The one file that names the concrete GPU drivers.
#include "core/memory/gpu.h"
#include "towline/host.h"

#ifdef TOWLINE_WITH_CUDA
#include "gpu/cuda/driver.h"

bool towline::SupportsCuda() { return true; }
std::unique_ptr<towline::core::GpuDriver> towline::core::FindGpuDriver() {
  return cuda::FindDriver();
}
#else
bool towline::SupportsCuda() { return false; }
std::unique_ptr<towline::core::GpuDriver> towline::core::FindGpuDriver() { return nullptr; }
#endif
