#pragma once

#include <optional>

#include "provider/counter.h"
#include "provider/domain.h"

namespace towline::provider {

// It pins nothing. It says where a local buffer lies, and opens memory to the peers of all the
// domain's endpoints. Its descriptor is its own address.
class MemoryRegion : public Object<MemoryRegion, fid_mr> {
 public:
  static constexpr std::uint64_t kRemoteAccess = FI_REMOTE_READ | FI_REMOTE_WRITE;

  // Returns 0 or a negative FI_E*.
  static int Register(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags,
                      fid_mr** region);

  MemoryRegion(Domain& domain, const fi_mr_attr& attributes);

  Domain::Guard Lock() { return domain_->Lock(); }

  bool on_device() const { return on_device_; }
  // Empty unless it has all of `range`, and allows `access`.
  std::optional<MutableBytes> Locate(const fi_rma_iov& range, std::uint64_t access) const;
  void OnWritten(std::size_t bytes) {
    if (counter_) (*counter_)->Count(true, bytes);
  }

 private:
  static fi_ops* Calls();

  int Bind(::fid* other, std::uint64_t flags);
  int Control(int command, void* argument);
  void Revoke();

  Hold<Domain> domain_;
  // Not a span: MPI opens all memory as one region, for its dynamic windows.
  std::uintptr_t base_ = 0;
  std::uint64_t size_ = 0;
  std::uint64_t origin_ = 0;  // What peers call its first byte.
  std::uint64_t access_ = 0;  // Of peers.
  bool on_device_ = false;
  std::optional<Hold<Counter>> counter_;
};

}  // namespace towline::provider
