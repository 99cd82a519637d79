// Device memory, pinned memory, copies, IPC and dma-bufs.
//
// A process's device memory is one memfd. Its pointers are into a reservation that the CPU cannot
// touch, and copies go through a second mapping. Another process maps it by way of /proc.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <optional>
#include <tuple>

#include "cuda_model/state.h"

namespace towline::cuda_model {
namespace {

constexpr std::size_t kArenaBytes = std::size_t{32} << 30;
constexpr std::size_t kLivenessBytes = std::size_t{64}
                                       << 20;  // At its start: a byte for each serial.
constexpr std::size_t kAlignment = 512;
constexpr std::size_t kPage = 4096;

std::byte* Map(std::size_t size, int fd) {
  void* address =
      fd < 0 ? mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
             : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
  if (address == MAP_FAILED) Violation("the model cannot map its memory");
  return static_cast<std::byte*>(address);
}

CUdeviceptr PointerOf(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }
std::byte* AddressOf(CUdeviceptr pointer) {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(*-int-to-ptr)
}

// Ours, or another process's that is mapped.
struct Allocation {
  CUdeviceptr start = 0;
  std::size_t size = 0;
  std::uint64_t serial = 0;
  std::byte* arena = nullptr;
  std::size_t offset = 0;
  CUcontext context = nullptr;
  bool pooled = false;
  pid_t exporter = 0;
  int opens = 0;

  std::atomic_ref<std::byte> liveness() const { return std::atomic_ref(arena[serial]); }
};

struct IpcHandle {
  std::int64_t process, fd;
  std::uint64_t serial, offset, size;
  std::array<std::uint64_t, 3> unused;
};

struct Memory {
  Memory() {
    if (ftruncate(fd, kArenaBytes) != 0) Violation("the model cannot make its memory");
    backing = Map(kArenaBytes, fd);
  }

