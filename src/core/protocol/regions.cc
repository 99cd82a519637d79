#include "core/protocol/regions.h"

#include <sys/mman.h>

#include <cerrno>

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
                                                         const RegionOptions& options) {
  return Open(owner, std::unique_ptr<RegionCore>(new RegionCore(owner.context, memory)), options);
}

Result<std::unique_ptr<RegionCore>> RegionCore::Open(Owner owner,
                                                     std::unique_ptr<RegionCore> region,
                                                     const RegionOptions& options) {
  const MutableBytes memory = region->memory_;
  RegionKey& key = region->key_;
  key = {.worker = owner.worker,
         .size = memory.size(),
         .rights = options.rights,
         .atomics_by = options.atomics_by,
         .device = {.address = reinterpret_cast<std::uintptr_t>(memory.data()) % 8}};
  if (Status status = region->OpenToDevice(owner.registrar); !status.ok()) return status;
  do {
    if (Status status = DrawSecret(key.token); !status.ok()) return status;
  } while (!owner.context.regions.by_token.emplace(key.token[0], region.get()).second);
  region->revoked_ = false;
  if (region->shared_ != nullptr) {
    key.shared_at = region->shared_->place();
    Rights mapped = options.rights;
    // An atomic of the CPU's would not be atomic with the NIC's.
    if (options.atomics_by == AtomicsBy::kNic) mapped.atomic = false;
    region->shared_->Open(key.token, mapped);
  }
  return region;
}

Status RegionCore::OpenToDevice(Registrar* registrar) {
  const bool by_nic = key_.atomics_by == AtomicsBy::kNic;
  if (by_nic && (key_.device.address != 0 || key_.size % 8 != 0 || memory_.empty())) {
    return {Code::kInvalidArgument,
            "for atomics by the NIC, a region's address and size must be positive multiples of 8"};
  }
  if (registrar == nullptr && by_nic) {
    return {Code::kUnavailable, "atomics by the NIC need an RDMA transport; see `towline info`"};
  }
  if (registrar == nullptr || memory_.empty()) return {};

  Result<Registration> registration =
      registrar->Register(memory_, {key_.rights.get, key_.rights.put, key_.rights.atomic && by_nic},
                          Registrar::Lifetime::kRegion);
  if (!registration.ok()) {
    if (by_nic) return registration.status();
    context_.log(LogLevel::kWarning, "op=register leaves a region to be served by Progress: %s",
                 registration.status().ToString());
    return {};
  }
  registration_ = *std::move(registration);
  key_.transport = registrar->id();
  key_.device = registration_.key();
  return {};
}

Result<std::unique_ptr<RegionCore>> RegionCore::Allocate(Owner owner, std::size_t size,
                                                         const RegionOptions& options) {
  if (size == 0) return Register(owner, {}, options);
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

void RegionCore::Revoke() {
  if (std::exchange(revoked_, true)) return;
  context_.regions.by_token.erase(key_.token[0]);
  for (RegionUser& user : context_.regions.users) user.OnRevoked(*this);
  registration_ = {};
  if (shared_ != nullptr) shared_->Revoke();
}

}  // namespace towline::core
