#pragma once

#include <bitset>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "core/lane/transport.h"
#include "transport/ib_common/adapter.h"
#include "transport/ib_common/lane.h"
#include "transport/ib_common/port_ranking.h"

namespace towline::ib {

// The base of the RC, UD and DC transports. It accepts and dials, owns the lanes, hands them the
// control thread's events, and services those that are due. A derived class adds its queues.
//
// The derived class has `Status Open()`, which ends with Start. Its destructor calls Stop.
class Transport : public core::Transport, public core::ListLink<Adapter> {
 public:
  struct Traits {
    core::TransportId id;
    std::string_view name;
    // Callers are told to wait while the worker has yet to take this many events.
    std::size_t max_events;
  };

  // `Derived` has kTraits.
  template <typename Derived>
  static core::TransportDriver MakeDriver(std::shared_ptr<AdapterSource> adapters) {
    auto open = [adapters = std::move(adapters)](core::Runtime& runtime, core::EventLoop& loop) {
      return adapters->OpenTransport(runtime, loop, OpenOn<Derived>);
    };
    const auto inspect = [](const core::Settings& settings) {
      return InspectPorts(settings, Derived::kTraits.name);
    };
    return {.name = Derived::kTraits.name,
            .always_in_clear = true,
            .inspect = inspect,
            .open = std::move(open)};
  }

  Transport(const Traits& traits, std::shared_ptr<Adapter> adapter);

  core::TransportId id() const final { return traits_.id; }
  std::string_view name() const final { return traits_.name; }
  Result<std::unique_ptr<core::Acceptor>> Advertise(core::Acceptor::Handler handler) final;
  bool has_other_ports() const final { return adapter_->has_other_ports(); }
  std::vector<std::unique_ptr<core::Transport>> OpenOtherPorts() final;
  bool Carries(const core::Lane& lane) const final {
    return lane.transport() == name() && lane.link().id == adapter_->number();
  }
  int AffinityTo(const core::Contact& contact) const final;
  bool HasNearerPortTo(const core::Contact& contact) const final;
  std::optional<core::Link> LinkTo(const core::Contact& contact) final;
  core::Link LinkTo(const PortAddress& peer) const;
  bool can_spare_lane() const final { return lanes_below_limit() > 0; }
  Result<core::LanePtr> Dial(const core::Contact& contact) override {
    return Connect(contact, Divertible::kNo);
  }
  Result<core::LanePtr> DialUnlessFull(const core::Contact& contact) final {
    return Connect(contact, Divertible::kYes);
  }
  bool Poll(core::Instant now) final;
  Activity TakeActivity() final;
  void Flush() final;
  bool Arm() final;
  void Halt() noexcept final { adapter_->Halt(); }

  Adapter& adapter() const { return *adapter_; }
  const Device& device() const { return adapter_->device(); }
  core::Runtime& runtime() const { return adapter_->runtime(); }
  Connector& connector() const { return adapter_->connector(); }

  // For lanes.
  stream::Batching& batching() { return batching_; }
  void Schedule(Lane& lane) { scheduler_.Schedule(lane); }
  // Gives the lane ticks, until it needs no more.
  void WatchForStall(Lane& lane);
  // Has the lane serviced after the next OnBuffersFreed.
  void AwaitBuffers(Lane& lane) { awaiting_buffers_.PushBack(lane); }
  void OnBuffersFreed() {
    while (Lane* lane = awaiting_buffers_.PopFront()) Schedule(*lane);
  }
  // The queue pair on which UD sends its packets, and DC its credit updates. RC has none.
  DatagramQueue& datagrams() const { return *datagrams_; }
  // If it has none, the lane is serviced when its turn comes.
  bool HasDatagramRoom(Lane& lane) {
    if (datagrams_->room() != 0) return true;
    if (!awaiting_datagrams_.Linked(lane)) awaiting_datagrams_.PushBack(lane);
    return false;
  }
  // While lanes are being serviced, their datagrams wait for one doorbell at the end.
  void PostDatagrams() {
    if (!servicing_) datagrams_->Post();
  }
  // As Connector::Disconnect, but the poll waits for it to leave. A process may exit as soon as its
  // Close has returned, and the peer's close needs those bytes.
  void Disconnect(ConnectionId id, std::uint64_t offset, std::vector<std::byte> tail) {
    connector().Disconnect(id, offset, std::move(tail));
    has_unsent_disconnects_ = true;
  }
  // Forgets a lane that has nothing more to do, and deletes it once it has been serviced.
  void Remove(Lane& lane);

