#include "transport/shm/hub.h"

#include <chrono>

namespace towline::shm {
namespace {

constexpr Duration kBetweenSweeps = std::chrono::milliseconds(2);

}  // namespace

Hub::Hub(core::Runtime& runtime, core::EventLoop& loop, std::shared_ptr<Arena> arena)
    : runtime_(runtime),
      loop_(loop),
      arena_(std::move(arena)),
      sweep_(runtime.timers, [this] { Sweep(); }) {}

Hub::~Hub() {
  while (const ShmLane* lane = lanes_.front()) delete lane;
}

Result<core::LanePtr> Hub::AddLane(Result<Bell> bell, bool accepted) {
  if (!bell.ok()) return bell.status();
  auto* lane = new ShmLane(*this, *std::move(bell));
  lanes_.PushBack(*lane);
  core::LanePtr owner(lane);
  if (Status status = lane->Start(accepted); !status.ok()) return status;
  return owner;
}

void Hub::MarkHot(ShmLane& lane) {
  if (!hot_.Linked(lane)) hot_.PushBack(lane);
  if (!sweep_.running()) sweep_.Start(kBetweenSweeps);
}

void Hub::Sweep() {
  for (ShmLane& lane : hot_) {
    if (lane.dead()) {
      delete &lane;
    } else if (!lane.StaysHot()) {
      hot_.Remove(lane);
    }
  }
  if (any_hot()) sweep_.Start(kBetweenSweeps);
}

bool Hub::Arm() {
  for (ShmLane& lane : hot_) {
    lane.AskToBeWoken();
    if (lane.has_work()) return false;
  }
  return true;
}

}  // namespace towline::shm
