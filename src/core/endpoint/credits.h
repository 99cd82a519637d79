// Flow control (G7): a message is announced only against credit, and credit is backed by the
// receiving worker's budget.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/runtime.h"
#include "core/base/timer.h"
#include "core/endpoint/frames.h"

namespace towline::core {

class ReceiveWindow;

// One worker's memory for messages that await their receive.
struct CreditBudget {
  const std::uint64_t total;
  std::uint64_t reserved = 0;  // The sum of all windows.
  std::uint64_t held = 0;      // The part of that which messages occupy.
  std::uint64_t windows = 0;
  // One window at a time may exceed its share, for a single message that fits no other way.
  const ReceiveWindow* borrower = nullptr;
};

// One endpoint's share of the budget. It starts small and doubles when the sender runs dry, up to
// half of what the other endpoints leave. So busy endpoints converge on equal shares, and there is
// always some left for a newcomer.
class ReceiveWindow {
 public:
  // Every endpoint has this much, whatever the others hold, so none is ever shut out.
  static constexpr std::uint64_t kMinBytes = 4 * kMessageOverhead;

  ReceiveWindow(Runtime& runtime, CreditBudget& budget, ControlSink& sink, EndpointId endpoint);
  ReceiveWindow(const ReceiveWindow&) = delete;
  ReceiveWindow& operator=(const ReceiveWindow&) = delete;
  ~ReceiveWindow() { Finish(); }

  // What the peer may still spend. At first, the credit for the handshake to grant.
  std::uint64_t granted() const { return granted_; }

  // The methods that return bool take the peer's word, and return false if it cannot be true.
  // `unsent` is the part of granted() that has not left for the peer.
  bool Covers(std::uint64_t cost, std::uint64_t unsent) const { return cost + unsent <= granted_; }
  [[nodiscard]] bool Charge(std::uint64_t cost, std::uint64_t unsent) {
    if (!Covers(cost, unsent)) return false;
    granted_ -= cost;
    held_ += cost;
    budget_.held += cost;
    return true;
  }
  [[nodiscard]] bool OnWant(std::uint64_t ideal, std::uint64_t minimal);
  [[nodiscard]] bool OnReturn(std::uint64_t amount);

  void Release(std::uint64_t cost) {
    held_ -= cost;
    budget_.held -= cost;
    ReviewIfDue();
  }
  // Charges and releases in one, for a message that was never held.
  void Pass(std::uint64_t cost) {
    granted_ -= cost;
    ReviewIfDue();
  }

  // The application is closing, so a sender that cannot be served must not be left waiting.
  void BeginClosing();
  // No more messages will come.
  void Finish();

 private:
  enum class Stage : std::uint8_t { kOpen, kClosing, kFinished };
  struct Want {
    std::uint64_t ideal;
    std::uint64_t minimal;
  };

  std::uint64_t owed() const { return size_ - held_ - granted_; }
  std::uint64_t FairLimit() const;
  void Resize(std::uint64_t size);
  void ReviewIfDue() {
    if (want_ || stage_ == Stage::kFinished || owed() >= size_ / 4) Review();
  }
  void Review();
  void Starve();

  Runtime& runtime_;
  CreditBudget& budget_;
  ControlSink& sink_;
  const EndpointId endpoint_;
  Stage stage_ = Stage::kOpen;
  std::uint64_t size_ = 0;
  std::uint64_t held_ = 0;
  std::uint64_t granted_ = 0;
  std::optional<Want> want_;  // Unanswered.
  Timer retry_;               // Other endpoints may free some of the budget.
  Duration retry_delay_{};
};

// The sender's side of a ReceiveWindow.
class SendCredit {
 public:
  enum class Plan : std::uint8_t { kEager, kOffer, kWait };

  SendCredit(Runtime& runtime, ControlSink& sink, Counters& counters);

  void Open(std::uint64_t initial) { balance_ = initial_ = initial; }
  // No more messages will be sent.
  void Finish() { idle_.Stop(); }

  bool Covers(std::uint64_t cost) const { return balance_ >= cost; }
  // How to send a message that costs `eager` with its data and `offer` without. One that must not
  // be eager passes the same for both and treats kEager as kOffer. Short of credit it first asks,
  // so a message falls back to an offer only when the receiver is really full.
  Plan Choose(std::uint64_t eager, std::uint64_t offer) {
    return Covers(eager) ? Plan::kEager : ChooseWhenShort(eager, offer);
  }

  void Spend(std::uint64_t cost) {
    balance_ -= cost;
    spent_lately_ = true;
  }

  [[nodiscard]] bool OnCredit(std::uint64_t amount, bool scarce);

 private:
  Plan ChooseWhenShort(std::uint64_t eager, std::uint64_t offer);
  void ReturnIfIdle();

  ControlSink& sink_;
  Counters& counters_;
  std::uint64_t balance_ = 0;
  std::uint64_t initial_ = 0;
  bool asked_ = false;
  bool scarce_ = false;
  bool spent_lately_ = false;
  Timer idle_;
};

}  // namespace towline::core
