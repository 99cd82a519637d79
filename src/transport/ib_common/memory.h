#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/runtime.h"
#include "core/lane/remote_access.h"
#include "transport/ib_common/copy_or_register.h"
#include "transport/ib_common/gpu_direct.h"
#include "transport/ib_common/memory_windows.h"

namespace towline::ib {

// Registers the application's memory. A registration pins pages, not addresses, so one is reused
// only while a region vouches for the mapping. Nothing else is cached.
//
// Part of a region is opened to peers through a memory window, if the device has those. Anything
// else gets a registration of its own.
//
// Each port has one. Regions and leases belong to that of the first port, and another port's
// mirrors them when it is first asked for them.
class Memory final : public core::Registrar {
 public:
  // Local work that uses regions in place.
  class User : public core::ListLink<User> {
   public:
    // Stop using that memory now: its region is about to be deregistered.
    virtual void Release(Bytes memory) = 0;

   protected:
    ~User() = default;

    static bool Overlap(Bytes one, Bytes other) {
      return one.data() < other.data() + other.size() && other.data() < one.data() + one.size();
    }
  };

  // The region that covers a buffer, if any, and the buffer as a work request names it.
  struct Found {
    const ibv_mr* region = nullptr;  // Null if there is none.
    ibv_sge description{};
  };

  struct Deregister {
    void operator()(ibv_mr* registration) const;
    Memory* memory;  // Null if its cost does not count.
  };
  // A registration whose cost counts for ShouldPin.
  using Pinned = std::unique_ptr<ibv_mr, Deregister>;

  // `first` is null for the first port, and must outlive this.
  Memory(const Device& device, core::Runtime& runtime, std::uint8_t port, Memory* first)
      : device_(device),
        runtime_(runtime),
        port_(port),
        first_(first),
        windows_(device),
        gpu_direct_(device, runtime.log, first == nullptr ? nullptr : &first->gpu_direct_) {}

  // The transport that a region's key names. DC shares RC's registrations, and so its id.
  core::TransportId id() const override { return core::TransportId::kRc; }
  Result<core::Registration> Register(MutableBytes memory, Rights rights, Lifetime lifetime,
                                      core::Gpu* gpu) override;
  std::size_t GpuWindowBytes(Bytes run, core::Gpu& gpu, std::size_t usual) override;
  core::Registration RegisterForWork(MutableBytes memory, core::Gpu& gpu) override;

  std::uint8_t port() const { return port_; }
  // As Lane::PrefersWindow.
  bool PrefersWindow(Bytes run, CopyOrRegister& choice);
  bool HasRegionAround(Bytes memory) override { return RegionAround(memory) != nullptr; }
  bool HasRegionWithoutWindows(Bytes memory);
  // A region that covers `memory`. If there is one, `user` hears of revokes until it is unlinked.
  Found Find(Bytes memory, bool for_writing, User& user);
  bool ShouldPin(Bytes run, CopyOrRegister& choice) const {
    return choice.ShouldRegister(run, costs_, runtime_.clock->Now());
  }
  // For one local piece of work. Null if it cannot be registered.
  Pinned Pin(MutableBytes memory, bool for_writing);

 private:
  // What a core::Registration holds: a registration, or a window on a region's.
  struct Grant : core::ListLink<Grant> {
    bool Covers(Bytes part) const;
    std::uint64_t AddressOf(Bytes part) const;
    std::uint32_t remote_key() const;

    MutableBytes memory;
    std::uint64_t address = 0;  // Of `memory`, for the device.
    core::Gpu* gpu = nullptr;   // That it is on.
    unsigned access = 0;        // What peers may do.
    // On other ports. A null grant stands for one that has failed, and is not tried again.
    std::vector<std::pair<Memory*, Grant*>> mirrors;
    // Of a region.
    MrPtr registration;
    bool writable = false;
    bool takes_windows = false;
    core::IntrusiveList<Grant, Grant> parts;  // Those that are windows on it.
    // Of anything else: one of the first two, or neither once it has lapsed.
    Pinned pinned;
    MemoryWindows::Window* window = nullptr;
    Grant* region = nullptr;  // That the window is on.
    MemoryWindows::Key key = MemoryWindows::Key::kKept;
  };

  Result<core::Registration> Lease(void* handle, MutableBytes part, Rights rights) override;
  std::optional<std::uint32_t> KeyFor(void* first_ports_handle) override;
  bool HasLapsed(void* handle) const override;
  void OnPeerDone(void* handle) override;
  void Revoke(void* handle) override;

  Result<core::Registration> Issue(const Result<Grant*>& grant);
  Result<Grant*> OpenRegion(MutableBytes memory, std::uint64_t address, unsigned access,
                            core::Gpu* gpu);
  Result<Grant*> OpenPart(Grant* region, MutableBytes part, std::optional<std::uint64_t> address,
                          unsigned access, core::Gpu* gpu);
  Grant* MirrorOf(Grant& original);
  Grant* OwnRegionAround(Bytes memory);
  void Unbind(Grant& part);
  Grant* RegionAround(Bytes memory);
  std::uint64_t DrawAddress(Bytes memory) const;
  Pinned PinAt(MutableBytes memory, std::uint64_t address, unsigned access);

  const Device& device_;
  core::Runtime& runtime_;
  const std::uint8_t port_;
  Memory* const first_;
  MemoryWindows windows_;
  GpuDirect gpu_direct_;
  bool warned_of_windows_ = false;
  RegistrationCosts costs_;
  core::IntrusiveList<User, User> users_;
  std::multimap<const std::byte*, Grant> regions_;  // By their start.
};

}  // namespace towline::ib
