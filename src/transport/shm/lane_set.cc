#include "transport/shm/lane_set.h"

#include <chrono>

namespace towline::shm {
namespace {

constexpr Duration kBetweenSweeps = std::chrono::milliseconds(2);

}  // namespace

LaneSet::LaneSet(core::Runtime& runtime, core::EventLoop& loop, std::shared_ptr<Arena> arena)
    : runtime_(runtime),
      loop_(loop),
      arena_(std::move(arena)),
      sweep_(runtime.timers, [this] { Sweep(); }) {}

LaneSet::~LaneSet() {
  while (const ShmLane* lane = lanes_.front()) delete lane;
}

Result<core::LanePtr> LaneSet::AddLane(Result<Doorbell> doorbell, bool accepted) {
  if (!doorbell.ok()) return doorbell.status();
  auto* lane = new ShmLane(*this, *std::move(doorbell));
  lanes_.PushBack(*lane);
  core::LanePtr owner(lane);
  if (Status status = lane->Start(accepted); !status.ok()) return status;
  return owner;
}

void LaneSet::MarkHot(ShmLane& lane) {
  if (!hot_.Linked(lane)) {
    hot_.PushBack(lane);
    ++hot_count_;
  }
  if (!sweep_.running()) sweep_.Start(kBetweenSweeps);
}

void LaneSet::Sweep() {
  for (ShmLane& lane : hot_) {
    if (!lane.dead() && lane.StaysHot()) continue;
    hot_.Remove(lane);
    --hot_count_;
    if (lane.dead()) delete &lane;
  }
  if (!hot_.empty()) sweep_.Start(kBetweenSweeps);
}

bool LaneSet::Arm() {
  for (ShmLane& lane : hot_) {
    lane.AskToBeWoken();
    if (lane.has_work()) return false;
  }
  return !scheduler_.has_due();
}

}  // namespace towline::shm
