#include "gpu/cuda/context.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <new>
#include <numeric>

#include "absl/strings/ascii.h"
#include "core/base/random.h"

namespace towline::cuda {
namespace {

constexpr std::size_t kMostIdleEvents = 1024;

// Others are left to the driver, which between two GPUs copies without taking from their cores.
bool AreManyAndSmall(std::span<const std::size_t> sizes) {
  constexpr std::size_t kLeastCount = 8;
  constexpr std::size_t kLargestMean = std::size_t{1} << 20;
  return sizes.size() >= kLeastCount &&
         std::reduce(sizes.begin(), sizes.end()) <= sizes.size() * kLargestMean;
}

// A process id could be that of another namespace's process.
std::uint64_t ThisProcess() {
  static const std::uint64_t drawn = core::DrawRandom();
  return drawn;
}

}  // namespace

Context::Context(const ContextHandle& handle, BlockingCalls& blocking)
    : cuda_(handle.cuda), handle_(handle), blocking_(blocking) {
  idle_events_.reserve(kMostIdleEvents);
  std::array<char, 32> address{};
  Within([&] {
    CUdevice device = 0;
    const CUresult result = cuda_.cuCtxGetDevice(&device);
    return result != CUDA_SUCCESS
               ? result
               : cuda_.cuDeviceGetPCIBusId(address.data(), address.size() - 1, device);
  });
  pci_address_ = absl::AsciiStrToLower(address.data());
}

// Even these calls would wait behind one that blocks.
Context::~Context() {
  const auto destroy = [this](auto call) {
    blocking_.Post(
        [context = handle_, call] { context.Within([&] { return call(context.cuda); }); });
  };
  for (CUevent event : idle_events_) {
    destroy([event](const Library& cuda) { return cuda.cuEventDestroy(event); });
  }
  for (CUstream stream : {for_copies_[0], for_copies_[1], for_copies_[2], for_callbacks_}) {
    if (stream == nullptr) continue;
    destroy([stream](const Library& cuda) {
      cuda.cuStreamSynchronize(stream);  // This library may be unloaded next, with its callbacks.
      return cuda.cuStreamDestroy(stream);
    });
  }
}

CUresult Context::Open(CUstream& stream) const {
  return stream != nullptr ? CUDA_SUCCESS : cuda_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
}

Result<Context::Event> Context::Start(Direction direction, const core::CopyList& copies) {
  CUstream& stream = for_copies_[static_cast<std::size_t>(direction)];
  Event event;
  const CUresult result = Within([&] {
    CUresult started = Open(stream);
    if (started == CUDA_SUCCESS) started = Enqueue(direction, copies, stream);
    return started == CUDA_SUCCESS ? Record(stream, event) : started;
  });
  if (result == CUDA_SUCCESS) return event;
  DrainCopies();
  return cuda_.ToStatus(result, "copy GPU memory");
}

void Context::Wipe(const core::CopyList& copies) {
  // By copies, since a destination may be host memory. Not const, so it takes no room in the file.
  static std::array<std::byte, std::size_t{256} << 10> zeros;
  Within([&] {
    // Those copies have opened one, and any will do.
    CUstream stream = *std::ranges::find_if(for_copies_, std::identity());
    for (std::size_t i = 0; i < copies.sizes.size(); ++i) {
      for (std::size_t at = 0; at < copies.sizes[i]; at += zeros.size()) {
        cuda_.cuMemcpyAsync(AsDevicePointer(copies.to[i] + at), AsDevicePointer(zeros.data()),
                            std::min(zeros.size(), copies.sizes[i] - at), stream);
      }
    }
    return CUDA_SUCCESS;
  });
  DrainCopies();
}

CUresult Context::Enqueue(Direction direction, const core::CopyList& copies, CUstream stream) {
  const auto& [to, from, sizes] = copies;
  if (direction == Direction::kFromPeer && kernel_reaches_imports_ && AreManyAndSmall(sizes) &&
      kernel_.IsReady()) {
    return kernel_.Launch(copies, stream);
  }
  if (sizes.size() == 1 || cuda_.copy_batch == nullptr) {
    CUresult result = CUDA_SUCCESS;
    for (std::size_t i = 0; i < sizes.size() && result == CUDA_SUCCESS; ++i) {
      result =
          cuda_.cuMemcpyAsync(AsDevicePointer(to[i]), AsDevicePointer(from[i]), sizes[i], stream);
    }
    return result;
  }
  static_assert(sizeof(CUdeviceptr) == sizeof(std::byte*));
  const auto pointers = [](const auto& list) {
    return static_cast<CUdeviceptr*>(const_cast<void*>(static_cast<const void*>(list.data())));
  };
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  std::size_t first = 0;
  std::size_t failed = 0;
  return cuda_.copy_batch(pointers(to), pointers(from), const_cast<std::size_t*>(sizes.data()),
                          sizes.size(), &attributes, &first, 1, &failed, stream);
}

CUresult Context::Record(CUstream stream, Event& event) {
  ContextHandle::Id stream_id = 0;
  CUevent handle = nullptr;
  CUresult result = cuda_.cuStreamGetId(stream, &stream_id);
  if (result == CUDA_SUCCESS && idle_events_.empty()) {
    result = cuda_.cuEventCreate(&handle, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS) idle_events_.push_back(handle);
  }
  if (result == CUDA_SUCCESS) result = cuda_.cuEventRecord(idle_events_.back(), stream);
  if (result != CUDA_SUCCESS) return result;
  event = {idle_events_.back(), stream_id};
  idle_events_.pop_back();
  return result;
}

Result<Context::Event> Context::Mark(void* stream) {
  auto* const handle = static_cast<CUstream>(stream);
  Event event;
  const CUresult result = Within([&] {
    // A query would spoil the capture, and what is captured has not been queued.
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    if (const CUresult asked = cuda_.cuStreamIsCapturing(handle, &capture); asked != CUDA_SUCCESS) {
      return asked;
    }
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const CUresult state = cuda_.cuStreamQuery(handle);
    return state == CUDA_ERROR_NOT_READY ? Record(handle, event) : state;
  });
  if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    return Status(Code::kInvalidArgument, "the CUDA stream is capturing a graph");
  }
  if (result != CUDA_SUCCESS) return cuda_.ToStatus(result, "wait for a CUDA stream");
  return event;
}

