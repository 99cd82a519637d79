#include "transport/ib_common/memory.h"

#include <cerrno>

#include "core/base/random.h"
#include "towline/options.h"

namespace towline::ib {
namespace {

std::uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

Result<core::Registration> Memory::Register(MutableBytes memory, Rights rights, Lifetime lifetime) {
  if (rights.atomic && device_.limits().atomic_cap == IBV_ATOMIC_NONE) {
    return Status(Code::kUnavailable, device_.port().device + " cannot execute atomics");
  }
  const bool writable = rights.put || rights.atomic;
  const unsigned access =
      FlagIf(writable, IBV_ACCESS_LOCAL_WRITE) | FlagIf(rights.get, IBV_ACCESS_REMOTE_READ) |
      FlagIf(rights.put, IBV_ACCESS_REMOTE_WRITE) | FlagIf(rights.atomic, IBV_ACCESS_REMOTE_ATOMIC);
  // Devices reuse their 32-bit keys. At a random address, a stale or guessed key misses the memory
  // that has it now, and no pointer goes on the wire. The low bits stay, for huge pages.
  constexpr std::uint64_t kKeptBits = (std::uint64_t{1} << 21) - 1;
  const std::uint64_t address =
      ((core::DrawRandom() >> 1) & ~kKeptBits) | (AddressOf(memory.data()) & kKeptBits);
  MrPtr registration(
      Verbs().ibv_reg_mr_iova2(device_.domain(), memory.data(), memory.size(), address, access));
  if (registration == nullptr) {
    const int error = errno;
    return VerbsFailure("register " + FormatSize(memory.size()), error);
  }
  if (lifetime == Lifetime::kRegion) {
    regions_.emplace(AddressOf(memory.data()), Region{registration.get(), address, writable});
  }
  const std::uint32_t key = registration->rkey;
  return core::Registration(*this, registration.release(), {address, key});
}

void Memory::Revoke(void* handle) {
  const MrPtr registration(static_cast<ibv_mr*>(handle));
  for (auto [entry, end] = regions_.equal_range(AddressOf(registration->addr)); entry != end;
       ++entry) {
    if (entry->second.registration != registration.get()) continue;
    for (User& user : users_) {
      user.Release({static_cast<std::byte*>(registration->addr), registration->length});
    }
    regions_.erase(entry);
    break;
  }
}

// Of overlapping regions it tries only the one that starts last; a miss costs time, not safety.
Memory::Found Memory::Find(Bytes memory, bool for_writing, User& user) {
  auto entry = regions_.upper_bound(AddressOf(memory.data()));
  if (entry == regions_.begin()) return {};
  auto& [start, region] = *--entry;
  const std::uint64_t offset = AddressOf(memory.data()) - start;
  if (offset + memory.size() > region.registration->length || (for_writing && !region.writable)) {
    return {};
  }
  if (!user.linked()) users_.PushBack(user);
  return {region.registration,
          {region.address + offset, static_cast<std::uint32_t>(memory.size()),
           region.registration->lkey}};
}

MrPtr Memory::Pin(MutableBytes memory, bool for_writing) const {
  return MrPtr(Verbs().ibv_reg_mr_iova2(device_.domain(), memory.data(), memory.size(),
                                        AddressOf(memory.data()),
                                        FlagIf(for_writing, IBV_ACCESS_LOCAL_WRITE)));
}

}  // namespace towline::ib
