#pragma once

#include <map>
#include <memory>
#include <optional>

#include "core/base/hash_table.h"
#include "core/lane/transport.h"
#include "transport/ib_common/adapter.h"
#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {

// Owns a worker's RC lanes, hands them their completions and news, and services those that need it.
// An idle lane is on no list, so it costs no time between probes.
class Hub final : private ib::Adapter::User {
 public:
  static Result<std::unique_ptr<Hub>> Create(core::Runtime& runtime, core::EventLoop& loop,
                                             const ib::Threading& threading);
  Hub(core::Runtime& runtime, core::EventLoop& loop, const ib::Threading& threading);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  core::Runtime& runtime() const { return runtime_; }
  core::EventLoop& loop() const { return loop_; }
  Resources& resources() const { return *resources_; }
  Connector& connector() const { return *connector_; }
  stream::PacketLanes& packet_lanes() { return packet_lanes_; }
  ib::Services& services() { return services_; }
  ib::Adapter& adapter() const { return *adapter_; }

  // The lane belongs to the hub; closing it has it freed later.
  RcLane& AddLane(LinkId id, std::string peer_name);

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

  // As Transport's.
  std::ptrdiff_t vacancies() const { return runtime_.settings.rc_peers - std::ssize(lanes_); }
  bool Poll();
  bool has_lanes() const { return !lanes_.empty(); }
  bool ServiceDue();
  bool Arm();

 private:
  void Dispatch(const ibv_wc& completion);
  RcLane* Find(std::uint32_t queue_pair) const;
  bool TakeNews();
  void Adopt(Connector::News news);
  void OnLetGo(Bytes memory) override;
  void OnDeviceFailed(const Status& cause) override;
  void OnHalt() noexcept override;
  void OnQueueDrained(std::uint32_t queue_pair) override;
  void SayFarewell();
  void ProbeAll();
  void FreeBuried();

  core::Runtime& runtime_;
  core::EventLoop& loop_;
  const std::function<void(Duration)> pause_;
  std::shared_ptr<ib::Adapter> adapter_;
  std::unique_ptr<Resources> resources_;
  ib::Services services_;
  std::unique_ptr<Connector> connector_;
  stream::PacketLanes packet_lanes_{*runtime_.clock};
  core::FlatMap<std::uint32_t, RcLane*> by_queue_pair_;
  core::IntrusiveList<RcLane, Due> due_;
  core::IntrusiveList<RcLane, Due> waiting_;
  std::map<LinkId, std::unique_ptr<RcLane>> lanes_;
  std::map<LinkId, std::uint32_t> buried_;  // With their message queue pairs.
  core::Timer probe_timer_;
};

}  // namespace towline::rc
