#include "transport/ib_common/memory.h"

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "core/base/random.h"
#include "towline/options.h"

namespace towline::ib {
namespace {

constexpr unsigned kRemoteChange = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

std::uintptr_t TrueAddress(Bytes memory) { return reinterpret_cast<std::uintptr_t>(memory.data()); }

unsigned RemoteAccessOf(Rights rights) {
  return FlagIf(rights.get, IBV_ACCESS_REMOTE_READ) | FlagIf(rights.put, IBV_ACCESS_REMOTE_WRITE) |
         FlagIf(rights.atomic, IBV_ACCESS_REMOTE_ATOMIC);
}

// A program may watch for one put to learn that an earlier one has landed, so peers' writes must
// keep their order on the bus. All else is used only after a completion, which no write passes.
unsigned RegistrationFlags(unsigned remote_access) {
  return remote_access | ((remote_access & kRemoteChange) != 0 ? IBV_ACCESS_LOCAL_WRITE
                                                               : IBV_ACCESS_RELAXED_ORDERING);
}

Status CannotRegister(Bytes memory) {
  const int error = errno;
  return VerbsFailure("register " + FormatSize(memory.size()), error);
}

}  // namespace

bool Memory::Grant::Covers(Bytes part) const {
  return TrueAddress(part) - TrueAddress(memory) + part.size() <= memory.size();
}

std::uint64_t Memory::Grant::AddressOf(Bytes part) const {
  return address + (TrueAddress(part) - TrueAddress(memory));
}

std::uint32_t Memory::Grant::remote_key() const {
  if (registration != nullptr) return registration->rkey;
  return pinned != nullptr ? pinned->rkey : window->handle->rkey;
}

Result<core::Registration> Memory::Register(MutableBytes memory, Rights rights, Lifetime lifetime,
                                            core::Gpu* gpu) {
  if (rights.atomic && device_.limits().atomic_cap == IBV_ATOMIC_NONE) {
    return Status(Code::kUnavailable, device_.port().device + " cannot execute atomics");
  }
  return Issue(lifetime == Lifetime::kRegion
                   ? OpenRegion(memory, DrawAddress(memory), RemoteAccessOf(rights), gpu)
                   : OpenPart(RegionAround(memory), memory, {}, RemoteAccessOf(rights), gpu));
}

std::size_t Memory::GpuWindowBytes(Bytes run, core::Gpu& gpu, std::size_t usual) {
  const Grant* region = RegionAround(run.first(usual));
  if (region != nullptr && region->takes_windows) return usual;
  return gpu_direct_.IsWorthRegistering(run, gpu) ? std::min(run.size(), GpuDirect::kWindowBytes)
                                                  : 0;
}

// It is a region that no peer may use, so other ports mirror it like any.
core::Registration Memory::RegisterForWork(MutableBytes memory, core::Gpu& gpu) {
  if (first_ != nullptr) return first_->RegisterForWork(memory, gpu);
  if (!gpu_direct_.IsWorthRegistering(memory, gpu) || HasRegionAround(memory)) return {};
  return *Register(memory, {}, Lifetime::kRegion, &gpu);
}

Result<core::Registration> Memory::Issue(const Result<Grant*>& grant) {
  if (!grant.ok()) return grant.status();
  return core::Registration(*this, *grant, {(*grant)->address, (*grant)->remote_key(), port_});
}

// A lease is meant to keep its holder from the rest of the region.
Result<core::Registration> Memory::Lease(void* handle, MutableBytes part, Rights rights) {
  auto* whole = static_cast<Grant*>(handle);
  Grant* region = whole->window != nullptr ? whole->region : whole;
  return Issue(OpenPart(device_.quirks().enforces_windows ? region : nullptr, part, {},
                        RemoteAccessOf(rights), whole->gpu));
}

std::optional<std::uint32_t> Memory::KeyFor(void* first_ports_handle) {
  Grant& original = *static_cast<Grant*>(first_ports_handle);
  const Grant* grant = first_ == nullptr ? &original : MirrorOf(original);
  if (grant == nullptr || grant->address != original.address) return std::nullopt;
  return grant->remote_key();
}

// Null if there cannot be one.
Memory::Grant* Memory::MirrorOf(Grant& original) {
  for (const auto& [memory, mirror] : original.mirrors) {
    if (memory == this) return mirror;
  }
  const std::uint64_t address =
      device_.quirks().takes_any_iova ? original.address : TrueAddress(original.memory);
  const unsigned access = original.access & ~unsigned{IBV_ACCESS_REMOTE_ATOMIC};
  const bool as_window = original.window != nullptr && device_.quirks().enforces_windows;
  Grant* region = as_window ? MirrorOf(*original.region) : nullptr;
  Grant*& mirror = original.mirrors.emplace_back(this, nullptr).second;
  const Result<Grant*> opened =
      original.registration != nullptr
          ? OpenRegion(original.memory, address, access, original.gpu)
          : OpenPart(region, original.memory, address, access, original.gpu);
  if (!opened.ok()) {
    runtime_.log(LogLevel::kInfo, "op=register leaves a region off port %s: %s",
                 device_.port().name(), opened.status().ToString());
  }
  return mirror = *opened;
}

Result<Memory::Grant*> Memory::OpenRegion(MutableBytes memory, std::uint64_t address,
                                          unsigned access, core::Gpu* gpu) {
  const auto attempt = [&](unsigned more) {
    return MrPtr(Verbs().ibv_reg_mr_iova2(device_.domain(), memory.data(), memory.size(), address,
                                          RegistrationFlags(access) | more));
  };
  // Receives and windows need pages that can be written, whatever peers may do.
  unsigned flags = IBV_ACCESS_LOCAL_WRITE | FlagIf(windows_.Open(), IBV_ACCESS_MW_BIND);
  MrPtr registration;
  if (gpu == nullptr) {
    registration = attempt(flags);
  } else {
    auto on_gpu = gpu_direct_.Register(memory, *gpu, address, RegistrationFlags(access) | flags);
    if (!on_gpu.ok()) return on_gpu.status();
    registration = std::move(on_gpu->registration);
    flags = on_gpu->flags;
  }
  const bool writable = registration != nullptr;
  if (!writable && (access & kRemoteChange) == 0) registration = attempt(0);
  if (registration == nullptr) return CannotRegister(memory);

  Grant& region =
      regions_.emplace(std::piecewise_construct, std::tuple(memory.data()), std::tuple())->second;
  region.memory = memory;
  region.address = address;
  region.gpu = gpu;
  region.access = access;
  region.registration = std::move(registration);
  region.writable = writable;
  region.takes_windows = writable && (flags & IBV_ACCESS_MW_BIND) != 0;
  return &region;
}

// `address` is for a part that gets no window. By default one is drawn.
Result<Memory::Grant*> Memory::OpenPart(Grant* region, MutableBytes part,
                                        std::optional<std::uint64_t> address, unsigned access,
                                        core::Gpu* gpu) {
  auto& grant = runtime_.pool.New<Grant>();
  absl::Cleanup undo = [&] { runtime_.pool.Delete(grant); };
  grant.memory = part;
  grant.gpu = gpu;
  grant.access = access;
  if (region != nullptr && region->takes_windows) {
    grant.address = region->AddressOf(part);
    grant.window = windows_.Bind({region->registration.get(), grant.address, part.size(), access});
    if (grant.window == nullptr && !std::exchange(warned_of_windows_, true)) {
      runtime_.log(LogLevel::kWarning,
                   "op=register cannot bind a memory window of %s, and registers it",
                   FormatSize(part.size()));
    }
  }
  if (grant.window != nullptr) {
    grant.region = region;
    region->parts.PushBack(grant);
  } else {
    grant.address = address ? *address : DrawAddress(part);
    if (gpu == nullptr) {
      grant.pinned = PinAt(part, grant.address, RegistrationFlags(access));
    } else {
      auto on_gpu = gpu_direct_.Register(part, *gpu, grant.address, RegistrationFlags(access));
      if (!on_gpu.ok()) return on_gpu.status();
      grant.pinned = Pinned(on_gpu->registration.release(), {nullptr});
    }
    if (grant.pinned == nullptr) return CannotRegister(part);
  }
  std::move(undo).Cancel();
  return &grant;
}

// Devices reuse their 32-bit keys. At a random address, a stale or guessed key misses the memory
// that has it now, and no pointer goes on the wire. The low bits stay, for huge pages.
std::uint64_t Memory::DrawAddress(Bytes memory) const {
  constexpr std::uint64_t kKeptBits = (std::uint64_t{1} << 21) - 1;
  if (!device_.quirks().takes_any_iova) return TrueAddress(memory);
  return ((core::DrawRandom() >> 1) & ~kKeptBits) | (TrueAddress(memory) & kKeptBits);
}

bool Memory::HasLapsed(void* handle) const {
  const Grant& grant = *static_cast<Grant*>(handle);
  return grant.pinned == nullptr && grant.window == nullptr;
}

void Memory::OnPeerDone(void* handle) {
  static_cast<Grant*>(handle)->key = MemoryWindows::Key::kForgotten;
}

void Memory::Revoke(void* handle) {
  Grant& grant = *static_cast<Grant*>(handle);
  for (const auto& [memory, mirror] : grant.mirrors) {
    if (mirror != nullptr) memory->Revoke(mirror);
  }
  if (grant.registration == nullptr) {
    if (grant.window != nullptr) Unbind(grant);
    return runtime_.pool.Delete(grant);
  }
  // Messages may still be on their way from it. Their receivers then ask for them again.
  while (Grant* part = grant.parts.front()) Unbind(*part);
  for (User& user : users_) user.Release(grant.memory);
  auto entry = regions_.lower_bound(grant.memory.data());
  while (&entry->second != &grant) ++entry;
  regions_.erase(entry);
}

void Memory::Unbind(Grant& part) {
  part.Unlink();
  windows_.Unbind(*std::exchange(part.window, nullptr), *part.region->registration, part.address,
                  part.key);
}

Memory::Grant* Memory::RegionAround(Bytes memory) {
  if (first_ == nullptr) return OwnRegionAround(memory);
  Grant* original = first_->OwnRegionAround(memory);
  return original == nullptr ? nullptr : MirrorOf(*original);
}

// Of overlapping regions it tries only the one that starts last; a miss costs time, not safety.
Memory::Grant* Memory::OwnRegionAround(Bytes memory) {
  auto entry = regions_.upper_bound(memory.data());
  if (entry == regions_.begin()) return nullptr;
  Grant& region = (--entry)->second;
  return region.Covers(memory) ? &region : nullptr;
}

bool Memory::PrefersWindow(Bytes run, CopyOrRegister& choice) {
  const Grant* region = RegionAround(run);
  return (region != nullptr && region->takes_windows) || ShouldPin(run, choice);
}

bool Memory::HasRegionWithoutWindows(Bytes memory) {
  const Grant* region = RegionAround(memory);
  return region != nullptr && !region->takes_windows;
}

Memory::Found Memory::Find(Bytes memory, bool for_writing, User& user) {
  const Grant* region = RegionAround(memory);
  if (region == nullptr || (for_writing && !region->writable)) return {};
  if (!user.linked()) users_.PushBack(user);
  return {region->registration.get(),
          {region->AddressOf(memory), static_cast<std::uint32_t>(memory.size()),
           region->registration->lkey}};
}

Memory::Pinned Memory::Pin(MutableBytes memory, bool for_writing) {
  return PinAt(memory, TrueAddress(memory),
               RegistrationFlags(0) | FlagIf(for_writing, IBV_ACCESS_LOCAL_WRITE));
}

Memory::Pinned Memory::PinAt(MutableBytes memory, std::uint64_t address, unsigned access) {
  const core::Instant start = runtime_.clock->Now();
  Pinned pinned(
      Verbs().ibv_reg_mr_iova2(device_.domain(), memory.data(), memory.size(), address, access),
      Deregister{this});
  if (pinned != nullptr) costs_.OnRegistered(memory.size(), runtime_.clock->Now() - start);
  return pinned;
}

void Memory::Deregister::operator()(ibv_mr* registration) const {
  if (memory == nullptr) return Destroyer<&VerbsLibrary::ibv_dereg_mr>()(registration);
  const core::Clock& clock = *memory->runtime_.clock;
  const std::size_t size = registration->length;
  const core::Instant start = clock.Now();
  Verbs().ibv_dereg_mr(registration);
  memory->costs_.OnDeregistered(size, clock.Now() - start);
}

}  // namespace towline::ib
