#include "core/protocol/regions.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "core/protocol/context.h"

namespace towline::core {
namespace {

template <typename Word>
Word Update(const Work& atomic, std::byte* address) {
  const std::atomic_ref word(*reinterpret_cast<Word*>(address));
  Word old = word.load();
  while (!word.compare_exchange_weak(old, static_cast<Word>(Apply(atomic, old)))) {
  }
  return old;
}

}  // namespace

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
  std::unique_ptr<RegionCore> region(new RegionCore(owner.context, memory));
  RegionKey& key = region->key_;
  key = {.worker = owner.worker,
         .size = memory.size(),
         .rights = {options.get, options.put, options.atomic},
         .atomics_by = options.atomics_by,
         .device = {.address = reinterpret_cast<std::uintptr_t>(memory.data()) % 8}};
  if (Status status = region->OpenToDevice(owner.registrar); !status.ok()) return status;
  do {
    if (getentropy(&key.token, sizeof key.token) != 0) {
      return Status(Code::kUnavailable, "cannot draw random numbers", errno);
    }
  } while (!owner.context.regions.by_token.emplace(key.token[0], region.get()).second);
  region->revoked_ = false;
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
                          Registrar::Term::kRegion);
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
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    const int error = errno;
    return Status(Code::kUnavailable, "cannot allocate a region of " + FormatSize(size), error);
  }
  auto region = Register(owner, {static_cast<std::byte*>(memory), size}, options);
  if (region.ok()) {
    (*region)->owns_memory_ = true;
  } else {
    munmap(memory, size);
  }
  return region;
}

RegionCore::~RegionCore() {
  Revoke();
  if (owns_memory_) munmap(memory_.data(), memory_.size());
}

void RegionCore::Revoke() {
  if (std::exchange(revoked_, true)) return;
  context_.regions.by_token.erase(key_.token[0]);
  for (RegionUser& user : context_.regions.users) user.OnRevoked(*this);
  registration_ = {};
}

Verdict Judge(const RegionKey& key, const Work& work) {
  if (work.size > key.size || work.offset > key.size - work.size) return Verdict::kOutOfBounds;
  bool allowed = work.kind == Work::Kind::kPut ? key.rights.put : key.rights.get;
  if (work.kind == Work::Kind::kAtomic) {
    allowed = key.rights.atomic && (key.device.address + work.offset) % work.size == 0;
  }
  return allowed ? Verdict::kDone : Verdict::kForbidden;
}

Status Explain(Verdict verdict) {
  const auto untouched = [](const char* why) {
    return Status(Code::kRemoteAccess, why).WithDelivery(Delivery::kNotDelivered);
  };
  switch (verdict) {
    case Verdict::kDone: return {};
    case Verdict::kNoRegion: return untouched("the key is wrong, or has been revoked");
    case Verdict::kOutOfBounds: return untouched("the access passes the end of the region");
    case Verdict::kForbidden: return untouched("the key does not allow this operation");
    case Verdict::kCutShort: break;
  }
  return Status(Code::kRemoteAccess, "the region was revoked during the put")
      .WithDelivery(Delivery::kUnknown);
}

std::uint64_t Apply(const Work& atomic, std::uint64_t old) {
  switch (atomic.op) {
    case AtomicOp::kAdd: return old + atomic.operand;
    case AtomicOp::kSwap: return atomic.operand;
    case AtomicOp::kCompareSwap: return old == atomic.expected ? atomic.operand : old;
    case AtomicOp::kAnd: return old & atomic.operand;
    case AtomicOp::kOr: return old | atomic.operand;
    case AtomicOp::kXor: break;
  }
  return old ^ atomic.operand;
}

std::uint64_t ExecuteAtomic(const Work& atomic, std::byte* word) {
  return atomic.size == 4 ? Update<std::uint32_t>(atomic, word)
                          : Update<std::uint64_t>(atomic, word);
}

}  // namespace towline::core
