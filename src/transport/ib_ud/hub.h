#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/lane/transport.h"
#include "transport/ib_common/adapter.h"
#include "transport/ib_common/datagram_queue.h"
#include "transport/ib_ud/ud_lane.h"

namespace towline::ud {

// Owns a worker's one queue pair for data and all lanes on it. It feeds the engine, and services
// the lanes that need it. An idle lane is on no such list and runs no timer, so it costs no time.
class Hub final : private ib::Adapter::User {
 public:
  static Result<std::unique_ptr<Hub>> Create(core::Runtime& runtime, core::EventLoop& loop,
                                             const ib::Threading& threading);
  Hub(core::Runtime& runtime, const ib::Threading& threading);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  core::Runtime& runtime() const { return runtime_; }
  const ib::Port& port() const { return adapter_->device().port(); }
  ib::Adapter& adapter() const { return *adapter_; }
  ib::DatagramQueue& queue() const { return *queue_; }
  Sentry::Door door() const { return door_; }
  Sentry& sentry() { return *sentry_; }
  ib::Services& services() { return services_; }
  Commons& commons() { return commons_; }
  stream::PacketLanes& packet_lanes() { return packet_lanes_; }

  ib::DatagramAddress address() const { return sentry_->address(); }

  core::LanePtr Dial(const ib::Destination& callee);

  // For lanes.
  core::Instant Now() const { return runtime_.clock->Now(); }
  // Has it serviced before the worker next sleeps.
  void Schedule(UdLane& lane) {
    if (!due_.Linked(lane)) due_.PushBack(lane);
  }
  // Has it serviced when its turn at the queue comes.
  void AwaitRoom(UdLane& lane) {
    if (!queued_.Linked(lane)) queued_.PushBack(lane);
  }
  // Needs room in the queue.
  void Transmit(const ib::Path& path, std::uint32_t qp, const Packet& packet);
  // While many lanes are serviced, their packets wait for one doorbell at the end.
  void Post() {
    if (!servicing_) queue_->Post();
  }

  // As Transport's.
  bool Poll(core::Instant now);
  bool has_lanes() const { return !lanes_.empty(); }
  bool ServiceDue();
  bool Arm();

 private:
  struct Buffer;

  Status Open(core::EventLoop& loop, const ib::Threading& threading);
  // The lane belongs to the hub; closing it has it freed later.
  UdLane& AddLane(const ib::Destination& peer);
  bool TakeCompletions(core::Instant now);
  void OnArrival(const ib::DatagramQueue::Arrival& arrival, core::Instant now);
  void OnFault(const ib::DatagramQueue::Fault& fault);
  void TakeNews(core::Instant now);
  void OnRelayed(Bytes packet, core::Instant now);
  void ReleaseSpent();
  bool Service(UdLane& lane);
  UdLane* Find(Incarnation id) const;
  void OnDeviceFailed(const Status& cause) override;
  void OnHalt() noexcept override;
  void SayFarewell();

  core::Runtime& runtime_;
  const std::function<void(Duration)> pause_;
  std::shared_ptr<ib::Adapter> adapter_;
  std::unique_ptr<ib::DatagramQueue> queue_;
  Sentry::Door door_;
  std::vector<Buffer> buffers_;  // By slot.
  ib::Services services_;
  std::optional<Sentry> sentry_;
  Commons commons_;
  stream::PacketLanes packet_lanes_{*runtime_.clock};
  core::IntrusiveList<UdLane, UdLane> lanes_;
  core::IntrusiveList<UdLane, Due> due_;
  core::IntrusiveList<UdLane, Queued> queued_;
  core::Instant resets_muted_until_{};
  bool servicing_ = false;
};

}  // namespace towline::ud
