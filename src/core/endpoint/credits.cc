#include "core/endpoint/credits.h"

#include <algorithm>
#include <chrono>

namespace towline::core {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstRetry = 1ms;
constexpr Duration kLastRetry = 1024ms;
constexpr Duration kIdleReturn = 1s;
// An ended endpoint stays in memory as long as any of its messages.
constexpr std::uint64_t kEndedEndpointBytes = 2048;

}  // namespace

CreditWindow::CreditWindow(Runtime& runtime, CreditBudget& budget, Owner& owner,
                           EndpointId endpoint)
    : runtime_(runtime),
      budget_(budget),
      owner_(owner),
      endpoint_(endpoint),
      retry_(runtime.timers, [this] { Regrant(); }) {
  // A harmonic series: 1/64 of the budget for the first, and half of it for 10,000 together.
  const std::uint64_t opening = budget_.total / (16 * (budget_.windows++ + 4));
  Resize(std::clamp(opening, kMinBytes, FairLimit()));
  granted_ = size_;
}

bool CreditWindow::OnRequest(const Control& request) {
  const std::uint64_t ideal = request.value;
  const std::uint64_t minimal = request.id;
  if (minimal > std::min(ideal, kMaxRtsCost) || ideal > 2 * CreditCost(kMaxFramePayload)) {
    return false;
  }
  if (minimal == 0) {
    EndRequest();
  } else {
    request_ = CreditRequest{ideal, minimal, request.detail};
  }
  Regrant();
  return true;
}

bool CreditWindow::OnReturn(std::uint64_t amount) {
  if (amount > granted_) return false;
  granted_ -= amount;
  Resize(size_ - amount);
  return true;
}

void CreditWindow::Overdraw(std::uint64_t bytes) {
  overdraft_ += bytes;
  budget_.overdraft += bytes;
  budget_.held += bytes;
}

void CreditWindow::Repay(std::uint64_t bytes) {
  if (stage_ == Stage::kChannelEnded) return Release(bytes);
  overdraft_ -= bytes;
  budget_.overdraft -= bytes;
  budget_.held -= bytes;
  RegrantIfDue();
}

void CreditWindow::RetrySoon() {
  if (!request_) return;
  retry_delay_ = kFirstRetry;
  retry_.Start(retry_delay_);
}

void CreditWindow::Deny() {
  EndRequest();
  owner_.SendControl({.type = FrameType::kCreditDenied});
}

void CreditWindow::Finish() {
  if (stage_ != Stage::kOpen) return;
  stage_ = Stage::kFinished;
  --budget_.windows;
  granted_ = 0;
  EndRequest();
  Regrant();
}

void CreditWindow::OnChannelEnded() {
  if (stage_ == Stage::kChannelEnded) return;
  Finish();
  Resize(0);
  budget_.overdraft -= overdraft_;
  held_ += std::exchange(overdraft_, 0);
  stage_ = Stage::kChannelEnded;
  Regrant();
}

std::uint64_t CreditWindow::FairLimit() const {
  const std::uint64_t others = std::min(budget_.committed() - size_, budget_.total);
  return std::max(kMinBytes, (budget_.total - others) / 2);
}

void CreditWindow::Resize(std::uint64_t size) {
  std::uint64_t& sum = stage_ == Stage::kChannelEnded ? budget_.leftover : budget_.reserved;
  sum = sum - size_ + size;
  size_ = size;
  UpdateRegrantAt();
}

// Normally when a quarter of the window is free, but at any change while the sender waits or the
// window is being wound down.
void CreditWindow::UpdateRegrantAt() {
  regrant_at_ = request_ || stage_ != Stage::kOpen ? UINT64_MAX : size_ - (size_ / 4);
}

void CreditWindow::Regrant() {
  if (stage_ == Stage::kChannelEnded) return Resize(held_ == 0 ? 0 : held_ + kEndedEndpointBytes);
  if (stage_ == Stage::kFinished) return Resize(held_);
  if (const std::optional<Control> grant = Grant()) return owner_.SendControl(*grant);
  if (request_) KeepSenderWaiting();
}

