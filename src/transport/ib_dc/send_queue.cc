#include "transport/ib_dc/send_queue.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "transport/ib_common/rc_queue_pair.h"
#include "transport/ib_dc/dc_lane.h"

namespace towline::dc {
namespace {

constexpr Duration kPauseAfterSetback = std::chrono::milliseconds(50);

// So many rounds of the device's retries outlast any outage that is shorter than the peer timeout.
// Rounds are counted, not timed, so that a stall of ours uses up none.
std::int64_t MostSilences(Duration peer_timeout) {
  return (peer_timeout / ib::RetryTime(peer_timeout)) + 1;
}

// Soft-RoCE does not retry a packet that it cannot hand to the network: it fails the queue pair.
bool IsSilence(ibv_wc_status status, ib::Adapter& adapter) {
  return status == IBV_WC_RETRY_EXC_ERR ||
         ((status == IBV_WC_WR_FLUSH_ERR || status == IBV_WC_LOC_QP_OP_ERR) &&
          adapter.IsPortDown());
}

}  // namespace

SendQueue::SendQueue(DcTransport& transport, DcLane& lane)
    : Borrower(lane),
      transport_(transport),
      pool_(transport.pool()),
      slots_(transport.queues().slots),
      rdma_(*this, transport.adapter(), transport.queues().slots, lane.peer().terms),
      pause_(transport.runtime().timers, [this] { transport_.connector().CheckPeer(lane_.id()); }),
      max_inline_(transport.back_end().max_inline()) {}

// A target that all peers share cannot shut out one of them. That is harmless for a rendezvous,
// whose key ends with its endpoint. But a region's key lives on, so work on regions goes to a
// target that the peer keeps for this lane alone, and destroys when it closes (G2).
bool SendQueue::Admit(const core::Work& work, std::size_t) {
  if (shut_out_) return false;
  lane_.NoteOutput();
  BackEnd& back_end = transport_.back_end();
  if (region_target_ == 0 && work.region != core::RegionToken() && back_end.shares_target()) {
    if (!std::exchange(asked_for_region_target_, true)) {
      back_end.Attach(lane_.id(), lane_.peer(), {});
    }
    return false;
  }
  return !suspended_ && pool_.Admit(*this);
}

void SendQueue::OnRegionTarget(const Status& status, std::uint32_t target) {
  // The peer has closed its lane. Its last frames may be behind this event, and they tell why.
  if (status.system_error() == ECONNREFUSED) return;
  // After silence it asks again: keepalives judge whether the peer lives.
  if (!status.ok() && status.system_error() != ETIMEDOUT) {
    return lane_.Fail({Code::kDevice, "cannot attach: " + std::string(status.message())});
  }
  asked_for_region_target_ = false;
  region_target_ = target;
  lane_.Schedule();
}

// New packets wait meanwhile, or a steady stream of them would keep a read out for ever.
bool SendQueue::Fence() {
  fencing_ = !slots_.empty();
  return !fencing_;
}

void SendQueue::Yield() {
  // The read that they were held back for has been cancelled, or waits for something else now.
  if (fencing_ && slots_.empty()) [[unlikely]] {
    fencing_ = false;
    lane_.Schedule();
  }
  pool_.Yield(*this);
}

// Unless all slots are taken, its own initiator will wake the lane.
void SendQueue::OnBusy() {
  if (transport_.queues().slots.exhausted()) transport_.AwaitBuffers(lane_);
}

// Returns false if some must wait.
bool SendQueue::Resend() {
  for (; !unsent_.empty(); unsent_.pop_back()) {
    const MutableBytes packet = AddSlot(unsent_.back().size());
    if (packet.empty()) return false;
    std::ranges::copy(unsent_.back(), packet.begin());
    ++transport_.runtime().packets.resent;
  }
  return true;
}

void SendQueue::Resume() {
  if (!unsent_.empty()) [[unlikely]] {
    Resend();
    PostAdded();
  }
  if (!rdma_.Resume()) OnBusy();
}

void SendQueue::OnCompletion(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
    return OnFailure(completion);
  }
  slots_.ReturnUpTo(completion.wr_id);
  if (!rdma_.idle()) std::ignore = rdma_.OnCompletion(completion);
  silences_ = 0;
  lane_.NoteAnswer();
  const bool waits = rdma_.core_waits() || rdma_.has_flushed() || !unsent_.empty();
  waits || static_cast<DcLane&>(lane_).has_more() ? lane_.Schedule() : Yield();
}

