#include "core/endpoint/credits.h"

#include <algorithm>
#include <chrono>

namespace towline::core {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstRetry = 1ms;
constexpr Duration kLastRetry = 1024ms;
constexpr Duration kIdleReturn = 1s;

}  // namespace

ReceiveWindow::ReceiveWindow(Runtime& runtime, CreditBudget& budget, ControlSink& sink,
                             EndpointId endpoint)
    : runtime_(runtime),
      budget_(budget),
      sink_(sink),
      endpoint_(endpoint),
      retry_(runtime.timers, [this] { Review(); }) {
  // A harmonic series: 1/64 of the budget for the first, and half of it for 10,000 together.
  const std::uint64_t opening = budget_.total / (16 * (budget_.windows++ + 4));
  Resize(std::clamp(opening, kMinBytes, FairLimit()));
  granted_ = size_;
}

bool ReceiveWindow::OnWant(std::uint64_t ideal, std::uint64_t minimal) {
  if (minimal > std::min(ideal, kMaxOfferCost) || ideal > CreditCost(kMaxFramePayload))
    return false;
  want_ = Want{ideal, minimal};
  Review();
  return true;
}

bool ReceiveWindow::OnReturn(std::uint64_t amount) {
  if (amount > granted_) return false;
  granted_ -= amount;
  Resize(size_ - amount);
  return true;
}

void ReceiveWindow::BeginClosing() {
  if (stage_ != Stage::kOpen) return;
  stage_ = Stage::kClosing;
  if (want_) Review();
}

void ReceiveWindow::Finish() {
  if (std::exchange(stage_, Stage::kFinished) == Stage::kFinished) return;
  --budget_.windows;
  granted_ = 0;
  want_.reset();
  retry_.Stop();
  Resize(held_);
}

std::uint64_t ReceiveWindow::FairLimit() const {
  const std::uint64_t others = std::min(budget_.reserved - size_, budget_.total);
  return std::max(kMinBytes, (budget_.total - others) / 2);
}

void ReceiveWindow::Resize(std::uint64_t size) {
  budget_.reserved = budget_.reserved - size_ + size;
  size_ = size;
  if (budget_.borrower == this && size_ <= FairLimit()) budget_.borrower = nullptr;
}

void ReceiveWindow::Review() {
  if (stage_ == Stage::kFinished) return Resize(held_);

  const std::uint64_t desired = want_ ? std::max(2 * size_, held_ + want_->ideal) : size_;
  std::uint64_t target = std::min(desired, FairLimit());
  if (want_ && held_ == 0 && target < want_->minimal &&
      (budget_.borrower == nullptr || budget_.borrower == this)) {
    budget_.borrower = this;
    target = want_->minimal;
  }
  Resize(std::max(target, held_ + granted_));

  const std::uint64_t grant = owed();
  if (want_ && granted_ + grant < want_->minimal) return Starve();
  if (!want_ && grant == 0) return;
  granted_ += grant;
  const bool scarce = want_ && granted_ < want_->ideal;
  want_.reset();
  retry_.Stop();
  retry_delay_ = {};
  sink_.SendControl({.type = FrameType::kCredit, .detail = scarce ? 1U : 0U, .value = grant});
}

void ReceiveWindow::Starve() {
  if (stage_ == Stage::kClosing) {
    want_.reset();
    return sink_.SendControl({.type = FrameType::kDenied});
  }
  if (retry_.running()) return;
  if (retry_delay_ == kLastRetry / 2) {
    runtime_.log(LogLevel::kWarning,
                 "endpoint=%d op=receive stalled: its %d bytes of unreceived messages fill its "
                 "share of the budget, so later ones cannot arrive; receive some, or raise "
                 "TOWLINE_UNEXPECTED_BUDGET (%s)",
                 static_cast<std::uint64_t>(endpoint_), held_, FormatSize(budget_.total));
  }
  retry_delay_ = std::clamp(2 * retry_delay_, kFirstRetry, kLastRetry);
  retry_.Start(retry_delay_);
}

SendCredit::SendCredit(Runtime& runtime, ControlSink& sink, Counters& counters)
    : sink_(sink), counters_(counters), idle_(runtime.timers, [this] { ReturnIfIdle(); }) {}

SendCredit::Plan SendCredit::ChooseWhenShort(std::uint64_t eager, std::uint64_t offer) {
  if (scarce_ && balance_ >= offer) return Plan::kOffer;
  if (!std::exchange(asked_, true)) {
    ++counters_.credit_waits;
    sink_.SendControl({.type = FrameType::kWant, .id = offer, .value = eager});
  }
  return Plan::kWait;
}

bool SendCredit::OnCredit(std::uint64_t amount, bool scarce) {
  if (amount > UINT64_MAX - balance_) return false;
  balance_ += amount;
  asked_ = false;
  scarce_ = scarce;
  if (balance_ > initial_ && !idle_.running()) idle_.Start(kIdleReturn);
  return true;
}

// A window that grew for a burst goes back to the peer's other endpoints afterwards.
void SendCredit::ReturnIfIdle() {
  if (std::exchange(spent_lately_, false)) return idle_.Start(kIdleReturn);
  scarce_ = false;
  if (balance_ <= initial_) return;
  sink_.SendControl({.type = FrameType::kReturn, .value = balance_ - initial_});
  balance_ = initial_;
}

}  // namespace towline::core
