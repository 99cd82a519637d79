// Initialisation, devices, contexts, errors, and the failures that a test orders.

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "cuda_model/state.h"

namespace towline::cuda_model {
namespace {

struct Failure {
  std::string function;
  int skip = 0;
  int times = 0;
  CUresult error = CUDA_SUCCESS;
  int happened = 0;
};

Failure& Ordered() {
  static auto& failure = *new Failure;
  return failure;
}

struct ContextStack {
  std::array<CUcontext, 16> contexts;
  std::size_t size;
};
thread_local ContextStack stack;  // NOLINT(*-non-const-global-variables)

bool IsDevice(int device) { return device >= 0 && device < std::ssize(Model().contexts); }

void Deactivate(Lock& lock, CUctx_st& context) {
  if (context.id == 0) return;
  DestroyStreamsOf(lock, &context);
  FreeMemoryOf(&context);
  context = {.device = context.device, .references = context.references};
}

}  // namespace

// Streams' threads may outlive main.
State& Model() {
  static auto& state = *new State;
  return state;
}

CUcontext CurrentContext() { return stack.size == 0 ? nullptr : stack.contexts.at(stack.size - 1); }

void Violation(const char* what) {
  std::fprintf(stderr, "The CUDA model ends this process: %s.\n", what);
  std::abort();
}

CUresult Fault(const char* function) {
  std::string_view name = function;
  if (name.ends_with("_v2")) name.remove_suffix(3);
  auto& counts = Model().counts;
  const auto counted = counts.find(name);
  ++(counted != counts.end() ? counted->second : counts[std::string(name)]);
  Failure& failure = Ordered();
  const bool named = failure.function == name || (failure.function == "*" && name != "copy");
  if (!named || failure.happened == failure.times || failure.skip-- > 0) return CUDA_SUCCESS;
  ++failure.happened;
  return failure.error;
}

void AwaitBlockingCalls(Lock& lock, const char* function) {
  const std::string_view name = function;
  if (name.starts_with("cuMemcpy") || name.starts_with("cuLaunch") ||
      name.find("Destroy") != std::string_view::npos) {
    Model().changed.wait(lock, [] { return Model().blocking_calls == 0; });
  }
}

CUresult Check(const char* function, bool needs_context) {
  if (!Model().initialized) return CUDA_ERROR_NOT_INITIALIZED;
  if (const CUresult fault = Fault(function); fault != CUDA_SUCCESS || !needs_context) return fault;
  if (CurrentContext() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return CurrentContext()->id == 0 ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CurrentContext()->error;
}

extern "C" {

void cuda_model_fail(const char* function, int skip, int times, CUresult error) {
  const Lock lock(Model().mutex);
  Ordered() = {function, skip, times, error};
}

int cuda_model_heal() {
  const Lock lock(Model().mutex);
  return std::exchange(Ordered(), {}).happened;
}

std::int64_t cuda_model_count(const char* what) {
  const Lock lock(Model().mutex);
  return Model().counts[what];
}

CUresult cuInit(unsigned flags) {
  const Lock lock(Model().mutex);
  ++Model().counts["cuInit"];
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (Model().forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (std::exchange(Model().initialized, true)) return CUDA_SUCCESS;
  pthread_atfork([] { Model().mutex.lock(); }, [] { Model().mutex.unlock(); },
                 [] {
                   Model().initialized = false;
                   Model().forked = true;
                   Model().mutex.unlock();
                 });
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  switch (error) {
    case CUDA_ERROR_INVALID_VALUE: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case CUDA_ERROR_OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case CUDA_ERROR_ILLEGAL_ADDRESS: *name = "CUDA_ERROR_ILLEGAL_ADDRESS"; break;
    case CUDA_ERROR_NOT_SUPPORTED: *name = "CUDA_ERROR_NOT_SUPPORTED"; break;
    case CUDA_ERROR_CONTEXT_IS_DESTROYED: *name = "CUDA_ERROR_CONTEXT_IS_DESTROYED"; break;
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
      *name = "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
      break;
    default: *name = nullptr;
  }
  return *name == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "a modelled error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return Call(__func__, Needs::kInit, [&] {
    *count = static_cast<int>(Model().contexts.size());
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Call(__func__, Needs::kInit, [&] {
    *device = ordinal;
    return IsDevice(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  return Call(__func__, Needs::kInit, [&] {
    std::snprintf(text, static_cast<std::size_t>(size), "0000:%X:00.0", 0x1b + (0x80 * device));
    return IsDevice(device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Call(__func__, Needs::kInit, [&] {
    if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
    *context = &Model().contexts.at(static_cast<std::size_t>(device));
    ++(*context)->references;
    if ((*context)->id == 0) (*context)->id = ++Model().last_id;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Call(__func__, Needs::kInit, [&](Lock& lock) {
    CUctx_st& context = Model().contexts.at(static_cast<std::size_t>(device));
    if (context.references == 0) Violation("a primary context is released too often");
    if (--context.references == 0) Deactivate(lock, context);
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return Call(__func__, Needs::kInit, [&](Lock& lock) {
    Deactivate(lock, Model().contexts.at(static_cast<std::size_t>(device)));
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const Lock lock(Model().mutex);
  *context = CurrentContext();
  return Model().initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return Call(__func__, Needs::kInit, [&] {
    if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
    stack.contexts.at(stack.size++) = context;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (stack.size == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = stack.contexts.at(--stack.size);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Call(__func__, Needs::kContext, [&] {
    *device = CurrentContext()->device;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {  // NOLINT(google-runtime-int)
  return Call(__func__, Needs::kInit, [&] {
    *id = context->id;
    return *id == 0 ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_SUCCESS;
  });
}

}  // extern "C"
}  // namespace towline::cuda_model
