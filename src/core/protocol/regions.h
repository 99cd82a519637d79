// A worker's regions.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "core/base/intrusive_list.h"
#include "core/base/rate_limit.h"
#include "core/endpoint/access_frames.h"
#include "core/endpoint/key_format.h"
#include "core/lane/execution.h"
#include "core/lane/transport.h"
#include "core/memory/gpu_buffers.h"

namespace towline::core {

struct Context;
class RegionCore;

// Something that is moving bytes to or from regions.
class RegionUser : public ListLink<RegionUser> {
 public:
  // Let go of its memory now.
  virtual void OnRevoked(const RegionCore& region) = 0;

 protected:
  ~RegionUser() = default;
};

// A worker's live regions, and those who are using their memory.
struct RegionTable {
  // Null if the token names no region, or a revoked one.
  const RegionCore* Find(const RegionToken& token) const;
  void RevokeAll();

  std::size_t leases = 0;
  std::map<std::uint64_t, RegionCore*> by_token;  // By the token's first word.
  IntrusiveList<RegionUser, RegionUser> users;
  // Once locked memory has run out, every later region fails to register too.
  RateLimit warnings{10, std::chrono::minutes(1)};
};

// What a Region handle owns: a region, or a lease on part of one.
class RegionCore : public ListLink<RegionCore> {
 public:
  // What a region needs of its worker.
  struct Owner {
    Context& context;
    WorkerId worker;
    Registrar* registrar;  // Null if no transport has one.
    std::span<Transport* const> transports;
  };

  // `gpu` is null for host memory, and is otherwise moved from.
  static Result<std::unique_ptr<RegionCore>> Register(Owner owner, MutableBytes memory,
                                                      const RegionOptions& options,
                                                      GpuBuffers* gpu);
  static Result<std::unique_ptr<RegionCore>> Allocate(Owner owner, std::size_t size,
                                                      const RegionOptions& options);

  RegionCore(const RegionCore&) = delete;
  RegionCore& operator=(const RegionCore&) = delete;
  ~RegionCore();

  Context& context() const { return context_; }
  MutableBytes bytes() const { return memory_; }
  const RegionKey& key() const { return key_; }
  // Null for host memory.
  const GpuBuffers* gpu() const { return gpu_.get(); }

  // As Registration::KeyOn.
  std::optional<std::uint32_t> KeyOn(Registrar& port) const {
    return registration_ && port.id() == key_.transport ? registration_.KeyOn(port) : std::nullopt;
  }
  Result<std::unique_ptr<RegionCore>> Lease(std::size_t offset, std::size_t size, Rights rights);
  void Revoke();

 private:
  RegionCore(Context& context, MutableBytes memory) : context_(context), memory_(memory) {}

  static Result<std::unique_ptr<RegionCore>> Open(Owner owner, std::unique_ptr<RegionCore> region,
                                                  const RegionOptions& options);
  Status CheckLease(std::size_t offset, std::size_t size, Rights rights) const;
  Status Describe(WorkerId worker, const RegionOptions& options);
  Rights device_rights() const;
  Status OpenToDevice(TransportId transport, Result<Registration> registration,
                      RegionCore* lessor = nullptr);
  Status Publish();
  void Close();

  Context& context_;
  const MutableBytes memory_;
  std::shared_ptr<const GpuBuffers> gpu_;  // Its leases share it.
  RegionKey key_;
  std::unique_ptr<SharedPages> shared_;
  Registration registration_;
  IntrusiveList<RegionCore, RegionCore> leases_;
  RegionCore* lessor_ = nullptr;  // Of a lease, until it is revoked.
  bool warned_of_leases_ = false;
  bool revoked_ = true;
  bool owns_private_pages_ = false;
};

// Whether the key covers the work. Both ends ask: the initiator before it posts, the target again.
inline AccessResult CheckAccess(const RegionKey& key, const Work& work) {
  return CheckAccess(key.size, key.rights, key.device.address, work);
}

}  // namespace towline::core
