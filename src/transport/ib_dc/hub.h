#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/base/hash_table.h"
#include "core/lane/transport.h"
#include "transport/ib_common/adapter.h"
#include "transport/ib_dc/dc_lane.h"

namespace towline::dc {

// Owns a worker's DC lanes, hands them their packets, notes and events, and services those that
// need it. An idle lane is on no such list and runs no timer, so it costs no time.
class Hub final : private ib::Adapter::User {
 public:
  static Result<std::unique_ptr<Hub>> Create(core::Runtime& runtime, core::EventLoop& loop,
                                             const ib::Threading& threading);
  Hub(core::Runtime& runtime, const ib::Threading& threading);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  core::Runtime& runtime() const { return runtime_; }
  Resources& resources() { return resources_; }
  Connector& connector() { return *connector_; }
  InitiatorPool& pool() { return *pool_; }
  ReceiveBudget& budget() { return budget_; }
  stream::PacketLanes& packet_lanes() { return packet_lanes_; }
  ib::Services& services() { return services_; }
  ib::Adapter& adapter() const { return *adapter_; }
  ib::DatagramAddress address() { return connector_->agent().address(); }
  std::uint32_t max_inline() const { return max_inline_; }
  // Which back end it has, and why.
  const std::string& variant() const { return variant_; }

  core::LanePtr Dial(const ib::Destination& callee);

  // For lanes. Schedule has one serviced before the worker next sleeps.
  void Schedule(DcLane& lane) { due_.PushBack(lane); }
  // For a lane that had to wait. Unless all slots are taken, its own initiator will wake it.
  void AwaitSlots(DcLane& lane) {
    if (resources_.slots->exhausted() && !due_.Linked(lane)) short_of_slots_.PushBack(lane);
  }
  void OnSlotsFreed() { due_.Prepend(short_of_slots_); }
  // As BackEnd::Attaching::ShutOut.
  void ShutOut(ConnectionId id);
  // Whether there is room for a note. If not, the lane is serviced when its turn comes.
  bool AdmitNote(DcLane& lane);
  void SendNote(const Peer& peer, const Note& note) const;

  // As Transport's.
  bool Poll(core::Instant now);
  bool has_lanes() const { return !lanes_.empty(); }
  bool ServiceDue();
  bool Arm();

 private:
  Status Open(core::EventLoop& loop, const ib::Threading& threading);
  bool MayUseRcPools() const;
  Status ChooseBackEnd(const ib::Threading& threading);
  // The lane belongs to the hub; closing it has it freed later.
  DcLane& AddLane(ConnectionId id, const ib::DatagramAddress& agent);
  DcLane* Find(ConnectionId id) const;
  bool TakeCompletions();
  void OnReceive(const ibv_wc& completion);
  bool TakeNotes(core::Instant now);
  bool TakeNews();
  void OnEvent(Event& event);
  bool Service(DcLane& lane);
  void OnLetGo(Bytes memory) override;
  void OnDeviceFailed(const Status& cause) override;
  void OnHalt() noexcept override;
  void SayFarewell();

  core::Runtime& runtime_;
  const std::function<void(Duration)> pause_;
  std::shared_ptr<ib::Adapter> adapter_;
  Resources resources_;
  ib::Services services_;
  std::optional<Connector> connector_;
  std::unique_ptr<BackEnd> back_end_;
  std::string variant_;
  std::uint32_t max_inline_ = 0;
  std::optional<InitiatorPool> pool_;
  ReceiveBudget budget_{runtime_.timers, kPromisedReceives};
  stream::PacketLanes packet_lanes_{*runtime_.clock};
  core::Instant notes_read_at_{};  // Any that are waiting came after this.
  core::IntrusiveList<DcLane, Due> due_;
  core::IntrusiveList<DcLane, Due> short_of_slots_;
  core::IntrusiveList<DcLane, Queued> with_notes_;
  core::FlatMap<ConnectionId, std::unique_ptr<DcLane>> lanes_;
};

}  // namespace towline::dc
