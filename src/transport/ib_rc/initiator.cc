#include "transport/ib_rc/initiator.h"

#include <cerrno>
#include <chrono>

#include "core/base/format.h"
#include "transport/ib_rc/rc_lane.h"

namespace towline::rc {
namespace {

// A target that has refused something falls silent, and its refusal can be lost. So silence is only
// the peer's death if it goes on, or if the lane's probe meets it too.
constexpr int kMaxSilences = 3;
constexpr Duration kPauseBeforeRetry = std::chrono::milliseconds(100);

}  // namespace

Initiator::Initiator(RcTransport& transport, RcLane& lane, std::uint8_t index)
    : transport_(transport),
      lane_(lane),
      rdma_(*this, transport.adapter(), transport.queues().slots, lane.peer().terms),
      retry_(transport.runtime().timers, [this] { transport_.Attach(lane_.id(), index_); }),
      index_(index) {}

bool Initiator::Admit(const core::Work&, std::size_t held) {
  lane_.NoteOutput();
  if (stage_ == Stage::kUnused) [[unlikely]] {
    transport_.Attach(lane_.id(), index_);
    stage_ = Stage::kFirstAttach;
  }
  if (index_ == kRequesterIndex && held + 2 > kMaxServedReads) return false;
  return usable() && transport_.HasEntryFor(((held + 2) * entries_each()) - 1);
}

void Initiator::OnAttached(const Status& status, Attachment attachment) {
  // The peer has closed its lane. Its last frames may be behind this event, and they tell why.
  if (status.system_error() == ECONNREFUSED) return;
  // That may pass, or its process may only be stopped. The lane's probes judge whether it lives.
  if (ib::IsOutage(status)) return retry_.Start(kPauseBeforeRetry);
  if (status.ok()) {
    stage_ = Stage::kUsed;
    pair_ = std::move(attachment.pair);
    serial_ = attachment.serial;
    if (index_ == kRequesterIndex) requester_.emplace(std::move(attachment.requests));
    stale_ = transport_.last_rdma_work() | kIdBit;
    transport_.Map(pair_.number(), &lane_);
  } else if (stage_ == Stage::kFirstAttach) {
    stage_ = Stage::kUnavailable;
    transport_.runtime().log(LogLevel::kWarning,
                             "op=attach goes on without a queue pair for RDMA to %s: %s",
                             lane_.peer_name(), status.ToString());
  } else {
    lane_.Fail({Code::kDevice,
                core::Formatted("cannot replace the queue pair for RDMA: %s", status.message()),
                status.system_error()});
  }
  lane_.Schedule();
}

ibv_send_wr& Initiator::Add(ibv_wr_opcode opcode, const ibv_sge& data, unsigned flags) {
  transport_.ReserveEntries(entries_each());
  return transport_.rdma_chain().Add(++transport_.last_rdma_work() | kIdBit, opcode, data, flags);
}

void Initiator::PostAdded() {
  ib::WorkChain& chain = transport_.rdma_chain();
  if (chain.empty() || refused_) return chain.Clear();
  chain.back().send_flags |= IBV_SEND_SIGNALED;
  if (const int error = Post(chain)) {
    refused_ = true;
    lane_.Fail({Code::kDevice, "cannot post RDMA work", error});
  }
}

int Initiator::Post(ib::WorkChain& chain) {
  if (!requester_) return chain.Post(pair_.qp());
  int error = 0;
  for (const ibv_send_wr& read : chain.requests()) {
    if (error == 0) error = requester_->Post(pair_.qp(), read);
  }
  chain.Clear();
  return error;
}

void Initiator::OnServerStopped(std::uint32_t serial) {
  if (usable() && serial == (serial_ & kSerialMask)) Replace();
}

void Initiator::OnBusy() { transport_.AwaitBuffers(lane_); }

void Initiator::OnCompletion(ibv_wc completion) {
  if ((completion.wr_id & ~ReadRequester::kIdBit) <= stale_) return;
  if (requester_) {
    const std::optional<ibv_wc> read = requester_->OnCompletion(completion);
    if (!read) return;
    completion = *read;
  }
  if (completion.status == IBV_WC_SUCCESS) {
    silences_ = 0;
    lane_.NoteAnswer();
  }
  Status failure = rdma_.OnCompletion(completion);
  if (failure.ok()) return;
  if (completion.status == IBV_WC_RETRY_EXC_ERR && ++silences_ <= kMaxSilences) return Replace();
  if (completion.status == IBV_WC_WR_FLUSH_ERR) {
    failure = transport_.adapter().CauseOfFlush(completion.qp_num);
  }
  Destroy();
  lane_.Fail(failure);
}

bool Initiator::Await(std::uint64_t id) {
  return transport_.queues().cq.Await(id, [this](const ibv_wc& completion) {
    return completion.qp_num == pair_.number() &&
           (completion.wr_id & (kIdBit | ReadRequester::kIdBit)) == kIdBit &&
           completion.wr_id > stale_;
  });
}

void Initiator::Replace() {
  Destroy();
  transport_.Attach(lane_.id(), index_);
  lane_.Probe();
}

// Once the queue pair is destroyed, the device touches none of its work's memory.
void Initiator::Destroy() {
  transport_.Map(pair_.number(), nullptr);
  pair_ = {};
  requester_.reset();
  stale_ = UINT64_MAX;
  // Some devices leave its completions in the queue, where they would outlast their entries.
  if (!rdma_.idle() && !transport_.adapter().halted()) transport_.queues().cq.PollAll();
  rdma_.OnStopped();
}

void Initiator::Close() {
  retry_.Stop();
  if (rdma_.idle() && pair_.is_open() && !transport_.adapter().halted()) {
    transport_.Map(pair_.number(), nullptr);
    transport_.connector().thread().Discard(std::exchange(pair_, {}));
  }
  Destroy();
  rdma_.DropFlushed();
}

}  // namespace towline::rc