std::optional<Status> Context::Query(const Event& event) {
  const CUresult result =
      Within([&] { return cuda_.cuEventQuery(static_cast<CUevent>(event.handle)); });
  if (result == CUDA_ERROR_NOT_READY) return std::nullopt;
  if (result != CUDA_SUCCESS) DrainCopies();
  return cuda_.ToStatus(result, "finish work on the GPU");
}

Status Context::Await(const Event& event) {
  const CUresult result =
      Within([&] { return cuda_.cuEventSynchronize(static_cast<CUevent>(event.handle)); });
  if (result != CUDA_SUCCESS) DrainCopies();
  return cuda_.ToStatus(result, "finish work on the GPU");
}

// After a call has failed, copies may still be running (G2). So this makes as few calls as it can,
// and repeats them. An error that outlasts that is the context's own, which ends its copies.
void Context::DrainCopies() const {
  constexpr int kAttempts = 8;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  cuda_.cuThreadExchangeStreamCaptureMode(&mode);
  for (CUstream stream : for_copies_) {
    for (int attempt = 0; stream != nullptr && attempt < kAttempts; ++attempt) {
      ContextHandle::Id id = 0;
      if (cuda_.cuCtxGetId(handle_.handle, &id) != CUDA_SUCCESS) continue;
      if (id != handle_.id || cuda_.cuStreamSynchronize(stream) == CUDA_SUCCESS) break;
    }
  }
  cuda_.cuThreadExchangeStreamCaptureMode(&mode);
}

// Unlike cuLaunchHostFunc, cuStreamAddCallback calls back after an error too.
void Context::RunAfter(const Event& copies, absl::AnyInvocable<void()> task) {
  using Task = absl::AnyInvocable<void()>;
  const auto run = [](CUstream, CUresult, void* argument) {
    (*std::unique_ptr<Task>(static_cast<Task*>(argument)))();
  };
  auto* const kept = new (std::nothrow) Task;
  if (kept != nullptr) kept->swap(task);
  const CUresult result = Within([&] {
    CUresult added = kept == nullptr ? CUDA_ERROR_OUT_OF_MEMORY : Open(for_callbacks_);
    if (added == CUDA_SUCCESS) {
      added = cuda_.cuStreamWaitEvent(for_callbacks_, static_cast<CUevent>(copies.handle), 0);
    }
    return added == CUDA_SUCCESS ? cuda_.cuStreamAddCallback(for_callbacks_, run, kept, 0) : added;
  });
  if (result == CUDA_SUCCESS) return;
  std::ignore = Await(copies);
  kept != nullptr ? run(nullptr, result, kept) : task();
}

