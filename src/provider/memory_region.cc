#include "provider/memory_region.h"

#include <cstring>
#include <memory>

#include "provider/info.h"

namespace towline::provider {
namespace {

// Older programs have no such field, and those without FI_HMEM may leave anything in it.
unsigned InterfaceOf(const fi_mr_attr& attributes, const Domain& domain) {
  unsigned interface = FI_HMEM_SYSTEM;
  if (FI_VERSION_GE(domain.api_version(), FI_VERSION(1, 10))) {
    std::memcpy(&interface, &attributes.iface, sizeof interface);
  }
  return interface;
}

}  // namespace

int MemoryRegion::Register(Domain& domain, const fi_mr_attr& attributes, std::uint64_t flags,
                           fid_mr** region) {
  if ((flags & ~(FI_RMA_EVENT | FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC)) != 0) {
    return -FI_EBADFLAGS;
  }
  if (attributes.offset != 0) return -FI_EINVAL;
  if (domain.offers(FI_HMEM) && InterfaceOf(attributes, domain) > FI_HMEM_CUDA) return -FI_ENOSYS;
  auto made = std::make_unique<MemoryRegion>(domain, attributes);
  if (made->access_ != 0 && made->key == FI_KEY_NOTAVAIL) return -FI_EKEYREJECTED;
  const bool is_list = attributes.iov_count > 1;
  if (made->access_ != 0 && (is_list || !domain.regions().emplace(made->key, made.get()).second)) {
    if (domain.offers(FI_RMA | FI_ATOMIC)) return is_list ? -FI_EINVAL : -FI_ENOKEY;
    made->access_ = 0;  // A program of messages alone has no reason to choose its keys.
  }
  *region = made.release();
  return 0;
}

fi_ops* MemoryRegion::Calls() {
  static constinit fi_ops table = {.size = sizeof table,
                                   .close =
                                       [](::fid* handle) {
                                         From(handle).Revoke();
                                         return Close(handle);
                                       },
                                   .bind = Entry<&MemoryRegion::Bind>::Call,
                                   .control = Entry<&MemoryRegion::Control>::Call,
                                   .ops_open = kUnsupported};
  return &table;
}

// What the domain offers does not limit it: Open MPI opens one domain for its messages, and then
// makes endpoints for RMA in it.
MemoryRegion::MemoryRegion(Domain& domain, const fi_mr_attr& attributes)
    : Object(FI_CLASS_MR, attributes.context, Calls()),
      domain_(domain),
      access_(attributes.access & kRemoteAccess),
      on_device_(InterfaceOf(attributes, domain) == FI_HMEM_CUDA) {
  if (attributes.iov_count != 0) {
    base_ = reinterpret_cast<std::uintptr_t>(attributes.mr_iov->iov_base);
    size_ = attributes.mr_iov->iov_len;
  }
  mem_desc = this;
  key = attributes.requested_key;
  if (domain.has_basic_regions()) {
    origin_ = base_;
    key = domain.NewKey();
  }
}

std::optional<MutableBytes> MemoryRegion::Locate(const fi_rma_iov& range,
                                                 std::uint64_t access) const {
  const std::uint64_t offset = range.addr - origin_;
  if ((access & ~access_) != 0 || offset > size_ || range.len > size_ - offset) return {};
  // NOLINTNEXTLINE(*-int-to-ptr)
  return MutableBytes(reinterpret_cast<std::byte*>(base_ + offset), range.len);
}

int MemoryRegion::Bind(::fid* other, std::uint64_t flags) {
  if (other->fclass == FI_CLASS_EP) return 0;  // It serves every endpoint anyway.
  if (other->fclass != FI_CLASS_CNTR || counter_) return -FI_EINVAL;
  if (flags != FI_REMOTE_WRITE) return -FI_EBADFLAGS;
  Counter& counter = Counter::From(other);
  if (&counter.domain() != &*domain_) return -FI_EDOMAIN;
  if (const int error = domain_->DriveEndpointsBy(counter.wait_object()); error != 0) return error;
  counter_.emplace(counter);
  return 0;
}

// NOLINTNEXTLINE(*-to-static): Entry takes a member.
int MemoryRegion::Control(int command, void*) {
  return command == FI_ENABLE || command == FI_REFRESH ? 0 : -FI_ENOSYS;
}

void MemoryRegion::Revoke() {
  if (access_ == 0) return;
  const auto lock = Lock();
  domain_->regions().erase(key);
  for (Domain::Member* member : domain_->members()) member->OnRevoked(*this);
}

}  // namespace towline::provider
