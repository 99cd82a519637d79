#include "core/memory/ipc_guard.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/base/wire.h"

namespace towline::core {

IpcReference::Encoded IpcReference::Encode() const {
  Encoded bytes;
  StoreAll(bytes.data(), allocation.process, allocation.serial, allocation.address, allocation.size,
           offset, key.slot, key.generation);
  std::ranges::copy(allocation.opaque, &bytes[48]);
  return bytes;
}

IpcReference IpcReference::Decode(std::span<const std::byte, kBytes> bytes) {
  const auto word = [bytes](std::size_t index) { return Load<std::uint64_t>(&bytes[8 * index]); };
  IpcReference reference{{word(0), word(1), word(2), word(3)},
                         word(4),
                         {Load<std::uint32_t>(&bytes[40]), Load<std::uint32_t>(&bytes[44])}};
  std::ranges::copy(bytes.subspan<48>(), reference.allocation.opaque.begin());
  return reference;
}

IpcKey IpcGuard::KeyFor(std::uint64_t user) const {
  const auto slot = static_cast<std::uint32_t>(user % kSlots);
  return {slot, ours_->generations[slot]};
}

void IpcGuard::Revoke(std::uint64_t user) {
  using std::chrono::steady_clock;
  const std::size_t slot = user % kSlots;
  ++ours_->generations[slot];
  if (theirs_->reads[slot] == 0) return;
  if (!stuck_slot_ || theirs_->reads[*stuck_slot_] == 0) {
    const auto deadline = steady_clock::now() + std::chrono::milliseconds(200);
    while (theirs_->reads[slot] != 0 && steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    stuck_slot_ = theirs_->reads[slot] == 0 ? std::nullopt : std::optional(slot);
  }
  if (stuck_slot_) ++ours_->overruns;
}

bool IpcGuard::IsValid(IpcKey key) const {
  return key.slot < kSlots && theirs_->generations[key.slot] == key.generation;
}

// The owner changes the generation and then reads the count, so it either waits for us or is seen
// by us.
bool IpcGuard::Enter(IpcKey key) {
  if (!IsValid(key)) return false;
  ++ours_->reads[key.slot];
  if (IsValid(key)) return true;
  Leave(key);
  return false;
}

}  // namespace towline::core
