#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/memory/gpu.h"
#include "gpu/cuda/blocking_calls.h"
#include "gpu/cuda/context_handle.h"
#include "gpu/cuda/copy_kernel.h"

namespace towline::cuda {

// One of the application's CUDA contexts, with a worker's own streams and events in it. The
// application may reset it at any time, after which every call fails.
class Context final : public core::Gpu {
 public:
  Context(const ContextHandle& handle, BlockingCalls& blocking);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() override;

  const std::string& pci_address() const override { return pci_address_; }

  Result<Event> Start(Direction direction, const core::CopyList& copies) override;
  void Wipe(const core::CopyList& copies) override;
  Result<Event> Mark(void* stream) override;
  std::optional<Status> Query(const Event& event) override;
  Status Await(const Event& event) override;
  void RunAfter(const Event& copies, absl::AnyInvocable<void()> task) override;
  void Recycle(const Event& event) override;

  Result<std::shared_ptr<std::byte>> AllocatePinned(std::size_t size) override;

  Result<core::IpcHandle> Export(const std::byte* address) override;
  Result<std::shared_ptr<const std::byte>> Import(const core::IpcHandle& handle) override;

  void PrepareForRdma(Bytes memory) override;
  Result<DmaBuf> ExportDmaBuf(Bytes memory) override;

 private:
  CUresult Within(auto calls) const { return handle_.Within(calls); }
  CUresult Open(CUstream& stream) const;
  CUresult Enqueue(Direction direction, const core::CopyList& copies, CUstream stream);
  CUresult Record(CUstream stream, Event& event);
  void DrainCopies() const;

  const Library& cuda_;
  const ContextHandle handle_;
  BlockingCalls& blocking_;
  CopyKernel kernel_{handle_, blocking_};
  // Memory of another GPU of this process is not mapped when it is imported.
  bool kernel_reaches_imports_ = true;
  std::string pci_address_;
  // Each is made on first use. A callback holds up its stream, so those have one of their own.
  std::array<CUstream, 3> for_copies_{};
  CUstream for_callbacks_ = nullptr;
  std::vector<CUevent> idle_events_;  // It never grows, so that recycling needs no memory.
};

}  // namespace towline::cuda
