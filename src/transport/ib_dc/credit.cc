#include "transport/ib_dc/credit.h"

#include <algorithm>

namespace towline::dc {
namespace {

using core::Distance;

constexpr int kLongestLease = 16;  // In packets.
// Sweeps are kLease apart, and the first may come at once.
constexpr std::uint8_t kSweepsUntilRecall = 2;
constexpr std::uint8_t kSweepsUntilLapse = 3;

}  // namespace

void Allowance::OnGrant(const Note& grant, core::Instant earliest, core::Instant now) {
  if (Distance(serial_, grant.serial) <= 0) return;
  serial_ = grant.serial;
  // Packets may have brought a later limit, but only a lease can take credit away.
  if (leased() || grant.window == 0 || Distance(limit_, grant.limit) > 0) limit_ = grant.limit;
  window_ = grant.window;
  // A worker that polls seldom finds every lease too old. Every other time it takes the risk.
  expiry_ = (lapsed_ ? now : earliest) + kLease;
}

void ReceiveBudget::SweepSoon() {
  if (!sweep_.running()) sweep_.Start(kLease);
}

// It counts its own rounds, so that a stall of ours makes nothing lapse.
void ReceiveBudget::Sweep() {
  bool again = false;
  for (Promise& holder : holders_) again |= holder.Sweep();
  // One that has stopped asking computes, and would only sit on its lease.
  for (Promise& starved : starved_) {
    if (holders_.Linked(starved) || ++starved.idle_sweeps_ < kSweepsUntilRecall) continue;
    starved.WriteOff();
  }
  if (sweeps_with_recalls_ != 0) again |= --sweeps_with_recalls_ != 0;
  if (again) SweepSoon();
  Serve();
}

void Promise::Offer() {
  if (budget_.for_windows_ < kMinWindow) {
    budget_.sweeps_with_recalls_ = kSweepsUntilRecall;
    return budget_.SweepSoon();
  }
  Resize(kMinWindow);
  budget_.holders_.PushBack(*this);
  if (budget_.starved_.empty()) TopUp(window_);
  owes_note_ = true;
}

void Promise::OnPacket() {
  idle_sweeps_ = 0;
  if (promised() == 0) [[unlikely]] {
    ++limit_;  // Sent on a lease that had lapsed. It found one of the spare buffers.
  } else {
    ++budget_.free_;
  }
  ++expected_;
  if (standing()) [[likely]] {
    // So busy lanes converge on equal windows, and leave some for a newcomer.
    if (window_ > kMinWindow && window_ > 2 * budget_.for_windows_) Resize(window_ - 1);
    TopUp(window_);
  }
  if (promised() != 0) [[likely]] {
    return;
  }
  if (window_ == 0) budget_.holders_.Remove(*this);
  AwaitTurnIfStarved();
}

void Promise::OnWant(PacketNumber limit) {
  if (Distance(expected_, limit) <= 0) return;
  idle_sweeps_ = 0;
  recall_ = Recall::kNone;
  wanted_ = limit;
  if (window_ == 0) {
    Offer();
  } else {
    Resize(window_ + std::clamp(((2 * budget_.for_windows_) - window_) / 3, 0,
                                std::min<int>(window_, kMaxWindow - window_)));
    if (budget_.starved_.empty()) TopUp(window_);
  }
  owes_note_ = promised() != 0;
  AwaitTurnIfStarved();
}

void Promise::OnRecalled(std::uint32_t serial) {
  if (recall_ != Recall::kSent || serial != serial_) return;
  recall_ = Recall::kAnswered;
  idle_sweeps_ = 0;
}

Note Promise::TakeNote() {
  owes_note_ = false;
  return {.serial = ++serial_,
          .limit = told_ = limit_,
          .kind = recall_ == Recall::kSent ? Note::Kind::kRecall : Note::Kind::kGrant,
          .window = standing() ? window_ : std::uint8_t{0}};
}

void Promise::Resize(int window) {
  budget_.for_windows_ -= window - std::exchange(window_, static_cast<std::uint8_t>(window));
}

void Promise::TopUp(int packets) {
  const int more = std::clamp(packets - promised(), 0, budget_.free_);
  budget_.free_ -= more;
  limit_ += static_cast<PacketNumber>(more);
}

void Promise::AwaitTurnIfStarved() {
  if (promised() == 0 && Distance(expected_, wanted_) > 0 && !budget_.starved_.Linked(*this)) {
    budget_.starved_.PushBack(*this);
  }
}

void Promise::Feed() {
  TopUp(standing() ? window_ : std::min(Distance(expected_, wanted_), kLongestLease));
  idle_sweeps_ = 0;
  budget_.holders_.PushBack(*this);
  if (!standing()) budget_.SweepSoon();
  owes_note_ = true;
  OnNoteOwed();
}

bool Promise::Sweep() {
  idle_sweeps_ = std::min<std::uint8_t>(idle_sweeps_ + 1, kSweepsUntilLapse);
  if (standing()) {
    if (budget_.sweeps_with_recalls_ == 0 || idle_sweeps_ < kSweepsUntilRecall) return false;
    recall_ = Recall::kSent;
  }
  if (recall_ == Recall::kSent) {
    owes_note_ = true;
    OnNoteOwed();
  } else if (idle_sweeps_ == kSweepsUntilLapse) {
    WriteOff();
    return false;
  }
  return true;
}

void Promise::WriteOff() {
  budget_.free_ += promised();
  limit_ = told_ = wanted_ = expected_;
  Resize(0);
  recall_ = Recall::kNone;
  budget_.holders_.Remove(*this);
  budget_.starved_.Remove(*this);
}

}  // namespace towline::dc