void Context::Recycle(const Event& event) {
  auto* const handle = static_cast<CUevent>(event.handle);
  if (idle_events_.size() < kMostIdleEvents) return idle_events_.push_back(handle);
  Within([&] { return cuda_.cuEventDestroy(handle); });
}

// The memory is ours, so that a reset of the context cannot take it away.
Result<std::shared_ptr<std::byte>> Context::AllocatePinned(std::size_t size) {
  // Whole pages of any size, so that nothing else is pinned with it.
  static constexpr std::align_val_t kAlignment{std::size_t{64} << 10};
  auto* const memory = static_cast<std::byte*>(::operator new(size, kAlignment));
  const CUresult result =
      Within([&] { return cuda_.cuMemHostRegister(memory, size, CU_MEMHOSTREGISTER_PORTABLE); });
  if (result != CUDA_SUCCESS) {
    ::operator delete(memory, kAlignment);
    return cuda_.ToStatus(result, "pin host memory");
  }
  return std::shared_ptr<std::byte>(memory, [this](std::byte* pinned) {
    blocking_.Post([context = handle_, pinned] {
      context.WithinOnceIdle([&] { return context.cuda.cuMemHostUnregister(pinned); });
      ::operator delete(pinned, kAlignment);
    });
  });
}

Result<core::IpcHandle> Context::Export(const std::byte* address) {
  const Pointer pointer = Pointer::Of(cuda_, address);
  CUipcMemHandle handle{};
  const CUresult result = pointer.result != CUDA_SUCCESS ? pointer.result : Within([&] {
    return cuda_.cuIpcGetMemHandle(&handle, pointer.start);
  });
  if (result != CUDA_SUCCESS) return cuda_.ToStatus(result, "share that memory by CUDA IPC");
  return core::IpcHandle{ThisProcess(), pointer.serial, pointer.start, pointer.size,
                         std::bit_cast<decltype(core::IpcHandle::opaque)>(handle)};
}

Result<std::shared_ptr<const std::byte>> Context::Import(const core::IpcHandle& handle) {
  // CUDA refuses a process its own handles.
  const bool own = handle.process == ThisProcess();
  CUdeviceptr start = handle.address;
  const auto open = [&] {
    return cuda_.cuIpcOpenMemHandle(&start, std::bit_cast<CUipcMemHandle>(handle.opaque),
                                    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  };
  CUresult result = own ? CUDA_SUCCESS : Within(open);
  // Some drivers refuse it until an earlier allocation at that address is unmapped.
  if (result == CUDA_ERROR_ALREADY_MAPPED && blocking_.Await()) result = Within(open);
  if (result != CUDA_SUCCESS) return cuda_.ToStatus(result, "map the peer's memory by CUDA IPC");
  std::shared_ptr<const std::byte> mapping(AsAddress(start), [this, own](const std::byte* address) {
    if (own) return;
    blocking_.Post([context = handle_, address] {
      context.WithinOnceIdle(
          [&] { return context.cuda.cuIpcCloseMemHandle(AsDevicePointer(address)); });
    });
  });
  const Pointer pointer = Pointer::Of(cuda_, mapping.get());
  if (pointer.memory_type != CU_MEMORYTYPE_DEVICE || (own && pointer.serial != handle.serial) ||
      handle.size > pointer.size - (start - pointer.start)) {
    return Status(Code::kUnavailable, "the peer has named no such allocation");
  }
  if (own && pointer.context != handle_.handle) kernel_reaches_imports_ = false;
  return mapping;
}

// Without this a cudaMemcpy may return before its bytes have landed, and the NIC would not wait.
// Memory that refuses it is never written that way.
void Context::PrepareForRdma(Bytes memory) {
  const unsigned on = 1;
  Within([&] {
    return cuda_.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                       AsDevicePointer(memory.data()));
  });
}

Result<Context::DmaBuf> Context::ExportDmaBuf(Bytes memory) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t offset = AsDevicePointer(memory.data()) % page;
  CUresult result = CUDA_SUCCESS;
  core::UniqueFd fd = core::UniqueFd::Open([&] {
    int opened = -1;
    result = Within([&] {
      return cuda_.cuMemGetHandleForAddressRange(&opened, AsDevicePointer(memory.data()) - offset,
                                                 (offset + memory.size() + page - 1) / page * page,
                                                 CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    });
    return result == CUDA_SUCCESS ? opened : -1;
  });
  if (result != CUDA_SUCCESS) return cuda_.ToStatus(result, "export GPU memory as a dma-buf");
  return DmaBuf{std::move(fd), offset};
}

}  // namespace towline::cuda
