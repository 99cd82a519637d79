#include "transport/tcp/lane_set.h"

#include <algorithm>
#include <chrono>
#include <functional>

#include "transport/tcp/tcp_lane.h"

namespace towline::tcp {
namespace {

constexpr Duration kCoolingTime = std::chrono::milliseconds(1);
// Being in an epoll set makes each arrival dearer, and leaving it costs system calls too.
constexpr std::uint64_t kReadsBeforeUnwatching = 64;
// A few milliseconds' worth, with TLS.
constexpr int kHandshakeTurnsPerPoll = 32;

}  // namespace

LaneSet::LaneSet(core::Runtime& runtime, core::EventLoop& loop)
    : runtime_(runtime),
      loop_(loop),
      links_(loop, std::bind_front(&LaneSet::OnLinkChanged, this)) {}
LaneSet::~LaneSet() = default;

Result<TlsContext*> LaneSet::tls() {
  if (tls_ == nullptr) {
    Result<std::unique_ptr<TlsContext>> made = TlsContext::Create();
    if (!made.ok()) return made.status();
    tls_ = *std::move(made);
  }
  return tls_.get();
}

void LaneSet::Add(TcpLane& lane) {
  open_.PushBack(lane);
  ++size_;
}

void LaneSet::OnLinkChanged(std::uint32_t link, bool up) {
  for (TcpLane& lane : open_) {
    if (lane.link().id == link) lane.SetLinkDown(!up);
  }
}

void LaneSet::Schedule(TcpLane& lane) { scheduler_.Schedule(lane); }

bool LaneSet::TakeHandshakeTurn(TcpLane& lane, bool has_begun_tls) {
  if (handshake_turns_ < kHandshakeTurnsPerPoll) {
    ++handshake_turns_;
    return true;
  }
  if (!lane.has_deferred_input()) deferred_[has_begun_tls ? 0 : 1].PushBack(lane);
  lane.WatchInput(false);
  return false;
}

bool LaneSet::ReadDeferred() {
  handshake_turns_ = 0;
  for (auto& lanes : deferred_) {
    for (; !lanes.empty() && handshake_turns_ < kHandshakeTurnsPerPoll; ++handshake_turns_) {
      TcpLane& lane = *lanes.PopFront();
      lane.WatchInput(true);
      lane.Read();
    }
  }
  return handshake_turns_ != 0;
}

void LaneSet::MarkHot(TcpLane& lane) {
  auto* slot = std::ranges::find(hot_, &lane, &HotLane::lane);
  if (slot == hot_.end()) slot = std::ranges::find(hot_, nullptr, &HotLane::lane);
  if (slot == hot_.end()) return;
  *slot = {&lane, now_, slot->reads + 1};
  if (slot->reads == kReadsBeforeUnwatching) lane.WatchInput(false);
}

void LaneSet::Cool(HotLane& hot) {
  if (hot.lane != nullptr) hot.lane->WatchInput(true);
  hot = {};
}

void LaneSet::DeferDelete(TcpLane& lane) {
  for (HotLane& hot : hot_) {
    if (hot.lane == &lane) hot = {};
  }
  scheduler_.DeferDelete(lane);
  open_.Remove(lane);
  deferred_[0].Remove(lane);
  --size_;
}

[[gnu::noinline]] bool LaneSet::PollLanes(core::Instant now) {
  ++batching_.round;
  scheduler_.DeleteDeferred();
  now_ = now;
  bool progressed = scheduler_.ServiceDue();
  if (handshake_turns_ != 0) [[unlikely]] {
    progressed |= ReadDeferred();
  }
  for (HotLane& hot : hot_) {
    if (hot.lane != nullptr && now - hot.last_data > kCoolingTime) Cool(hot);
    if (hot.lane != nullptr) progressed |= hot.lane->Read();
  }
  return progressed;
}

core::Transport::Activity LaneSet::activity() const {
  if (open_.empty()) return {};
  return {.bypasses_loop = std::ranges::any_of(hot_, &HotLane::lane), .has_lanes_in_loop = true};
}

void LaneSet::Flush() { scheduler_.ServiceDue(); }

bool LaneSet::Arm() {
  scheduler_.DeleteDeferred();
  for (HotLane& hot : hot_) Cool(hot);
  return !scheduler_.has_due() && deferred_[0].empty() && deferred_[1].empty();
}

}  // namespace towline::tcp
