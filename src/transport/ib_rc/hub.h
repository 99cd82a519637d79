#pragma once

#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "core/lane/transport.h"
#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {

// Owns a worker's RC lanes, hands them their completions and news, and services those that need it.
// An idle lane is on no list, so it costs no time between probes.
class Hub {
 public:
  static Result<std::unique_ptr<Hub>> Create(core::Runtime& runtime, core::EventLoop& loop,
                                             const ib::Threading& threading);
  Hub(core::Runtime& runtime, core::EventLoop& loop);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  core::Runtime& runtime() const { return runtime_; }
  core::EventLoop& loop() const { return loop_; }
  Resources& resources() const { return *resources_; }
  Connector& connector() const { return *connector_; }
  stream::WriterPool& writers() { return writers_; }
  // Counts the polls.
  std::uint64_t round() const { return round_; }
  // Not OK once the device has failed.
  const Status& status() const { return status_; }

  // The lane belongs to the hub; closing it has it freed later.
  RcLane& AddLane(LinkId id, std::string peer_name);
  // An empty handler ends the service.
  void SetHandler(Service service, core::Acceptor::Handler handler);

  // For lanes.
  void Map(std::uint32_t queue_pair, RcLane& lane) { by_queue_pair_[queue_pair] = &lane; }
  void Unmap(std::uint32_t queue_pair, const RcLane& lane);
  // Has it serviced before the worker next sleeps.
  void Schedule(RcLane& lane) { due_.PushBack(lane); }
  // Has it serviced once places or slots have been freed, unless it is due anyway.
  void AwaitResources(RcLane& lane) {
    if (!waiting_.Linked(lane)) waiting_.PushBack(lane);
  }
  // Frees it once the completion queue can hold nothing of its.
  void Bury(RcLane& lane, std::uint32_t queue_pair);
  // Adds what the hub knows of the cause.
  Status Explain(const Status& failure) const;

  // As Transport's.
  core::Transport::Polled Poll();
  bool ServiceDue();
  bool Arm();

 private:
  Status Watch();
  void Dispatch(const ibv_wc& completion);
  RcLane* Find(std::uint32_t queue_pair) const;
  bool TakeNews();
  void Adopt(Connector::News news);
  void OnDeviceEvents();
  void ProbeAll();
  void FreeBuried();

  core::Runtime& runtime_;
  core::EventLoop& loop_;
  std::unique_ptr<Resources> resources_;
  std::unique_ptr<Connector> connector_;
  core::FdWatcher completion_watcher_;
  core::FdWatcher event_watcher_;
  stream::WriterPool writers_;
  absl::flat_hash_map<Service, core::Acceptor::Handler> handlers_;
  absl::flat_hash_map<std::uint32_t, RcLane*> by_queue_pair_;
  core::IntrusiveList<RcLane, Due> due_;
  core::IntrusiveList<RcLane, Due> waiting_;
  absl::flat_hash_map<LinkId, std::unique_ptr<RcLane>> lanes_;
  absl::flat_hash_map<LinkId, std::uint32_t> buried_;  // With their message queue pairs.
  core::Timer probe_timer_;
  std::uint64_t round_ = 0;
  bool port_down_ = false;
  Status status_;
};

}  // namespace towline::rc
