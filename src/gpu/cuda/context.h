#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/memory/gpu.h"
#include "gpu/cuda/library.h"

namespace towline::cuda {

// One of the application's CUDA contexts, with a worker's own streams and events in it. The
// application may reset it at any time, after which every call fails.
class Context final : public core::Gpu {
 public:
  using Id = unsigned long long;  // NOLINT(google-runtime-int)

  Context(const Library& cuda, CUcontext handle, Id id);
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

  Status Pin(MutableBytes memory) override;
  void Unpin(MutableBytes memory) override;

  Result<core::IpcHandle> Export(const std::byte* address) override;
  Result<std::shared_ptr<const std::byte>> Import(const core::IpcHandle& handle) override;

  void PrepareForRdma(Bytes memory) override;
  Result<DmaBuf> ExportDmaBuf(Bytes memory) override;

 private:
  template <typename Calls>
  CUresult Within(Calls calls) const;
  CUresult Open(CUstream& stream) const;
  CUresult Enqueue(const core::CopyList& copies, CUstream stream) const;
  CUresult Record(CUstream stream, Event& event);
  void DrainCopies() const;

  const Library& cuda_;
  const CUcontext handle_;  // NOLINT(misc-misplaced-const)
  const Id id_;
  std::string pci_address_;
  // Each is made on first use. A callback holds up its stream, so those have one of their own.
  std::array<CUstream, 2> for_copies_{};
  CUstream for_callbacks_ = nullptr;
  std::vector<CUevent> idle_events_;  // It never grows, so that recycling needs no memory.
};

}  // namespace towline::cuda
