#include "transport/shm/window_table.h"

#include <algorithm>

namespace towline::shm {

bool WindowTable::PrefersWindow(Bytes run) {
  if (Locate(run).place != 0) return true;
  const Cost kernel = theirs_.kernel_cost.load(std::memory_order_relaxed);
  if (kernel == kImpossible) return false;
  // The ring's two copies overlap.
  const Cost ring = std::max(ring_.cost(), theirs_.ring_cost.load(std::memory_order_relaxed));
  const std::uint64_t sent = by_kernel_ + ring_.bytes_written();
  if (sent >= next_trial_ + kTrialBytes) {
    next_trial_ = sent + std::min(sent, kMostBetweenTrials);
  }
  if (kernel == 0 || ring <= kernel) ring_won_at_ = sent;
  const bool kernel_wins = sent - ring_won_at_ > kBytesToAdapt;
  const bool in_trial = sent >= next_trial_;
  return in_trial ? !kernel_wins : kernel_wins;
}

Result<core::Registration> WindowTable::Register(MutableBytes memory, Rights, Lifetime,
                                                 core::Gpu*) {
  auto* slot = std::ranges::find_if(ours_.windows, [](const WindowSlot& s) { return s.key == 0; });
  if (slot == ours_.windows.end()) return Status(Code::kLimit);
  const Arena::Location location = Locate(memory);
  if (location.place == 0) by_kernel_ += memory.size();
  slot->place = location.place;
  slot->token = location.token;
  slot->offset = location.offset;
  const auto index = static_cast<std::size_t>(slot - ours_.windows.begin());
  const auto key = static_cast<std::uint32_t>((2 * ((++serial_ * kMaxWindows) + index)) + 1);
  slot->key.store(key, std::memory_order_release);
  return core::Registration(*this, slot, {reinterpret_cast<std::uintptr_t>(memory.data()), key});
}

// A lane that has ended has waited for its peer already.
void WindowTable::Revoke(void* handle) {
  const std::uint64_t key = static_cast<WindowSlot*>(handle)->key.exchange(0);
  if (ours_.ended == 0) owner_.StopAccess(key);
}

}  // namespace towline::shm
