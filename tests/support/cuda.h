// CUDA as an application uses it: the model, or the driver if TOWLINE_TEST_REAL_CUDA is set.
#pragma once

#include <cuda.h>

#include <atomic>
#include <memory>

#include "cuda_model/control.h"
#include "gpu/cuda/library.h"
#include "towline/types.h"

// Calls a function of the driver or the model, and throws if it returns an error.
#define TOWLINE_CUDA(name, ...) \
  ::towline::test::cuda::Check(#name, TOWLINE_CUDA_FUNCTION(name)(__VA_ARGS__))
#define TOWLINE_CUDA_FUNCTION(name) \
  reinterpret_cast<decltype(&::name)>(::towline::test::cuda::Find(TOWLINE_CUDA_SYMBOL(name)))

namespace towline::test::cuda {

bool IsReal();
// Loads the library, and does not initialise it.
void* Find(const char* name);
void Check(const char* call, CUresult result);
// Whether this process has come to use it.
bool InUse();

// Makes that GPU's primary context current while it lasts. Nothing else here leaves one current, so
// the library must make its own.
class Context {
 public:
  explicit Context(int gpu = 0);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();
};
int CountGpus();
// As cudaDeviceReset.
void Reset(int gpu);

struct Free {
  void operator()(std::byte* memory) const;
};
using Memory = std::unique_ptr<std::byte, Free>;
// From cuMemAlloc, or else from a pool, whose memory IPC cannot share.
Memory Allocate(std::size_t size, int gpu = 0, bool pooled = false);

// Of the memory of Allocate. None of these three waits for a stream of the test's.
bool IsOnGpu(const void* address);
void Copy(void* to, const void* from, std::size_t size);
void Fill(MutableBytes memory, std::byte value);

// A stream that stands still, as behind a long kernel, until it is released. It holds the driver's
// one thread for callbacks, so there can be only one.
class HeldStream {
 public:
  enum class Which : std::uint8_t { kNew, kDefault };

  explicit HeldStream(Which which = Which::kNew);
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream();

  CUstream get() const { return stream_; }
  // Queues it behind the hold.
  void Fill(MutableBytes memory, std::byte value) const;
  void Release() { released_ = true; }

 private:
  CUstream stream_ = nullptr;
  std::atomic<bool> released_ = false;
};

// Only for the model. It is cuda_model_count.
std::int64_t Count(const char* what);

}  // namespace towline::test::cuda
