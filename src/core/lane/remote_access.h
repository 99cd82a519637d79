// The contract for reaching into a peer's memory, and for opening ours.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/base/intrusive_list.h"
#include "core/memory/gpu_buffers.h"
#include "towline/region.h"
#include "towline/status.h"
#include "towline/types.h"

namespace towline::core {

// Part of the address and key formats: a number is never reused.
enum class TransportId : std::uint8_t {
  kNone = 0,
  kTcp = 1,
  kRc = 2,
  kUd = 3,
  kDc = 4,
  kShm = 5,
  kTest = 127
};

// A region, as software knows it: random, and so unguessable (G9).
using RegionToken = std::array<std::uint64_t, 2>;

// That one worker uses.
inline constexpr std::size_t kMaxPorts = 16;

// Registered memory, as a device knows it. The address is of the device's own making.
struct DeviceKey {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  // The owner's port on which it is valid. 0 is the first, the one in its address and RemoteKeys.
  std::uint8_t port = 0;
};

// What an atomic does. The numbers are those on the wire.
enum class AtomicKind : std::uint8_t { kAdd, kSwap, kCompareSwap, kAnd, kOr, kXor };

// One contiguous put, get or atomic on a peer's memory.
struct Work {
  enum class Kind : std::uint8_t {
    kPut,
    kGet,
    kAtomic,
    // Only for software. It fetches the region's DeviceKey::key on the owner's port `operand`.
    kFetchKey,
    // Only for a device. Post takes it once no earlier work can take effect any more, not even what
    // was abandoned or interrupted. It is then done, and is not reported.
    kFence,
  };

  void Skip(std::size_t bytes) {
    size -= bytes;
    offset += bytes;
    if (local != nullptr) local += bytes;
  }

  Kind kind{};
  AtomicKind op{};
  bool yields = false;  // Our CPU reads it in smaller parts, so that small messages can pass.
  // Only for software. `local` is an IpcReference, which a put sends and a get fetches.
  bool by_reference = false;
  RegionToken region{};  // Zero for the read of a rendezvous, whose key lasts for one operation.
  DeviceKey device{};
  std::uint64_t shared_at = 0;  // As SharedPages::place.
  std::uint64_t offset = 0;
  std::byte* local = nullptr;  // A put only reads it, and an atomic has none.
  std::size_t size = 0;        // Never 0.
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
  // If `local` is on a GPU, the buffers that it is of. Only for a RemoteAccess that ReachesGpu.
  const GpuBuffers* gpu = nullptr;
};

// Names the operation that posted Work belongs to, and hears its completions.
class WorkToken {
 public:
  // For `size` of the bytes that Post took, while the worker polls. A failure's delivery says
  // whether those bytes may have had an effect.
  virtual void OnWorkDone(const Status& status, std::size_t size, std::uint64_t fetched) = 0;

  // A RemoteAccess may link its records of this token's work here, to spare Reclaim a search.
  mutable IntrusiveList<ListLink<WorkToken>, WorkToken> records;

 protected:
  ~WorkToken() = default;
};

// Carries out work, in no promised order, until its lane fails or is closed.
class RemoteAccess {
 public:
  // After the last two, Post the work. If it was cut short, that will fail, and tell why.
  enum class Executed : std::uint8_t { kAll, kNothing, kCutShort };

  // Carries out the work within this call, if our own CPU can. Nothing is reported of it.
  virtual Executed ExecuteNow(const Work& /*work*/, std::uint64_t& /*fetched*/) {
    return Executed::kNothing;
  }
  // Takes the first bytes of `work` and returns how many. After 0, the lane's OnWritable follows.
  virtual std::size_t Post(const Work& work, WorkToken& token) = 0;
  // False if it is no use to wait for Post to take this work.
  virtual bool CanExecute(const Work& /*work*/) { return true; }
  // Whether it takes this work, whose local bytes are on a GPU. It may still fail it with
  // Code::kUnavailable.
  virtual bool ReachesGpu(const Work& /*work*/) { return false; }
  // Must follow each run of posts, before any other call.
  virtual void Commit() = 0;
  // Gives back the token's buffers and reports no more of it, waiting at most a bounded time for
  // the local device. Atomics in flight beside it may then fail with Code::kInterrupted.
  virtual void Reclaim(const WorkToken& token) = 0;

 protected:
  ~RemoteAccess() = default;
};

// That one worker has open.
inline constexpr std::size_t kMaxLeases = std::size_t{1} << 20;

// Memory that peers on this host map. It may outlive its transport.
class SharedPages {
 public:
  virtual ~SharedPages() = default;

