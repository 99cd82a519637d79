// Flow control (G7): a message is announced only against credit, and credit is backed by the
// receiving worker's budget.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/base/runtime.h"
#include "core/base/timer.h"
#include "core/endpoint/frames.h"

namespace towline::core {

// One worker's memory for messages that await their receive.
struct CreditBudget {
  // What ended endpoints have left has a second `total` to itself, so that it crowds out no live
  // peer. Only what passes that is taken from the first.
  std::uint64_t excess_leftover() const { return leftover - std::min(leftover, total); }
  std::uint64_t committed() const { return reserved + overdraft + excess_leftover(); }
  bool HasRoomFor(std::uint64_t bytes) const {
    return bytes <= total - std::min(total, committed());
  }

  const std::uint64_t total;
  std::uint64_t reserved = 0;   // The windows of live endpoints.
  std::uint64_t overdraft = 0;  // What live endpoints hold outside their windows.
  std::uint64_t leftover = 0;   // What ended endpoints hold.
  std::uint64_t held = 0;       // What messages occupy of those three.
  std::uint64_t windows = 0;
};

// One endpoint's share of the budget. It starts small and doubles when the sender runs dry, up to
// half of what the other endpoints leave. So busy endpoints converge on equal shares, and there is
// always some left for a new one.
class CreditWindow {
 public:
  // Its Channel.
  class Owner : public ControlSink {
   public:
    // The sender's next message does not fit. This is repeated until it does.
    virtual void OnStarved() = 0;

   protected:
    ~Owner() = default;
  };

  // Every endpoint has this much, whatever the others hold, so none is ever shut out.
  static constexpr std::uint64_t kMinBytes = 4 * kMessageOverhead;

  CreditWindow(Runtime& runtime, CreditBudget& budget, Owner& owner, EndpointId endpoint);
  CreditWindow(const CreditWindow&) = delete;
  CreditWindow& operator=(const CreditWindow&) = delete;
  ~CreditWindow() { OnChannelEnded(); }

  // What the peer may still spend. At first, the credit for the handshake to grant.
  std::uint64_t granted() const { return granted_; }
  std::uint64_t held() const { return held_ + overdraft_; }
  bool starved() const { return request_.has_value(); }

  // The methods that return bool take the peer's word, and return false if it cannot be true.
  //
  // `unsent` is the part of granted() that has not left for the peer. Either Hold or RegrantIfDue
  // must follow.
  [[nodiscard]] bool Spend(std::uint64_t cost, std::uint64_t unsent) {
    if (cost + unsent > granted_) return false;
    granted_ -= cost;
    return true;
  }
  [[nodiscard]] bool OnRequest(const Control& request);
  [[nodiscard]] bool OnReturn(std::uint64_t amount);

  // The message that the credit was spent on occupies it until Release.
  void Hold(std::uint64_t cost) {
    held_ += cost;
    budget_.held += cost;
  }
  void Release(std::uint64_t cost) {
    held_ -= cost;
    budget_.held -= cost;
    RegrantIfDue();
  }
  // Gives free credit back to the sender, once there is enough to be worth a frame.
  void RegrantIfDue() {
    if (held_ + granted_ <= regrant_at_) [[unlikely]] {
      Regrant();
    }
  }

  // The same for half as much, if the frame costs nothing. The caller must send it.
  [[nodiscard]] std::optional<Control> GrantEarly();

  // For memory that the application has asked for, and the peer has spent no credit on.
  void Overdraw(std::uint64_t bytes);
  void Repay(std::uint64_t bytes);

  // Looks at a starving sender's request again soon.
  void RetrySoon();
  // Tells a starving sender that it waits in vain.
  void Deny();
  // No more messages will come.
  void Finish();
  // The endpoint has ended, and what it still holds is left over.
  void OnChannelEnded();

 private:
  enum class Stage : std::uint8_t { kOpen, kFinished, kChannelEnded };
  // The sender's, for the balance that its next message would like and the one that it needs.
  struct CreditRequest {
    std::uint64_t ideal;
    std::uint64_t minimal;
    std::uint32_t number;
  };

  std::uint64_t owed() const { return size_ - held_ - granted_; }
  std::uint64_t FairLimit() const;
  void Resize(std::uint64_t size);
  void UpdateRegrantAt();
  void Regrant();
  std::optional<Control> Grant();
  void KeepSenderWaiting();
  void EndRequest();

  Runtime& runtime_;
  CreditBudget& budget_;
  Owner& owner_;
  const EndpointId endpoint_;
  Stage stage_ = Stage::kOpen;
  std::uint64_t size_ = 0;  // Once the channel has ended, its part of the budget's leftover.
  std::uint64_t held_ = 0;
  std::uint64_t granted_ = 0;
  std::uint64_t regrant_at_ = 0;  // Of held_ and granted_ together.
  std::uint64_t overdraft_ = 0;
  std::optional<CreditRequest> request_;  // Unanswered.
  Timer retry_;                           // Other endpoints may free some of the budget.
  Duration retry_delay_{};
};

// The sender's side of a CreditWindow.
class SendCredit {
 public:
  enum class Plan : std::uint8_t { kIdeal, kMinimal, kWait };

  SendCredit(Runtime& runtime, ControlSink& sink, Counters& counters);

  void Open(std::uint64_t initial) { balance_ = unspent_ = initial_ = initial; }
  // No more messages will be sent.
  void Finish() {
    balance_ = 0;
    idle_.Stop();
  }

  std::uint64_t balance() const { return balance_; }
  bool Covers(std::uint64_t cost) const { return balance_ >= cost; }
  // Whether a request is unanswered.
  bool waiting() const { return requested_ != 0; }

  // For a message that would like a balance of `ideal`, and can make do with `minimal`. Short of
  // credit it first asks, so a message makes do with less only when the receiver is really full.
  Plan Choose(std::uint64_t ideal, std::uint64_t minimal) {
    return Covers(ideal) ? Plan::kIdeal : ChooseWhenShort(ideal, minimal);
  }
  void Spend(std::uint64_t cost) { balance_ -= cost; }
  void Refund(std::uint64_t cost) { balance_ += cost; }
  // No message waits any more.
  void CancelRequest() {
    if (waiting()) Ask(0, 0);
  }

  [[nodiscard]] bool OnGrant(const Control& credit);

 private:
  Plan ChooseWhenShort(std::uint64_t ideal, std::uint64_t minimal);
  void Ask(std::uint64_t ideal, std::uint64_t minimal);
  void ReturnIfIdle();

  ControlSink& sink_;
  Counters& counters_;
  std::uint64_t balance_ = 0;
  std::uint64_t unspent_ = 0;  // The balance, had nothing been spent since idle_ last fired.
  std::uint64_t initial_ = 0;
  std::uint64_t requested_ = 0;  // The minimum of the unanswered request.
  std::uint32_t request_number_ = 0;
  bool scarce_ = false;
  Timer idle_;
};

}  // namespace towline::core
