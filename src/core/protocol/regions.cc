#include "core/protocol/regions.h"

#include <sys/mman.h>

#include <cerrno>

#include "core/base/format.h"
#include "core/base/random.h"
#include "core/protocol/context.h"

namespace towline::core {

const RegionCore* RegionTable::Find(const RegionToken& token) const {
  const auto found = by_token.find(token[0]);
  return found != by_token.end() && found->second->key().token[1] == token[1] ? found->second
                                                                              : nullptr;
}

void RegionTable::RevokeAll() {
  for (const auto& [token, region] : std::exchange(by_token, {})) region->Revoke();
}

Result<std::unique_ptr<RegionCore>> RegionCore::Register(Owner owner, MutableBytes memory,
                                                         const RegionOptions& options,
                                                         GpuBuffers* gpu) {
  std::unique_ptr<RegionCore> region(new RegionCore(owner.context, memory));
  if (gpu != nullptr) region->gpu_ = std::make_shared<GpuBuffers>(std::move(*gpu));
  return Open(owner, std::move(region), options);
}

Result<std::unique_ptr<RegionCore>> RegionCore::Open(Owner owner,
                                                     std::unique_ptr<RegionCore> region,
                                                     const RegionOptions& options) {
  Status status = region->Describe(owner.worker, options);
  if (!status.ok()) return status;
  if (owner.registrar == nullptr && options.atomics_by == AtomicsBy::kNic) {
    return Status(Code::kUnavailable,
                  "atomics by the NIC need an RDMA transport; see `towline info`");
  }
  if (owner.registrar != nullptr && !region->memory_.empty()) {
    Gpu* const gpu = region->gpu_ == nullptr ? nullptr : &region->gpu_->any_gpu();
    status = region->OpenToDevice(
        owner.registrar->id(), owner.registrar->Register(region->memory_, region->device_rights(),
                                                         Registrar::Lifetime::kRegion, gpu));
  }
  if (status.ok()) status = region->Publish();
  if (!status.ok()) return status;
  return region;
}

Result<std::unique_ptr<RegionCore>> RegionCore::Lease(std::size_t offset, std::size_t size,
                                                      Rights rights) {
  Status status = CheckLease(offset, size, rights);
  if (!status.ok()) return status;
  const MutableBytes part = memory_.subspan(offset, size);
  std::unique_ptr<RegionCore> lease(new RegionCore(context_, part));
  lease->gpu_ = gpu_;
  // Without atomics, it need not be aligned for the NIC's.
  status =
      lease->Describe(key_.worker, {rights, rights.atomic ? key_.atomics_by : AtomicsBy::kCpu});
  if (status.ok() && registration_ && size != 0) {
    status = lease->OpenToDevice(key_.transport, registration_.Lease(part, lease->device_rights()),
                                 this);
  }
  if (status.ok() && shared_ != nullptr) {
    Result<std::unique_ptr<SharedPages>> pages = shared_->Lease(part);
    status = pages.status();
    lease->shared_ = std::move(*pages);
  }
  if (status.ok()) status = lease->Publish();
  if (!status.ok()) return status;
  lease->lessor_ = this;
  leases_.PushBack(*lease);
  ++context_.regions.leases;
  return lease;
}

Status RegionCore::CheckLease(std::size_t offset, std::size_t size, Rights rights) const {
  if (revoked_) return {Code::kStaleHandle, "the region has been revoked"};
  if (size > memory_.size() || offset > memory_.size() - size) {
    return {Code::kInvalidArgument,
            Formatted("a lease of %d bytes at offset %d passes the end of a region of %d", size,
                      offset, memory_.size())};
  }
  const Rights& own = key_.rights;
  if ((rights.get && !own.get) || (rights.put && !own.put) || (rights.atomic && !own.atomic)) {
    return {Code::kInvalidArgument, "a lease cannot allow what its region does not"};
  }
  if (context_.regions.leases == kMaxLeases) {
    return {Code::kLimit, Formatted("a worker can have up to %d leases at a time", kMaxLeases)};
  }
  return {};
}

Status RegionCore::Describe(WorkerId worker, const RegionOptions& options) {
  key_ = {.worker = worker,
          .size = memory_.size(),
          .rights = options.rights,
          .atomics_by = options.atomics_by,
          .device = {.address = reinterpret_cast<std::uintptr_t>(memory_.data()) % 8},
          .on_gpu = gpu_ != nullptr};
  if (options.atomics_by == AtomicsBy::kNic &&
      (key_.device.address != 0 || key_.size % 8 != 0 || memory_.empty())) {
    return {Code::kInvalidArgument,
            "for atomics by the NIC, a region's address and size must be positive multiples of 8"};
  }
  return {};
}

Rights RegionCore::device_rights() const {
  const auto& [get, put, atomic] = key_.rights;
  return {get, put, atomic && key_.atomics_by == AtomicsBy::kNic};
}

Status RegionCore::OpenToDevice(TransportId transport, Result<Registration> registration,
                                RegionCore* lessor) {
  if (!registration.ok()) {
    if (key_.atomics_by == AtomicsBy::kNic) return registration.status();
    if (lessor != nullptr && std::exchange(lessor->warned_of_leases_, true)) return {};
    const bool warn = context_.regions.warnings.Admit(context_.clock->Now());
    context_.log(warn ? LogLevel::kWarning : LogLevel::kInfo,
                 "op=register leaves %s to be served by Progress: %s",
                 lessor == nullptr ? "a region" : "a lease, and perhaps later ones of its region,",
                 registration.status().ToString());
    return {};
  }
  registration_ = *std::move(registration);
  key_.transport = transport;
  key_.device = registration_.key();
  return {};
}

// Gives it a token, by which our software and the peers that map it know it.
Status RegionCore::Publish() {
  do {
    if (Status status = DrawSecret(key_.token); !status.ok()) return status;
  } while (!context_.regions.by_token.emplace(key_.token[0], this).second);
  revoked_ = false;
  if (shared_ == nullptr) return {};
  key_.shared_at = shared_->place();
  Rights mapped = key_.rights;
  // An atomic of the CPU's would not be atomic with the NIC's.
  if (key_.atomics_by == AtomicsBy::kNic) mapped.atomic = false;
  shared_->Open(key_.token, mapped);
  return {};
}

Result<std::unique_ptr<RegionCore>> RegionCore::Allocate(Owner owner, std::size_t size,
                                                         const RegionOptions& options) {
  if (size == 0) return Register(owner, {}, options, nullptr);
  for (Transport* transport : owner.transports) {
    std::unique_ptr<SharedPages> pages = transport->AllocateShared(size);
    if (pages == nullptr) continue;
    std::unique_ptr<RegionCore> region(new RegionCore(owner.context, pages->bytes()));
    region->shared_ = std::move(pages);
    return Open(owner, std::move(region), options);
  }
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    const int error = errno;
    return Status(Code::kUnavailable, "cannot allocate a region of " + FormatSize(size), error);
  }
  std::unique_ptr<RegionCore> region(
      new RegionCore(owner.context, {static_cast<std::byte*>(memory), size}));
  region->owns_private_pages_ = true;
  return Open(owner, std::move(region), options);
}

RegionCore::~RegionCore() {
  Revoke();
  if (owns_private_pages_) munmap(memory_.data(), memory_.size());
}

// Leases go before what they lie in. A chain of them may be too long for recursion.
void RegionCore::Revoke() {
  for (RegionCore* next = this; !revoked_;) {
    while (!next->leases_.empty()) next = next->leases_.front();
    std::exchange(next, next->lessor_)->Close();
  }
}

void RegionCore::Close() {
  revoked_ = true;
  context_.regions.by_token.erase(key_.token[0]);
  for (RegionUser& user : context_.regions.users) user.OnRevoked(*this);
  registration_ = {};
  if (shared_ != nullptr) shared_->Revoke();
  if (std::exchange(lessor_, nullptr) == nullptr) return;
  shared_.reset();
  Unlink();
  --context_.regions.leases;
}

}  // namespace towline::core