  virtual MutableBytes bytes() const = 0;
  // Where peers find it. Never 0.
  virtual std::uint64_t place() const = 0;
  virtual void Open(const RegionToken& token, Rights rights) = 0;
  // Afterwards no peer touches bytes(), not even one that was stopped in mid-copy.
  virtual void Revoke() = 0;
  // Part of bytes(), which is opened and revoked by itself. It must be destroyed before these are
  // revoked.
  virtual Result<std::unique_ptr<SharedPages>> Lease(MutableBytes part) = 0;
};

class Registration;

// Opens memory to peers: regions and read windows by an RDMA device, or on shared memory only
// read windows. Of the atomics, a device does only 64-bit add and compare-swap.
class Registrar {
 public:
  enum class Lifetime : std::uint8_t {
    kRegion,  // It stays mapped until it is revoked, so local work may rely on it too.
    kOperation,
  };

  // How many read windows an endpoint has open at most, for each of its rails.
  static constexpr std::size_t kMaxWindows = 16;

  // Of the keys that it serves, or kNone if it is only for read windows.
  virtual TransportId id() const = 0;
  // `memory` must not be empty. The registration must end before the transport.
  // `gpu` is the one that it is on, if any.
  virtual Result<Registration> Register(MutableBytes memory, Rights rights, Lifetime lifetime,
                                        Gpu* gpu) = 0;
  // For a run of GPU memory in a message. How much of it should be one read window, where host
  // memory would take `usual` bytes. 0 if it is better off copied.
  virtual std::size_t GpuWindowBytes(Bytes /*run*/, Gpu& /*gpu*/, std::size_t /*usual*/) {
    return 0;
  }
  // Whether local work uses that memory in place. If it is on a GPU, no other may be posted.
  virtual bool HasRegionAround(Bytes /*memory*/) { return false; }
  // Lets local work use that GPU memory in place, if that is worth its cost and not so already.
  virtual Registration RegisterForWork(MutableBytes memory, Gpu& gpu);

 protected:
  ~Registrar() = default;

 private:
  friend Registration;

  // As Registration's.
  virtual Result<Registration> Lease(void* handle, MutableBytes part, Rights rights);
  virtual std::optional<std::uint32_t> KeyFor(void* /*first_ports_handle*/) { return std::nullopt; }
  virtual bool HasLapsed(void* /*handle*/) const { return false; }
  virtual void OnPeerDone(void* /*handle*/) {}
  virtual void Revoke(void* handle) = 0;
};

// Once it is destroyed, no peer touches the memory.
class Registration {
 public:
  Registration() = default;
  Registration(Registrar& registrar, void* handle, DeviceKey key)
      : registrar_(&registrar), handle_(handle), key_(key) {}
  Registration(Registration&& other) noexcept { *this = std::move(other); }
  Registration& operator=(Registration&& other) noexcept {
    std::swap(registrar_, other.registrar_);
    std::swap(handle_, other.handle_);
    std::swap(key_, other.key_);
    return *this;
  }
  ~Registration() {
    if (registrar_ != nullptr) registrar_->Revoke(handle_);
  }

  explicit operator bool() const { return registrar_ != nullptr; }
  DeviceKey key() const { return key_; }

  // Of a region: opens part of it under a key of its own, which must end before this one.
  Result<Registration> Lease(MutableBytes part, Rights rights) const {
    return registrar_->Lease(handle_, part, rights);
  }
  // Of a region or a lease: opens it on another port of its worker too, at the same address and
  // until the same end. Atomics stay with the first port, since two NICs' are not atomic together.
  std::optional<std::uint32_t> KeyOn(Registrar& port) const { return port.KeyFor(handle_); }
  // Of a read window: whether it has ended early, with a region that it lay in.
  bool lapsed() const { return registrar_->HasLapsed(handle_); }
  // Says that the peer will not use the key again, which may make it cheaper to revoke.
  void OnPeerDone() const { registrar_->OnPeerDone(handle_); }

 private:
  Registrar* registrar_ = nullptr;
  void* handle_ = nullptr;
  DeviceKey key_;
};

inline Result<Registration> Registrar::Lease(void*, MutableBytes part, Rights rights) {
  return Register(part, rights, Lifetime::kOperation, nullptr);
}

inline Registration Registrar::RegisterForWork(MutableBytes, Gpu&) { return {}; }

}  // namespace towline::core
