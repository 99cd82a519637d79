// How a peer on this host is let read our GPU memory, and is stopped again.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>

#include "core/memory/gpu.h"

namespace towline::core {

// What allows a read, until its slot is revoked.
struct IpcKey {
  bool operator==(const IpcKey&) const = default;

  std::uint32_t slot = 0;
  std::uint32_t generation = 0;
};

// Travels in place of bytes that lie in GPU memory. The side that they are for copies them. So no
// process ever writes another's memory, and one that is stopped for long can do no harm.
struct IpcReference {
  static constexpr std::size_t kBytes = 112;
  static constexpr std::size_t kMaxReferencedBytes = std::size_t{16} << 20;
  using Encoded = std::array<std::byte, kBytes>;

  Encoded Encode() const;
  static IpcReference Decode(std::span<const std::byte, kBytes> bytes);

  IpcHandle allocation;
  std::uint64_t offset = 0;
  IpcKey key;
};

// One for each end of a lane that shares memory. Any thread may Leave.
class IpcGuard {
 public:
  // Users that share one only cost each other speed: a revoked reference is sent again as bytes.
  static constexpr std::uint32_t kSlots = 64;

  // What one side writes, and the other reads.
  struct Side {
    std::array<std::atomic<std::uint32_t>, kSlots> generations;  // Of its own slots.
    std::array<std::atomic<std::uint32_t>, kSlots> reads;        // In progress, by the other's.
    std::atomic<std::uint32_t> overruns;  // The revokes that have returned while a read went on.
  };

  IpcGuard(std::shared_ptr<Side> ours, std::shared_ptr<const Side> theirs)
      : ours_(std::move(ours)), theirs_(std::move(theirs)) {}

  // For the owner of the memory. `user` is any number that stays the same until Revoke.
  IpcKey KeyFor(std::uint64_t user) const;
  // Once this returns, the peer's copy engine has done with the user's memory (G2). It needs no
  // call of the peer's, and waits 0.2 s for one that has stopped.
  void Revoke(std::uint64_t user);

  // For the reader. What it has copied is good if the key is still valid afterwards.
  bool IsValid(IpcKey key) const;
  // Returns whether the key is valid. If so, Leave once the copy has ended.
  bool Enter(IpcKey key);
  void Leave(IpcKey key) { --ours_->reads[key.slot]; }
  // If this changes during a copy whose key is revoked, it may have read what the owner wrote
  // later.
  std::uint32_t overruns() const { return theirs_->overruns; }

 private:
  const std::shared_ptr<Side> ours_;
  const std::shared_ptr<const Side> theirs_;
  // While its reads last, the peer is not waited for again.
  std::optional<std::size_t> stuck_slot_;
};

// A copy of a peer's memory. Whichever thread first sees that its copy has ended leaves.
class IpcRead {
 public:
  IpcRead(std::shared_ptr<IpcGuard> guard, IpcKey key) : guard_(std::move(guard)), key_(key) {}

  bool Enter() { return inside_ = guard_->Enter(key_); }
  void Leave() {
    if (inside_.exchange(false)) guard_->Leave(key_);
  }

 private:
  const std::shared_ptr<IpcGuard> guard_;
  const IpcKey key_;
  std::atomic<bool> inside_ = false;
};

}  // namespace towline::core
