#pragma once

#include <algorithm>
#include <climits>
#include <memory>

#include "core/base/timer.h"
#include "transport/ib_common/packet_credit.h"
#include "transport/ib_common/transport.h"
#include "transport/ib_rc/rc_control.h"
#include "transport/ib_rc/served_windows.h"

namespace towline::rc {

class RcLane;

core::TransportDriver Driver(std::shared_ptr<ib::AdapterSource> adapters);

// The most that one packet carries. It is part of the wire format.
inline constexpr std::size_t kPacketBytes = 4096;
// Work requests in one queue pair at a time.
inline constexpr std::uint32_t kQueueDepth = 60;
static_assert(kQueueDepth < ib::WorkChain::kCapacity &&
              kPacketBytes <= ib::SharedQueues::kSlotBytes);

// RC: each lane has queue pairs of its own, which share one completion queue and their buffers.
class RcTransport final : public ib::Transport {
 public:
  static constexpr Traits kTraits{core::TransportId::kRc, "rc", 256};

  using Transport::Transport;
  ~RcTransport() override { Stop(); }
  Status Open();

  core::Registrar* registrar() override { return &adapter().memory(); }
  std::ptrdiff_t lanes_below_limit() const override;
  // For rc://host:port.
  Result<std::vector<core::Contact>> Resolve(std::string_view host_port) override;
  Result<std::unique_ptr<core::Acceptor>> Listen(std::string_view host_port,
                                                 core::Acceptor::Handler handler) override;
  Result<core::LanePtr> Dial(const core::Contact& contact) override;

  // The rest is for lanes.
  ib::SharedQueues& queues() { return queues_; }
  ib::ReceiveBudget& receive_budget() { return receive_budget_; }
  ServedWindows& served_windows() { return served_windows_; }
  ib::WorkChain& packet_chain() { return packet_chain_; }
  ib::WorkChain& rdma_chain() { return rdma_chain_; }
  // The id of the latest RDMA work request of any lane.
  std::uint64_t& last_rdma_work() { return last_rdma_work_; }
  void Attach(ib::ConnectionId id, std::uint8_t index) { control_.Attach(id, index); }
  // For each lane, on a device that has no shared receive queue. Its window grows to two thirds of
  // them, and the rest are for packets that need no credit.
  std::uint32_t own_receives() const {
    return std::clamp(device().receive_buffers() / 16, 8U, 24U);
  }
  // Their receives have their places in the completion queue.
  std::size_t most_lanes_with_own_receives() const;

  // Whose completions those of that queue pair are. Null ends that.
  void Map(std::uint32_t queue_pair, RcLane* lane);

  // After an error every work request completes, signalled or not, and an overrun of the completion
  // queue is fatal. So each one reserves an entry in it. As with slots, a queue pair may hold only
  // fewer than are left.
  bool HasEntryFor(std::size_t held) const { return held < kQueueDepth && held < free_entries_; }
  void ReserveEntries(std::size_t count) { free_entries_ -= count; }
  void ReturnEntries(std::size_t count) {
    free_entries_ += count;
    OnBuffersFreed();
  }
  // Unsignalled work keeps its entry until more follows, which on an idle queue may be never.
  bool entries_are_scarce() const { return free_entries_ < send_entries_ / 2; }

 private:
  std::unique_ptr<ib::Lane> MakeLane(ib::ConnectionId id) override;
  bool PollDevice(core::Instant now) override;
  void PollAllCompletions() override { queues_.cq.PollAll(); }
  bool ArmDevice() override { return queues_.cq.Arm(); }
  void StopDevice() noexcept override;
  void OnQueueDrained(std::uint32_t queue_pair) override;

  RcLane* LaneOf(std::uint32_t queue_pair);
  void ProbeAll();

  ib::SharedQueues queues_;
  // Every lane always has the smallest window, so a grant never waits for a buffer. The last
  // quarter of the buffers is for packets that need no credit, or wait to be posted again.
  ib::ReceiveBudget receive_budget_{
      .ungranted = INT_MAX, .unassigned = static_cast<int>(device().receive_buffers() * 3 / 4)};
  ServedWindows served_windows_{adapter().memory(), runtime().pool};
  ib::WorkChain packet_chain_;
  ib::WorkChain rdma_chain_;
  std::uint64_t last_rdma_work_ = 0;
  std::size_t send_entries_ = 0;  // Of the completion queue.
  std::size_t free_entries_ = 0;
  core::FlatMap<std::uint32_t, RcLane*> by_queue_pair_;
  std::pair<std::uint32_t, RcLane*> last_mapping_{};  // That was looked up.
  RcControl control_{*this};
  core::Timer probe_timer_{runtime().timers, [this] { ProbeAll(); }};
};

}  // namespace towline::rc