std::optional<Control> CreditWindow::GrantEarly() {
  return stage_ == Stage::kOpen && !request_ && owed() >= size_ / 8 ? Grant() : std::nullopt;
}

// Fits the window to the demand and the budget, and grants what is free of it, if that is of use.
std::optional<Control> CreditWindow::Grant() {
  const std::uint64_t desired = request_ ? std::max(2 * size_, held_ + request_->ideal) : size_;
  Resize(std::max(std::min(desired, FairLimit()), held_ + granted_));
  const std::uint64_t grant = owed();
  if (request_ ? granted_ + grant < request_->minimal : grant == 0) return std::nullopt;

  granted_ += grant;
  const Control credit{.type = FrameType::kCreditGrant,
                       .detail = request_ && granted_ < request_->ideal ? 1U : 0U,
                       .id = request_ ? request_->number : 0,
                       .value = grant};
  EndRequest();
  return credit;
}

void CreditWindow::KeepSenderWaiting() {
  if (!retry_.running()) {
    if (retry_delay_ == kLastRetry / 2) {
      runtime_.log(LogLevel::kWarning,
                   "endpoint=%d op=receive stalled: its %d bytes of unreceived messages fill its "
                   "share of the budget, so the peer's later sends wait for their receives; "
                   "receive or Discard some, or raise TOWLINE_UNEXPECTED_BUDGET (%s)",
                   static_cast<std::uint64_t>(endpoint_), held_, FormatSize(budget_.total));
    }
    retry_delay_ = std::clamp(2 * retry_delay_, kFirstRetry, kLastRetry);
    retry_.Start(retry_delay_);
  }
  owner_.OnStarved();
}

void CreditWindow::EndRequest() {
  request_.reset();
  retry_.Stop();
  retry_delay_ = {};
  UpdateRegrantAt();
}

SendCredit::SendCredit(Runtime& runtime, ControlSink& sink, Counters& counters)
    : sink_(sink), counters_(counters), idle_(runtime.timers, [this] { ReturnIfIdle(); }) {}

SendCredit::Plan SendCredit::ChooseWhenShort(std::uint64_t ideal, std::uint64_t minimal) {
  if (scarce_ && balance_ >= minimal) return Plan::kMinimal;
  // The message that asked may have gone another way, and this one fit where that one did not.
  if (!waiting() || minimal < requested_) {
    ++counters_.credit_waits;
    Ask(ideal, minimal);
  }
  return Plan::kWait;
}

void SendCredit::Ask(std::uint64_t ideal, std::uint64_t minimal) {
  requested_ = minimal;
  request_number_ = request_number_ == UINT32_MAX ? 1 : request_number_ + 1;
  sink_.SendControl({.type = FrameType::kCreditRequest,
                     .detail = request_number_,
                     .id = minimal,
                     .value = ideal});
}

bool SendCredit::OnGrant(const Control& credit) {
  if (credit.value > UINT64_MAX - balance_) return false;
  balance_ += credit.value;
  unspent_ += credit.value;
  // Only the answer ends a request. If any grant did, each would put another request in flight.
  if (credit.id == request_number_) requested_ = 0;
  scarce_ = credit.detail != 0;
  if (balance_ > initial_ && !idle_.running()) idle_.Start(kIdleReturn);
  return true;
}

// A window that grew for a burst goes back to the peer's other endpoints afterwards.
void SendCredit::ReturnIfIdle() {
  if (std::exchange(unspent_, balance_) != balance_ || waiting()) return idle_.Start(kIdleReturn);
  scarce_ = false;
  if (balance_ <= initial_) return;
  sink_.SendControl({.type = FrameType::kCreditReturn, .value = balance_ - initial_});
  balance_ = unspent_ = initial_;
}

}  // namespace towline::core
