#include "transport/tcp/lane_set.h"

#include <algorithm>
#include <chrono>

#include "transport/tcp/tcp_lane.h"

namespace towline::tcp {
namespace {

constexpr Duration kCoolingTime = std::chrono::milliseconds(1);
// Being in an epoll set makes each arrival dearer, and leaving it costs system calls too.
constexpr std::uint64_t kReadsBeforeUnwatching = 64;

}  // namespace

void LaneSet::Schedule(TcpLane& lane) {
  if (!due_.Linked(lane)) due_.PushBack(lane);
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

void LaneSet::Bury(TcpLane& lane) {
  for (HotLane& hot : hot_) {
    if (hot.lane == &lane) hot = {};
  }
  closed_.PushBack(lane);
  --size_;
}

core::Transport::Polled LaneSet::Poll(core::Instant now) {
  now_ = now;
  if (!closed_.empty()) FreeClosed();
  core::Transport::Polled polled{.progressed = !due_.empty() && ServiceDue(),
                                 .has_lanes_in_loop = size_ != 0};
  for (HotLane& hot : hot_) {
    if (hot.lane != nullptr && now - hot.last_data > kCoolingTime) Cool(hot);
    if (hot.lane == nullptr) continue;
    polled.progressed |= hot.lane->Read();
    polled.bypasses_loop = true;
  }
  return polled;
}

bool LaneSet::ServiceDue() {
  if (due_.empty()) return false;
  // Lanes that schedule themselves again wait for the next round.
  core::IntrusiveList<TcpLane, Due> round(std::move(due_));
  bool progressed = false;
  while (TcpLane* lane = round.PopFront()) progressed |= lane->Service();
  return progressed;
}

bool LaneSet::Arm() {
  FreeClosed();
  for (HotLane& hot : hot_) Cool(hot);
  return due_.empty();
}

void LaneSet::FreeClosed() {
  while (const TcpLane* lane = closed_.PopFront()) delete lane;
}

}  // namespace towline::tcp