  // For the control thread.
  TransportControl& control() const { return *control_; }
  Terms terms() const;
  bool IsListening(Service service) const;
  bool has_too_many_events() const { return events_.size() >= traits_.max_events; }
  // Has the worker call `event` when it next polls, and wakes it.
  void PostEvent(CallQueue::Call event);
  // The same, with the lane of that connection, unless it is gone by then.
  template <typename DerivedLane = Lane>
  void PostEvent(ConnectionId id, auto event) {
    PostEvent([this, id, event = std::move(event)]() mutable {
      if (Lane* lane = Find(id)) std::invoke(event, static_cast<DerivedLane&>(*lane));
    });
  }
  // Opens the lane that dialled, or a new one for `service`.
  void PostEstablished(const Connection& connection, std::optional<Service> service,
                       TransportControl::Handover handover);

  // For the Adapter.
  bool lingering();
  void OnDeviceFailed(const Status& cause);
  void OnPortChanged() {
    for (Lane& lane : lanes_) Schedule(lane);
  }
  void FollowPartition() {
    if (datagrams_ != nullptr) datagrams_->FollowPartition();
  }
  // It needs no memory, does not make upcalls, and may be repeated.
  void OnHalt() noexcept;
  // The queue pair may be another transport's.
  virtual void OnQueueDrained(std::uint32_t /*queue_pair*/) {}

 protected:
  Status OpenDatagrams(const DatagramQueue::Shape& shape);
  // `control` must last until Stop.
  void Start(TransportControl& control);
  // Deletes the lanes, which need the derived class's queues.
  void Stop();

  Lane& AddLane(ConnectionId id);
  std::size_t lane_count() const { return by_id_.size(); }
  core::IntrusiveList<Lane, Transport>& lanes() { return lanes_; }
  // Null if there is none. Packets come in runs, so the last result is kept.
  Lane* Find(ConnectionId id) {
    return last_found_ != nullptr && last_found_->id() == id ? last_found_ : Search(id);
  }
  // Returns whether there were any. They may make upcalls.
  bool TakeEvents() { return !events_.empty() && RunEvents(); }

  Terms terms_;  // Ours. They must not change after Start.

 private:
  class Acceptor;

  template <typename Derived>
  static AdapterSource::Opened OpenOn(std::shared_ptr<Adapter> adapter) {
    auto transport = std::make_unique<Derived>(Derived::kTraits, std::move(adapter));
    if (Status status = transport->Open(); !status.ok()) return status;
    static_cast<Transport&>(*transport).open_on_ = OpenOn<Derived>;
    return std::unique_ptr<core::Transport>(std::move(transport));
  }

  virtual std::unique_ptr<Lane> MakeLane(ConnectionId id) = 0;
  // Takes a batch of completions off the device, and acts on all that have been taken. Returns
  // whether there were any. `now` may be out of date.
  virtual bool PollDevice(core::Instant now) = 0;
  // Takes all completions off the device, for the next PollDevice to act on.
  virtual void PollAllCompletions() = 0;
  // As Arm, for the derived class's completion queues.
  virtual bool ArmDevice() = 0;
  // Stops work that the lanes do not stop themselves. It needs no memory, and may be repeated.
  virtual void StopDevice() noexcept {}

  Result<core::LanePtr> Connect(const core::Contact& contact, Divertible divertible);
  Lane* Search(ConnectionId id);
  bool RunEvents();
  void OnStallTick();
  bool has_due() const {
    return scheduler_.has_due() || (!awaiting_datagrams_.empty() && datagrams_->room() != 0);
  }
  bool ServiceDue();
  bool is_busy() const { return batching_.round < busy_until_round_; }

  const Traits traits_;
  const std::shared_ptr<Adapter> adapter_;
  AdapterSource::Opened (*open_on_)(std::shared_ptr<Adapter>) = nullptr;  // Another of its kind.
  std::bitset<core::kMaxPorts> other_ports_;                              // That have one.
  TransportControl* control_ = nullptr;
  std::unique_ptr<DatagramQueue> datagrams_;
  stream::Batching batching_;
  CallQueue events_;

  mutable std::mutex services_mutex_;  // Held for changes, and for the control thread's reads.
  std::map<Service, core::Acceptor::Handler> services_;
  Service last_service_;

  core::IntrusiveList<Lane, Transport> lanes_;  // It owns them.
  core::FlatMap<ConnectionId, Lane*> by_id_;
  Lane* last_found_ = nullptr;
  core::Scheduler<Lane> scheduler_;
  core::IntrusiveList<Lane, AwaitsBuffers> awaiting_buffers_;
  core::IntrusiveList<Lane, DatagramQueue> awaiting_datagrams_;
  core::IntrusiveList<Lane, StallDetector> watched_;
  core::Timer stall_ticks_{runtime().timers, [this] { OnStallTick(); }};
  bool servicing_ = false;
  bool has_unsent_disconnects_ = false;
  std::uint64_t busy_until_round_ = 0;
};

inline void Lane::Schedule() { transport_.Schedule(*this); }

inline void Lane::NoteOutput() {
  detector_.OnOutput();
  if (!output_starts_ticks_) [[likely]] {
    return;
  }
  output_starts_ticks_ = false;
  transport_.WatchForStall(*this);
}

}  // namespace towline::ib
