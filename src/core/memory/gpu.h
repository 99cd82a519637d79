// The contract between the core and a GPU's driver. The core never reads a GPU's memory itself.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/base/unique_fd.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline::core {

// Copies that take effect in any order. Three lists, as a driver takes them.
struct CopyList {
  std::vector<std::byte*> to;
  std::vector<const std::byte*> from;
  std::vector<std::size_t> sizes;
};

// Names one allocation to other processes on this host.
struct IpcHandle {
  std::uint64_t process = 0;  // Random.
  std::uint64_t serial = 0;   // Unlike its address, never reused within that process.
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::array<std::byte, 64> opaque{};  // The driver's.
};

// One GPU, as one worker uses it. Any thread may call it, one at a time. Giving back what it has
// pinned or imported does not wait for the application's work on it.
class Gpu {
 public:
  // Copies in different directions overlap. kFromPeer is from what it has imported to its own
  // memory.
  enum class Direction : std::uint8_t { kToHost, kToGpu, kFromPeer };

  // A point in a stream of work. Those of one stream are reached in order.
  struct Event {
    void* handle = nullptr;  // Null if it has been reached already. Otherwise Recycle it.
    std::uint64_t stream = 0;
  };

  struct DmaBuf {
    UniqueFd fd;
    std::uint64_t offset = 0;  // Of the memory that was asked for.
  };

  virtual ~Gpu() = default;

  // As "0000:3b:00.0".
  virtual const std::string& pci_address() const = 0;

  // The copies wait for nothing but earlier ones, so they end in a bounded time. If it fails, none
  // of them is still running. It needs no memory.
  virtual Result<Event> Start(Direction direction, const CopyList& copies) = 0;
  // Fills their destinations with zeros, and waits for that.
  virtual void Wipe(const CopyList& copies) = 0;
  // The present end of one of the application's streams.
  virtual Result<Event> Mark(void* stream) = 0;
  // None until it has been reached.
  virtual std::optional<Status> Query(const Event& event) = 0;
  virtual Status Await(const Event& event) = 0;
  // Runs `task` on a thread of the driver's, once the copies have ended in any way.
  virtual void RunAfter(const Event& copies, absl::AnyInvocable<void()> task) = 0;
  virtual void Recycle(const Event& event) = 0;

  // Host memory that every GPU can copy to and from in the background.
  virtual Result<std::shared_ptr<std::byte>> AllocatePinned(std::size_t size) = 0;

  // Of the allocation that `address` lies in. Not every kind has one.
  virtual Result<IpcHandle> Export(const std::byte* address) = 0;
  // Returns its start. It stays mapped as long as that pointer.
  virtual Result<std::shared_ptr<const std::byte>> Import(const IpcHandle& handle) = 0;

  // Before a NIC gets that memory by either way.
  virtual void PrepareForRdma(Bytes memory) = 0;
  virtual Result<DmaBuf> ExportDmaBuf(Bytes memory) = 0;
};

// Finds a worker's GPUs, and owns them.
class GpuDriver {
 public:
  struct Allocation {
    Gpu* gpu = nullptr;  // Null for host memory.
    Bytes bytes{};
  };

  virtual ~GpuDriver() = default;

  // Until the application has done that, it has no GPU memory and no streams.
  virtual bool initialized() = 0;
  virtual Result<Allocation> Locate(const std::byte* address) = 0;
  // The calling thread's, or null.
  virtual Result<Gpu*> Current() = 0;
  virtual Result<Gpu*> OfStream(void* stream) = 0;
};

// Null unless this build has one, and the application has loaded its library.
std::unique_ptr<GpuDriver> FindGpuDriver();

}  // namespace towline::core