  int fd = memfd_create("cuda-model", MFD_CLOEXEC);
  std::byte* backing = nullptr;
  std::byte* visible = Map(kArenaBytes, -1);
  std::uint64_t last_serial = 0;
  std::map<std::size_t, std::size_t> holes{{kLivenessBytes, kArenaBytes - kLivenessBytes}};
  std::map<CUdeviceptr, Allocation> allocations;
  std::map<CUdeviceptr, std::pair<std::size_t, CUcontext>> pinned;
};

Memory& Own() {
  static auto& memory = *new Memory;
  return memory;
}

std::size_t RoundUp(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

Allocation* Find(CUdeviceptr pointer) {
  auto next = Own().allocations.upper_bound(pointer);
  if (next == Own().allocations.begin()) return nullptr;
  Allocation& allocation = (--next)->second;
  return pointer - allocation.start < allocation.size ? &allocation : nullptr;
}

bool IsPinned(CUdeviceptr pointer) {
  auto next = Own().pinned.upper_bound(pointer);
  return next != Own().pinned.begin() &&
         pointer - std::prev(next)->first < std::prev(next)->second.first;
}

// The lowest address that fits, so that addresses are soon used again.
CUresult Allocate(CUdeviceptr* pointer, std::size_t size, bool pooled) {
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  Memory& memory = Own();
  const std::size_t taken = RoundUp(size, kAlignment);
  for (const auto& hole : memory.holes) {
    const auto [offset, room] = hole;
    if (room < taken) continue;
    memory.holes.erase(offset);
    if (room != taken) memory.holes[offset + taken] = room - taken;
    *pointer = PointerOf(memory.visible + offset);
    memory.allocations[*pointer] = {
        *pointer, size, ++memory.last_serial, memory.backing, offset, CurrentContext(), pooled};
    memory.allocations[*pointer].liveness() = std::byte{1};
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_OUT_OF_MEMORY;
}

void Release(Allocation allocation) {
  Own().allocations.erase(allocation.start);
  if (allocation.exporter != 0) {
    munmap(allocation.arena, allocation.offset + allocation.size);
    munmap(AddressOf(allocation.start), allocation.size);
    --Model().counts["mappings"];
    return;
  }
  allocation.liveness() = std::byte{0};
  auto& holes = Own().holes;
  auto hole = holes.emplace(allocation.offset, RoundUp(allocation.size, kAlignment)).first;
  if (auto after = holes.extract(hole->first + hole->second)) hole->second += after.mapped();
  if (hole != holes.begin() && std::prev(hole)->first + std::prev(hole)->second == hole->first) {
    std::prev(hole)->second += hole->second;
    holes.erase(hole);
  }
}

// One end of a copy, as it was when the copy was queued.
struct End {
  static std::optional<End> Of(CUdeviceptr pointer, std::size_t size) {
    const Allocation* allocation = Find(pointer);
    if (allocation == nullptr) {
      const bool freed = pointer - PointerOf(Own().visible) < kArenaBytes;
      return freed ? std::nullopt : std::optional(End{pointer, 0, IsPinned(pointer)});
    }
    if (size > allocation->size - (pointer - allocation->start)) return std::nullopt;
    return End{pointer, allocation->serial, false};
  }

  std::byte* Resolve() const {
    if (pinned && !IsPinned(pointer)) Violation("a copy touches memory that has been unpinned");
    if (serial == 0) return AddressOf(pointer);
    const Allocation* allocation = Find(pointer);
    if (allocation == nullptr || allocation->serial != serial ||
        allocation->liveness() == std::byte{0}) {
      Violation("a copy touches device memory that has been freed or unmapped");
    }
    return allocation->arena + allocation->offset + (pointer - allocation->start);
  }

  CUdeviceptr pointer;
  std::uint64_t serial;  // 0 for host memory.
  bool pinned;
};

// A batch keeps no order, so it runs backwards.
CUresult EnqueueCopies(const CUdeviceptr* to, const CUdeviceptr* from, const std::size_t* sizes,
                       std::size_t count, CUstream stream) {
  std::vector<std::tuple<End, End, std::size_t>> copies;
  for (std::size_t i = count; i-- != 0;) {
    const std::optional<End> destination = End::Of(to[i], sizes[i]);
    const std::optional<End> source = End::Of(from[i], sizes[i]);
    if (!destination || !source) return CUDA_ERROR_INVALID_VALUE;
    copies.emplace_back(*destination, *source, sizes[i]);
    const End& host = destination->serial == 0 ? *destination : *source;
    const char* kind = destination->serial == 0 ? "bytes to host" : "bytes to GPU";
    Model().counts[host.serial == 0 ? kind : "bytes between GPUs"] +=
        static_cast<std::int64_t>(sizes[i]);
    if (host.serial == 0 && !host.pinned)
      Model().counts["bytes pageable"] += static_cast<std::int64_t>(sizes[i]);
  }
  Enqueue(StreamOf(stream), {.copy = [copies = std::move(copies)] {
            for (const auto& [destination, source, size] : copies) {
              std::memmove(destination.Resolve(), source.Resolve(), size);
            }
          }});
  return CUDA_SUCCESS;
}

template <typename Value>
void Put(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace

CUresult EnqueueKernelsCopy(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  for (const CUdeviceptr end : {to, from}) {
    const Allocation* allocation = Find(end);
    if (allocation == nullptr || allocation->context != CurrentContext() || !End::Of(end, size)) {
      Violation("a kernel touches memory that its GPU cannot reach");
    }
  }
  return EnqueueCopies(&to, &from, &size, 1, stream);
}

void FreeMemoryOf(CUcontext context) {
  for (const auto& [start, allocation] : std::map(Own().allocations)) {
    if (allocation.context == context) Release(allocation);
  }
  std::erase_if(Own().pinned, [context](const auto& entry) {
    if (entry.second.second != context) return false;
    Model().counts["bytes pinned"] -= static_cast<std::int64_t>(entry.second.first);
    return true;
  });
}

extern "C" {

void* cuda_model_peer_address(const void* pointer) {
  const Lock lock(Model().mutex);
  const Allocation* allocation = Find(PointerOf(pointer));
  return allocation == nullptr ? nullptr
                               : End{PointerOf(pointer), allocation->serial, false}.Resolve();
}

CUresult cuMemAlloc(CUdeviceptr* pointer, std::size_t size) {
  return Call(__func__, Needs::kContext, [&] { return Allocate(pointer, size, false); });
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, std::size_t size, CUstream) {
  return Call(__func__, Needs::kContext, [&] { return Allocate(pointer, size, true); });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return Call(__func__, Needs::kInit, [&] {
    const Allocation* allocation = Find(pointer);
    if (allocation == nullptr || allocation->start != pointer) return CUDA_ERROR_INVALID_VALUE;
    Release(*allocation);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostRegister(void* address, std::size_t size, unsigned) {
  return Call(__func__, Needs::kContext, [&] {
    if (IsPinned(PointerOf(address))) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    Own().pinned[PointerOf(address)] = {size, CurrentContext()};
    Model().counts["bytes pinned"] += static_cast<std::int64_t>(size);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* address) {
  return Call(__func__, Needs::kInit, [&](Lock& lock) {
    SynchronizeAll(lock, CurrentContext());
    const auto entry = Own().pinned.extract(PointerOf(address));
    if (!entry) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    Model().counts["bytes pinned"] -= static_cast<std::int64_t>(entry.mapped().first);
    return CUDA_SUCCESS;
  });
}

// NOLINTNEXTLINE(*-non-const-parameter): as cuda.h has it.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  return Call(__func__, Needs::kInit, [&] {
    const Allocation* found = Find(pointer);
    const Allocation allocation = found == nullptr ? Allocation() : *found;
    const unsigned host = IsPinned(pointer) ? unsigned{CU_MEMORYTYPE_HOST} : 0;
    for (unsigned i = 0; i < count; ++i) {
      switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
          Put(values[i], found != nullptr ? unsigned{CU_MEMORYTYPE_DEVICE} : host);
          break;
        case CU_POINTER_ATTRIBUTE_CONTEXT:
          Put(values[i], PointerOf(allocation.pooled ? nullptr : allocation.context));
          break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
          Put(values[i], found != nullptr ? allocation.context->device : -2);
          break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: Put(values[i], allocation.start); break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: Put(values[i], allocation.size); break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: Put(values[i], allocation.serial); break;
        default: Violation("the model lacks that attribute of a pointer");
      }
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return Call(__func__, Needs::kContext, [&] {
    const bool ok = attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && Find(pointer) != nullptr;
    return ok ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return Call(__func__, Needs::kContext,
              [&] { return EnqueueCopies(&to, &from, &size, 1, stream); });
}

// NOLINTBEGIN(*-non-const-parameter): as cuda.h has it.
CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, std::size_t* sizes,
                            std::size_t count, CUmemcpyAttributes* attributes,
                            std::size_t* attributes_from, std::size_t attribute_count,
                            std::size_t* failed, CUstream stream) {
  // NOLINTEND(*-non-const-parameter)
  return Call(__func__, Needs::kContext, [&] {
    *failed = SIZE_MAX;
    if (stream == nullptr || count == 0 || attribute_count != 1 || *attributes_from != 0 ||
        attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    return EnqueueCopies(to, from, sizes, count, stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, std::size_t size,
                         CUstream stream) {
  return Call(__func__, Needs::kContext, [&] {
    const std::optional<End> end = End::Of(pointer, size);
    if (!end) return CUDA_ERROR_INVALID_VALUE;
    Enqueue(StreamOf(stream), {.copy = [=] { std::memset(end->Resolve(), value, size); }});
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr pointer) {
  return Call(__func__, Needs::kContext, [&] {
    const Allocation* allocation = Find(pointer);
    if (allocation == nullptr || allocation->start != pointer || allocation->pooled ||
        allocation->exporter != 0) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    *handle = std::bit_cast<CUipcMemHandle>(IpcHandle{
        getpid(), Own().fd, allocation->serial, allocation->offset, allocation->size, {}});
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pointer, CUipcMemHandle opaque, unsigned flags) {
  return Call(__func__, Needs::kContext, [&] {
    const auto handle = std::bit_cast<IpcHandle>(opaque);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (handle.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    for (auto& [start, mapped] : Own().allocations) {
      if (mapped.exporter != handle.process || mapped.context != CurrentContext()) continue;
      if (mapped.serial == handle.serial) {
        ++mapped.opens;
        ++Model().counts["handles opened"];
        *pointer = start;
        return CUDA_SUCCESS;
      }
      if (mapped.offset < handle.offset + handle.size &&
          handle.offset < mapped.offset + mapped.size) {
        return CUDA_ERROR_ALREADY_MAPPED;
      }
    }
    const std::string path =
        "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.fd);
    const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
    *pointer = PointerOf(Map(handle.size, -1));
    Own().allocations[*pointer] = {*pointer,
                                   handle.size,
                                   handle.serial,
                                   Map(handle.offset + handle.size, fd),
                                   handle.offset,
                                   CurrentContext(),
                                   false,
                                   static_cast<pid_t>(handle.process),
                                   1};
    close(fd);
    ++Model().counts["mappings"];
    ++Model().counts["handles opened"];
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
  return Call(__func__, Needs::kInit, [&](Lock& lock) {
    SynchronizeAll(lock, CurrentContext());
    Allocation* allocation = Find(pointer);
    if (allocation == nullptr || allocation->exporter == 0) return CUDA_ERROR_INVALID_VALUE;
    if (--allocation->opens == 0) Release(*allocation);
    return CUDA_SUCCESS;
  });
}

// The descriptor is of all memory, and its position says where the range starts.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr pointer, std::size_t size,
                                       CUmemRangeHandleType,
                                       unsigned long long) {  // NOLINT(google-runtime-int)
  return Call(__func__, Needs::kContext, [&] {
    const std::size_t offset = pointer - PointerOf(Own().visible);
    if (pointer % kPage != 0 || size % kPage != 0 || offset >= kArenaBytes)
      return CUDA_ERROR_INVALID_VALUE;
    const int fd = open(("/proc/self/fd/" + std::to_string(Own().fd)).c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
    lseek(fd, static_cast<off_t>(offset), SEEK_SET);
    Put(handle, fd);
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
}  // namespace towline::cuda_model
