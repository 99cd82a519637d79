// Receive credit. Each packet is sent against a buffer that its receiver has set aside, so it
// completes whether or not that polls, and never keeps an initiator waiting.
//
// There are more peers than buffers. Some get a standing window, which is refilled as it is used
// and recalled once it lies idle while others go without. The rest ask for each burst and get a
// lease, which lapses by itself. So no peer that computes or dies can keep the others from sending.
#pragma once

#include <chrono>
#include <cstdint>

#include "core/base/intrusive_list.h"
#include "core/base/timer.h"
#include "transport/ib_dc/formats.h"

namespace towline::dc {

inline constexpr int kMinWindow = 4;
inline constexpr int kMaxWindow = 48;
// A sender uses a lease for this long, and its receiver honours it for twice that.
inline constexpr Duration kLease = std::chrono::seconds(1);

// The sender's side.
class Allowance {
 public:
  PacketNumber next() const { return next_; }
  bool leased() const { return window_ == 0; }
  // If so it refills by itself, and asking cannot make it larger.
  bool full_window() const { return window_ == kMaxWindow; }

  bool Available(const core::Clock& clock) {
    if (core::Distance(next_, limit_) <= 0) return false;
    if (!leased() || clock.Now() < expiry_) return true;
    limit_ = next_;
    lapsed_ = true;
    return false;
  }
  PacketNumber Spend() {
    lapsed_ = false;
    return next_++;
  }

  // For a grant or a recall that arrived after `earliest`.
  void OnGrant(const Note& grant, core::Instant earliest, core::Instant now);
  void OnPiggyback(PacketNumber limit) {
    if (!leased() && core::Distance(limit_, limit) > 0) limit_ = limit;
  }

 private:
  core::Instant expiry_{};
  PacketNumber next_ = kFirstPacket;
  PacketNumber limit_ = kFirstPacket;
  std::uint32_t serial_ = 0;
  std::uint8_t window_ = 0;
  bool lapsed_ = false;
};

class Promise;
struct Holding;
struct Starved;

// The receive buffers of one worker.
class ReceiveBudget {
 public:
  ReceiveBudget(core::TimerQueue& timers, int buffers)
      : free_(buffers), for_windows_(buffers * 2 / 3), sweep_(timers, [this] { Sweep(); }) {}

  bool can_serve() const { return !starved_.empty() && free_ > 0; }
  // Gives what has come free to those who wait, in turn.
  inline void Serve();

 private:
  friend Promise;

  void SweepSoon();
  void Sweep();

  int free_;
  int for_windows_;  // What further standing windows may take.
  int sweeps_with_recalls_ = 0;
  core::IntrusiveList<Promise, Holding> holders_;
  core::IntrusiveList<Promise, Starved> starved_;
  core::Timer sweep_;
};

// The receiver's side: one lane's share of the budget.
class Promise : public core::ListLink<Holding>, public core::ListLink<Starved> {
 public:
  PacketNumber expected() const { return expected_; }

  // Grants a standing window, if one is to be had.
  void Offer();
  void OnPacket();
  void OnWant(PacketNumber limit);
  void OnRecalled(std::uint32_t serial);

  // For a packet that is leaving.
  PacketNumber Piggyback() { return standing() ? told_ = limit_ : told_; }
  bool owes_note() const {
    return owes_note_ || (standing() && 2 * core::Distance(told_, limit_) >= window_);
  }
  Note TakeNote();

 protected:
  explicit Promise(ReceiveBudget& budget) : budget_(budget) {}
  ~Promise() { WriteOff(); }

 private:
  friend ReceiveBudget;

  enum class Recall : std::uint8_t { kNone, kSent, kAnswered };

  // It owes a note, though none of the methods above was called.
  virtual void OnNoteOwed() = 0;

  bool standing() const { return window_ != 0 && recall_ == Recall::kNone; }
  int promised() const { return core::Distance(expected_, limit_); }
  void Resize(int window);
  void TopUp(int packets);
  void Feed();
  void AwaitTurnIfStarved();
  // Returns whether it needs another.
  bool Sweep();
  void WriteOff();

  ReceiveBudget& budget_;
  PacketNumber expected_ = kFirstPacket;
  PacketNumber limit_ = kFirstPacket;
  PacketNumber told_ = kFirstPacket;
  PacketNumber wanted_ = kFirstPacket;
  std::uint32_t serial_ = 0;
  std::uint8_t window_ = 0;
  std::uint8_t idle_sweeps_ = 0;
  Recall recall_ = Recall::kNone;
  bool owes_note_ = false;
};

void ReceiveBudget::Serve() {
  while (can_serve()) starved_.PopFront()->Feed();
}

}  // namespace towline::dc
