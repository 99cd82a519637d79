// What DC adds to ib_common/packet_credit.h. Each packet is sent against a buffer that its receiver
// has set aside, so it completes whether or not that polls, and never keeps an initiator waiting.
//
// There are more peers than buffers. Some get a standing window, which is refilled as it is used
// and recalled once it lies idle while others go without. The rest ask for each burst and get a
// lease, which lapses by itself. So no peer that computes or dies can keep the others from sending.
#pragma once

#include <chrono>
#include <cstdint>

#include "core/base/intrusive_list.h"
#include "core/base/runtime.h"
#include "transport/ib_common/transport.h"
#include "transport/ib_dc/formats.h"

namespace towline::dc {

// A sender uses a lease for this long, and its receiver honours it for twice that.
inline constexpr Duration kLease = std::chrono::seconds(1);

// The sender's side.
class LeasedCredit {
 public:
  ib::PacketNumber next() const { return credit_.next; }
  bool leased() const { return window_ == 0; }
  // If so it refills by itself, and asking cannot make it larger.
  bool full_window() const { return window_ == ib::kMaxWindow; }

  bool Available(const core::Runtime& runtime) {
    if (credit_.available() <= 0) return false;
    if (!leased() || runtime.clock->Now() < expiry_) return true;
    credit_.limit = credit_.next;
    lapsed_ = true;
    return false;
  }
  ib::PacketNumber Spend() {
    lapsed_ = false;
    return credit_.next++;
  }

  // For a grant or a recall that arrived after `earliest`.
  void OnGrant(const CreditUpdate& grant, core::Instant earliest, core::Instant now);
  void OnPiggyback(ib::PacketNumber limit) {
    if (!leased()) credit_.Raise(limit);
  }

 private:
  ib::PacketCredit credit_;
  core::Instant expiry_{};
  std::uint32_t serial_ = 0;
  std::uint8_t window_ = 0;
  bool lapsed_ = false;
};

class CreditGrant;
struct Holding;
struct Starved;

// Shares out a worker's receive buffers, and takes back those that lie idle.
class CreditPool {
 public:
  CreditPool(core::TimerQueue& timers, int buffers)
      : budget_{.ungranted = buffers, .unassigned = buffers * 2 / 3},
        sweep_(timers, [this] { Sweep(); }) {}

  bool can_serve() const { return !starved_.empty() && budget_.ungranted > 0; }
  // Gives what has come free to those who wait, in turn.
  inline void Serve();

 private:
  friend CreditGrant;

  void SweepSoon();
  void Sweep();

  ib::ReceiveBudget budget_;
  int sweeps_with_recalls_ = 0;
  core::IntrusiveList<CreditGrant, Holding> holders_;
  core::IntrusiveList<CreditGrant, Starved> starved_;
  core::Timer sweep_;
};

// The receiver's side: the standing window or the lease that one lane's peer has.
class CreditGrant : public core::ListLink<Holding>, public core::ListLink<Starved> {
 public:
  // It schedules the lane if it comes to owe an update outside the calls below.
  CreditGrant(CreditPool& pool, ib::Lane& lane) : pool_(pool), lane_(lane), window_(pool.budget_) {}

  ib::PacketNumber expected() const { return window_.expected(); }

  // Grants a standing window, if one is to be had.
  void OpenWindow();
  void OnPacket() {
    idle_sweeps_ = 0;
    standing() ? window_.Slide() : window_.Consume();
    if (window_.granted() == 0) OnUsedUp();
  }
  void OnRequest(ib::PacketNumber limit);
  void OnRecalled(std::uint32_t serial);

  // The limit, for a packet that is leaving.
  ib::PacketNumber Piggyback() { return standing() ? window_.Advertise() : window_.advertised(); }
  bool owes_update() const { return owes_update_ || (standing() && window_.owes_update()); }
  CreditUpdate TakeUpdate();

 private:
  friend CreditPool;

  enum class Recall : std::uint8_t { kNone, kSent, kAnswered };

  bool standing() const { return window_.size() != 0 && recall_ == Recall::kNone; }
  void OnUsedUp();
  void Feed();
  void AwaitTurnIfStarved();
  // Returns whether it needs another.
  bool Sweep();
  void Revoke();

  CreditPool& pool_;
  ib::Lane& lane_;
  ib::PacketWindow window_;  // Of size 0 for a lease.
  ib::PacketNumber wanted_ = ib::kFirstPacket;
  std::uint32_t serial_ = 0;
  std::uint8_t idle_sweeps_ = 0;
  Recall recall_ = Recall::kNone;
  bool owes_update_ = false;
};

void CreditPool::Serve() {
  while (can_serve()) starved_.PopFront()->Feed();
}

}  // namespace towline::dc
