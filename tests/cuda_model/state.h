// What the model's files share. One lock guards all of it.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "cuda_model/control.h"

namespace towline::cuda_model {

using Lock = std::unique_lock<std::mutex>;

struct Stream : std::enable_shared_from_this<Stream> {
  struct Work {
    std::chrono::steady_clock::time_point due{};
    std::function<void()> copy{};
    std::function<void()> host_function{};  // Only its own thread runs it, without the lock.
    std::shared_ptr<Stream> awaited{};      // Until that has done so much.
    std::uint64_t position = 0;
  };

  CUcontext context = nullptr;
  std::uint64_t id = 0;
  std::deque<Work> work;
  std::uint64_t done = 0;
  bool has_thread = false;
  bool capturing = false;
};

}  // namespace towline::cuda_model

struct CUctx_st {
  int device = 0;
  int references = 0;
  std::uint64_t id = 0;  // 0 while it is inactive.
  CUresult error = CUDA_SUCCESS;
  std::shared_ptr<towline::cuda_model::Stream> default_stream{};
};

namespace towline::cuda_model {

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  bool initialized = false;
  bool forked = false;
  int blocking_calls = 0;
  std::uint64_t last_id = 0;
  std::array<CUctx_st, 2> contexts{{{.device = 0}, {.device = 1}}};
  std::map<std::string, std::int64_t, std::less<>> counts;
};
State& Model();

// The calling thread's, or null.
CUcontext CurrentContext();
[[noreturn]] void Violation(const char* what);
// Counts it, and returns the failure that has been ordered for it, if any.
CUresult Fault(const char* function);
CUresult Check(const char* function, bool needs_context);
void AwaitBlockingCalls(Lock& lock, const char* function);

// Runs the body of a call, with the lock.
enum class Needs : std::uint8_t { kInit, kContext };
template <typename Body>
CUresult Call(const char* function, Needs needs, Body body) {
  Lock lock(Model().mutex);
  AwaitBlockingCalls(lock, function);
  const CUresult checked = Check(function, needs == Needs::kContext);
  if (checked != CUDA_SUCCESS) return checked;
  if constexpr (std::is_invocable_v<Body, Lock&>) {
    return body(lock);
  } else {
    return body();
  }
}

// streams.cc
Stream& StreamOf(CUstream handle);
void Enqueue(Stream& stream, Stream::Work work);
CUresult Synchronize(Lock& lock, Stream& stream);
// For a call that blocks, and has others wait for it.
void SynchronizeAll(Lock& lock, CUcontext context);
void DestroyStreamsOf(Lock& lock, CUcontext context);

// memory.cc
CUresult EnqueueKernelsCopy(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream);
void FreeMemoryOf(CUcontext context);

}  // namespace towline::cuda_model
