#include "provider/domain.h"

#include <algorithm>
#include <memory>

#include "provider/atomics.h"
#include "provider/counter.h"
#include "provider/endpoint.h"
#include "provider/info.h"
#include "provider/memory_region.h"

namespace towline::provider {
namespace {

int RegisterList(fid* domain, const iovec* buffers, std::size_t count, std::uint64_t access,
                 std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** region,
                 void* context) {
  const fi_mr_attr attributes{.mr_iov = buffers,
                              .iov_count = count,
                              .access = access,
                              .offset = offset,
                              .requested_key = key,
                              .context = context};
  return fi_mr_regattr(&Domain::From(domain), &attributes, flags, region);
}

constexpr auto kRegisterOne = [](fid* domain, const void* buffer, std::size_t size, auto... rest) {
  const iovec one{const_cast<void*>(buffer), size};  // NOLINT(*-const-cast)
  return RegisterList(domain, &one, 1, rest...);
};

}  // namespace

Domain::Domain(Fabric& fabric, const fi_info& info, void* context)
    : Object(FI_CLASS_DOMAIN, context),
      fabric_(fabric),
      capabilities_(CapabilitiesFor(info)),
      address_format_(info.addr_format),
      is_shared_(OrNone(info.domain_attr).threading != FI_THREAD_DOMAIN),
      has_basic_regions_(OrNone(info.domain_attr).mr_mode == kBasicRegions) {
  static constinit fi_ops_domain table = {
      .size = sizeof table,
      .av_open = Entry<&Domain::OpenAddressVector>::Call,
      .cq_open = Entry<&Domain::OpenCompletionQueue>::Call,
      .endpoint = Entry<&Domain::OpenEndpoint>::Call,
      .scalable_ep = kUnsupported,
      .cntr_open = Entry<&Domain::OpenCounter>::Call,
      .poll_open = kUnsupported,
      .stx_ctx = kUnsupported,
      .srx_ctx = kUnsupported,
      .query_atomic = [](fid_domain*, auto... rest) { return QueryAtomic(rest...); },
      .query_collective = kUnsupported};
  static constinit fi_ops_mr regions = {.size = sizeof regions,
                                        .reg = kRegisterOne,
                                        .regv = RegisterList,
                                        .regattr = Entry<&Domain::Register>::Call};
  ops = &table;
  mr = &regions;
}

int Domain::Join(Member& member) {
  for (WaitObject* driver : drivers_) {
    if (const int error = driver->Watch(member.worker()); error != 0) return error;
  }
  members_.push_back(&member);
  return 0;
}

void Domain::Leave(Member& member) {
  for (WaitObject* driver : drivers_) driver->Unwatch(member.worker());
  std::erase(members_, &member);
}

int Domain::DriveEndpointsBy(WaitObject& driver) {
  if (std::ranges::find(drivers_, &driver) == drivers_.end()) drivers_.push_back(&driver);
  for (Member* member : members_) {
    if (const int error = driver.Watch(member->worker()); error != 0) return error;
  }
  return 0;
}

void Domain::Forget(WaitObject& object) {
  std::erase(armed_, &object);
  std::erase(drivers_, &object);
}

// From the back, because one that rings leaves the list.
void Domain::Rearm() {
  for (std::size_t i = armed_.size(); i-- > 0;) armed_[i]->Rearm();
}

void Domain::InviteRetries() {
  has_refused_call_ = false;
  ++invitations_;
  while (!armed_.empty()) armed_.back()->Ring();
}

int Domain::OpenAddressVector(fi_av_attr* attributes, fid_av** vector, void* context) {
  if (attributes->name != nullptr || attributes->rx_ctx_bits != 0) return -FI_ENOSYS;
  if ((attributes->flags & ~FI_SYMMETRIC) != 0) return -FI_EBADFLAGS;
  if (attributes->type == FI_AV_UNSPEC) attributes->type = FI_AV_TABLE;
  *vector = new AddressVector(*this, context);
  return 0;
}

int Domain::OpenCompletionQueue(fi_cq_attr* attributes, fid_cq** queue, void* context) {
  if (!WaitObject::Supports(attributes->wait_obj)) return -FI_ENOSYS;
  if ((attributes->flags & ~FI_AFFINITY) != 0) return -FI_EBADFLAGS;
  if (attributes->format > FI_CQ_FORMAT_TAGGED) return -FI_EINVAL;
  if (attributes->format == FI_CQ_FORMAT_UNSPEC) attributes->format = FI_CQ_FORMAT_CONTEXT;
  *queue = new CompletionQueue(*this, *attributes, context);
  return 0;
}

int Domain::OpenCounter(fi_cntr_attr* attributes, fid_cntr** counter, void* context) {
  if (!Counter::Supports(*attributes)) return -FI_ENOSYS;
  if (attributes->flags != 0) return -FI_EBADFLAGS;
  *counter = new Counter(*this, *attributes, context);
  return 0;
}

int Domain::OpenEndpoint(fi_info* info, fid_ep** endpoint, void* context) {
  if (info == nullptr || !CanOffer(*info)) return -FI_EINVAL;
  auto opened = std::make_unique<RdmEndpoint>(*this, *info, context);
  if (const Status status = opened->Open(*info); !status.ok()) {
    Tell(status);
    return -ErrorNumber(status);
  }
  *endpoint = opened.release();
  return 0;
}

int Domain::Register(const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** region) {
  return MemoryRegion::Register(*this, *attributes, flags, region);
}

}  // namespace towline::provider
