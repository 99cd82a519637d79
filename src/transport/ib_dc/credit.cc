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

void LeasedCredit::OnGrant(const CreditUpdate& grant, core::Instant earliest, core::Instant now) {
  if (Distance(serial_, grant.serial) <= 0) return;
  serial_ = grant.serial;
  // Packets may have brought a later limit, but only a lease can take credit away.
  if (leased() || grant.window == 0) credit_.limit = grant.limit;
  credit_.Raise(grant.limit);
  window_ = grant.window;
  // A worker that polls seldom finds every lease too old. Every other time it takes the risk.
  expiry_ = (lapsed_ ? now : earliest) + kLease;
}

void CreditPool::SweepSoon() {
  if (!sweep_.running()) sweep_.Start(kLease);
}

// It counts its own rounds, so that a stall of ours makes nothing lapse.
void CreditPool::Sweep() {
  bool again = false;
  for (CreditGrant& holder : holders_) again |= holder.Sweep();
  // One that has stopped asking computes, and would only sit on its lease.
  for (CreditGrant& starved : starved_) {
    if (holders_.Linked(starved) || ++starved.idle_sweeps_ < kSweepsUntilRecall) continue;
    starved.Revoke();
  }
  if (sweeps_with_recalls_ != 0) again |= --sweeps_with_recalls_ != 0;
  if (again) SweepSoon();
  Serve();
}

void CreditGrant::OpenWindow() {
  if (pool_.budget_.unassigned < ib::kMinWindow) {
    pool_.sweeps_with_recalls_ = kSweepsUntilRecall;
    return pool_.SweepSoon();
  }
  window_.Resize(ib::kMinWindow);
  pool_.holders_.PushBack(*this);
  if (pool_.starved_.empty()) window_.Grant(window_.size());
  owes_update_ = true;
}

void CreditGrant::OnUsedUp() {
  if (window_.size() == 0) pool_.holders_.Remove(*this);
  AwaitTurnIfStarved();
}

void CreditGrant::OnRequest(ib::PacketNumber limit) {
  if (Distance(expected(), limit) <= 0) return;
  idle_sweeps_ = 0;
  recall_ = Recall::kNone;
  wanted_ = limit;
  if (window_.size() == 0) {
    OpenWindow();
  } else {
    window_.Grow();
    if (pool_.starved_.empty()) window_.Grant(window_.size());
  }
  owes_update_ = window_.granted() != 0;
  AwaitTurnIfStarved();
}

void CreditGrant::OnRecalled(std::uint32_t serial) {
  if (recall_ != Recall::kSent || serial != serial_) return;
  recall_ = Recall::kAnswered;
  idle_sweeps_ = 0;
}

CreditUpdate CreditGrant::TakeUpdate() {
  owes_update_ = false;
  return {
      .serial = ++serial_,
      .limit = window_.Advertise(),
      .kind = recall_ == Recall::kSent ? CreditUpdate::Kind::kRecall : CreditUpdate::Kind::kGrant,
      .window = static_cast<std::uint8_t>(standing() ? window_.size() : 0)};
}

void CreditGrant::AwaitTurnIfStarved() {
  if (window_.granted() == 0 && Distance(expected(), wanted_) > 0 &&
      !pool_.starved_.Linked(*this)) {
    pool_.starved_.PushBack(*this);
  }
}

void CreditGrant::Feed() {
  window_.Grant(standing() ? window_.size()
                           : std::min(Distance(expected(), wanted_), kLongestLease));
  idle_sweeps_ = 0;
  pool_.holders_.PushBack(*this);
  if (!standing()) pool_.SweepSoon();
  owes_update_ = true;
  lane_.Schedule();
}

bool CreditGrant::Sweep() {
  idle_sweeps_ = std::min<std::uint8_t>(idle_sweeps_ + 1, kSweepsUntilLapse);
  if (standing()) {
    if (pool_.sweeps_with_recalls_ == 0 || idle_sweeps_ < kSweepsUntilRecall) return false;
    recall_ = Recall::kSent;
  }
  if (recall_ == Recall::kSent) {
    owes_update_ = true;
    lane_.Schedule();
  } else if (idle_sweeps_ == kSweepsUntilLapse) {
    Revoke();
    return false;
  }
  return true;
}

void CreditGrant::Revoke() {
  window_.Close();
  wanted_ = expected();
  recall_ = Recall::kNone;
  pool_.holders_.Remove(*this);
  pool_.starved_.Remove(*this);
}

}  // namespace towline::dc
