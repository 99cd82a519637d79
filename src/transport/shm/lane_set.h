#pragma once

#include <memory>

#include "core/lane/scheduler.h"
#include "core/lane/transport.h"
#include "transport/shm/shm_lane.h"

namespace towline::shm {

// Owns a worker's shared-memory lanes. It polls the rings of the hot ones, and services those that
// have other work due.
class LaneSet {
 public:
  LaneSet(core::Runtime& runtime, core::EventLoop& loop, std::shared_ptr<Arena> arena);
  LaneSet(const LaneSet&) = delete;
  LaneSet& operator=(const LaneSet&) = delete;
  ~LaneSet();

  core::Runtime& runtime() const { return runtime_; }
  core::EventLoop& loop() const { return loop_; }
  Arena& arena() const { return *arena_; }
  PeerArena::Cache& mappings() { return mappings_; }

  // The lane belongs to this set; closing it has it freed later.
  Result<core::LanePtr> AddLane(Result<Doorbell> doorbell, bool accepted);
  void MarkHot(ShmLane& lane);
  void Schedule(ShmLane& lane) { scheduler_.Schedule(lane); }

  // As Transport's.
  [[gnu::always_inline]] bool Poll() {
    bool progressed = false;
    for (ShmLane& lane : hot_) progressed |= lane.Poll();
    return scheduler_.ServiceDue() || progressed;
  }
  core::Transport::Activity TakeActivity() {
    const bool rung = rung_.load(std::memory_order_relaxed) != 0 && rung_.exchange(0) != 0;
    return {
        .bypasses_loop = !lanes_.empty(), .loop_is_ready = rung, .queues_to_spin_on = hot_count_};
  }
  bool Arm();

 private:
  void Sweep();

  core::Runtime& runtime_;
  core::EventLoop& loop_;
  const std::shared_ptr<Arena> arena_;
  std::atomic<std::uint32_t>& rung_ = arena_->header().rung;  // A peer has rung a doorbell.
  PeerArena::Cache mappings_;
  core::IntrusiveList<ShmLane, ShmLane> lanes_;
  core::IntrusiveList<ShmLane, Hot> hot_;
  std::uint32_t hot_count_ = 0;
  core::Scheduler<ShmLane> scheduler_;
  core::Timer sweep_;  // Runs while any is hot.
};

}  // namespace towline::shm
