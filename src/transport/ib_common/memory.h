#pragma once

#include <cstdint>
#include <map>

#include "absl/functional/any_invocable.h"
#include "core/lane/remote_access.h"
#include "transport/ib_common/device.h"

namespace towline::ib {

// Registers the application's memory. A registration pins pages, not addresses, so one is reused
// only while a region vouches for the mapping. Nothing else is cached.
class Memory final : public core::Registrar {
 public:
  // Called before a region that Find has returned is deregistered.
  using BeforeRevoke = absl::AnyInvocable<void(const ibv_mr&)>;

  struct Found {
    const ibv_mr* region = nullptr;  // Null if there is none.
    ibv_sge description{};
  };

  Memory(const Device& device, core::TransportId id, BeforeRevoke before_revoke);

  core::TransportId id() const override { return id_; }
  Result<core::Registration> Register(MutableBytes memory, core::Rights rights, Term term) override;

  // A region that covers `memory`.
  Found Find(Bytes memory, bool for_writing);
  // For one local piece of work. Null if it cannot be registered.
  MrPtr Pin(MutableBytes memory, bool for_writing) const;

 private:
  struct Region {
    ibv_mr* registration;
    std::uint64_t address;
    bool writable;
    bool found = false;
  };

  void Revoke(void* handle) override;

  const Device& device_;
  const core::TransportId id_;
  BeforeRevoke before_revoke_;
  std::multimap<std::uintptr_t, Region> regions_;  // By their start.
};

// Unguessable; for the ids and sequence numbers that go on the wire.
std::uint64_t DrawRandom();

}  // namespace towline::ib
