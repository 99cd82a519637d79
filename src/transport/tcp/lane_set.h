#pragma once

#include <array>

#include "core/base/event_loop.h"
#include "core/base/intrusive_list.h"
#include "core/base/runtime.h"
#include "core/lane/transport.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace towline::tcp {

class TcpLane;
struct Due;

// What a worker's TCP lanes share: buffers, and the schedule of those that need attention. An idle
// lane is on no list and holds no buffer, so it costs no time and little memory.
class LaneSet {
 public:
  LaneSet(core::Runtime& runtime, core::EventLoop& loop) : runtime_(runtime), loop_(loop) {}
  LaneSet(const LaneSet&) = delete;
  LaneSet& operator=(const LaneSet&) = delete;
  ~LaneSet() { FreeClosed(); }

  core::Runtime& runtime() const { return runtime_; }
  core::EventLoop& loop() const { return loop_; }
  stream::ReadSpace& read_space() { return read_space_; }
  stream::WriterPool& writers() { return writers_; }

  void CountNew() { ++size_; }
  // Has the lane serviced before the worker next sleeps.
  void Schedule(TcpLane& lane);
  // The lane has just had data. It will be read directly for a while, which saves a system call on
  // the way of each message.
  void MarkHot(TcpLane& lane);
  // Frees a closed lane, once none of its methods can be on the stack.
  void Bury(TcpLane& lane);

  // As Transport's.
  core::Transport::Polled Poll(core::Instant now);
  bool ServiceDue();
  bool Arm();

 private:
  struct HotLane {
    TcpLane* lane;  // Null once closed.
    core::Instant last_data;
    std::uint64_t reads;
  };

  static void Cool(HotLane& hot);
  void FreeClosed();

  core::Runtime& runtime_;
  core::EventLoop& loop_;
  core::Instant now_{};
  std::size_t size_ = 0;
  core::IntrusiveList<TcpLane, Due> due_;
  core::IntrusiveList<TcpLane, Due> closed_;
  // Each costs a system call in every poll, so beyond a few, epoll is cheaper.
  std::array<HotLane, 2> hot_{};
  stream::WriterPool writers_;
  stream::ReadSpace read_space_;
};

}  // namespace towline::tcp