[[gnu::noinline]] void SendQueue::OnFailure(const ibv_wc& completion) {
  slots_.ReturnUpTo(completion.wr_id - 1);
  const bool of_packet = !slots_.empty() && slots_.front().work == completion.wr_id;
  const Status rdma_failure = rdma_.OnCompletion(completion);
  if (!of_packet && rdma_failure.ok()) return;  // The RdmaQueue has dealt with it.
  const ibv_wc_status status = completion.status;
  const std::uint32_t outages_before = transport_.adapter().CountOutages();
  Status cause = rdma_failure.ok() ? ib::WorkFailure("a send", completion) : rdma_failure;
  if (status == IBV_WC_WR_FLUSH_ERR) cause = transport_.adapter().CauseOfFlush(completion.qp_num);
  Replace();
  // A receiver that was not ready has had a lease lapse, and will have room once it polls.
  if (status == IBV_WC_RNR_RETRY_EXC_ERR) return Suspend();
  // Silence may be an outage, a target that was taken away, or a refusal that was lost. It is a
  // failure only if it goes on, and until the peer shows life again it costs the pool nothing.
  if (IsSilence(status, transport_.adapter()) &&
      ++silences_ <= MostSilences(transport_.runtime().settings.peer_timeout)) {
    return Suspend();
  }
  if (status == IBV_WC_WR_FLUSH_ERR && !transport_.adapter().IsPortDown()) {
    flush_ =
        std::make_unique<UnjudgedFlush>(UnjudgedFlush{cause, rdma_failure.ok(), outages_before});
    return Suspend();
  }
  rdma_failure.ok() ? lane_.Break(cause) : lane_.Fail(cause);
}

void SendQueue::Suspend() {
  suspended_ = true;
  pause_.Start(kPauseAfterSetback);
}

void SendQueue::OnPeerAlive() {
  suspended_ = false;
  if (const std::unique_ptr<UnjudgedFlush> flush = std::move(flush_);
      flush && flush->outages_before == transport_.adapter().CountOutages()) {
    flush->of_packet ? lane_.Break(flush->cause) : lane_.Fail(flush->cause);
  }
  lane_.Schedule();
}

void SendQueue::Replace() {
  Stop();
  lane_.Schedule();
}

// The packets move out of their slots, which a dead peer must not hold.
void SendQueue::Stop() {
  pool_.Withdraw(*this);
  const auto behind_unsent = std::ssize(unsent_);
  while (!slots_.empty()) {
    const Bytes packet = slots_.front().bytes.first(slots_.front().used);
    unsent_.emplace(unsent_.begin() + behind_unsent, packet.begin(), packet.end());
    slots_.ReturnUpTo(slots_.front().work);
  }
  fencing_ = false;
  rdma_.OnStopped();
  transport_.OnBuffersFreed();
}

void SendQueue::DropRdma() {
  fencing_ = false;
  rdma_.TakeCoreWaits();
  if (!rdma_.idle()) Replace();
  rdma_.DropFlushed();
}

void SendQueue::DropAll() {
  pool_.Withdraw(*this);
  slots_.ReturnUpTo(UINT64_MAX);  // So that Stop copies none.
  Stop();
  unsent_.clear();
  suspended_ = true;
  pause_.Stop();
  rdma_.DropFlushed();
}

}  // namespace towline::dc
