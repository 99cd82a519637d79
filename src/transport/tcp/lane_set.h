#pragma once

#include <array>
#include <memory>

#include "core/base/event_loop.h"
#include "core/base/runtime.h"
#include "core/lane/scheduler.h"
#include "core/lane/transport.h"
#include "transport/ip/link_monitor.h"
#include "transport/stream/stream_lane.h"
#include "transport/tcp/tls_stream.h"

namespace towline::tcp {

class TcpLane;
struct AwaitsTurn;

// What a worker's TCP lanes share: buffers, and the schedule of those that need attention. An idle
// lane is on no list and holds no buffer, so it costs no time and little memory.
class LaneSet {
 public:
  LaneSet(core::Runtime& runtime, core::EventLoop& loop);
  ~LaneSet();

  core::Runtime& runtime() const { return runtime_; }
  core::EventLoop& loop() const { return loop_; }
  stream::ReadSpace& read_space() { return read_space_; }
  stream::Batching& batching() { return batching_; }

  // Made when it is first needed.
  Result<TlsContext*> tls();
  ip::LinkMonitor& links() { return links_; }

  std::size_t size() const { return size_; }
  void Add(TcpLane& lane);
  // Has the lane serviced before the worker next sleeps.
  void Schedule(TcpLane& lane);
  // The lane has just had data. It will be read directly for a while, which saves a system call on
  // the way of each message.
  void MarkHot(TcpLane& lane);
  // For a lane in its handshake that has input. If the poll has had its share of those, it returns
  // false, and has the lane read in a later one. So a burst of callers starves no open endpoint.
  bool TakeHandshakeTurn(TcpLane& lane, bool has_begun_tls);
  // Frees a closed lane, once none of its methods can be on the stack.
  void DeferDelete(TcpLane& lane);

  // As Transport's.
  bool Poll(core::Instant now) {
    return (!open_.empty() || scheduler_.has_deferred()) && PollLanes(now);
  }
  core::Transport::Activity activity() const;
  void Flush();
  bool Arm();

 private:
  struct HotLane {
    TcpLane* lane;  // Null once closed.
    core::Instant last_data;
    std::uint64_t reads;
  };

  static void Cool(HotLane& hot);
  bool PollLanes(core::Instant now);
  bool ReadDeferred();
  void OnLinkChanged(std::uint32_t link, bool up);

  core::Runtime& runtime_;
  core::EventLoop& loop_;
  core::Instant now_{};
  core::IntrusiveList<TcpLane, LaneSet> open_;
  std::size_t size_ = 0;  // Of open_.
  // Those that have begun TLS go first, so that few hold its buffers at one time.
  std::array<core::IntrusiveList<TcpLane, AwaitsTurn>, 2> deferred_;
  int handshake_turns_ = 0;  // In this poll.
  ip::LinkMonitor links_;
  // Each costs a system call in every poll, so beyond a few, epoll is cheaper.
  std::array<HotLane, 2> hot_{};
  stream::Batching batching_{*runtime_.clock};
  std::unique_ptr<TlsContext> tls_;
  core::Scheduler<TcpLane> scheduler_;
  stream::ReadSpace read_space_;
};

}  // namespace towline::tcp
