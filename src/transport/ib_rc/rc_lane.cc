#include "transport/ib_rc/rc_lane.h"

#include <endian.h>

#include <cerrno>
#include <chrono>

#include "core/base/format.h"
#include "transport/ib_rc/hub.h"

namespace towline::rc {
namespace {

// For the device to flush the work of a queue pair that we have stopped.
constexpr Duration kFlushPatience = std::chrono::seconds(1);

}  // namespace

RcLane::RcLane(Hub& hub, LinkId id, std::string peer_name)
    : PacketLane(hub.packet_lanes()),
      hub_(hub),
      id_(id),
      peer_name_(std::move(peer_name)),
      flush_timer_(hub.runtime().timers, [this] { OnFlushTimeout(); }) {}

void RcLane::Dial(const ib::Destination& to) {
  const Status reach = hub_.resources().device->port().CheckReach(to.setup.port);
  reach.ok() ? hub_.connector().Dial(id_, to) : Break(reach);
}

Status RcLane::Meet(const ip::SocketAddress& listener) {
  auto meeting = ib::CmMeeting::Ask(hub_.loop(), listener, [this](const auto& contact) {
    meeting_.reset();
    if (!contact.ok()) return Break(contact.status());
    const auto to = ib::Destination::FromContact(*contact);
    to ? Dial(*to) : Break({Code::kProtocol, "the listener's contact is malformed"});
  });
  const Status status = meeting.status();
  meeting_ = *std::move(meeting);
  return status;
}

void RcLane::Open(Connection connection) {
  stage_ = Stage::kOpen;
  messages_.emplace(hub_.resources(), std::move(connection.messages));
  bulk_.emplace(hub_.resources(), hub_.runtime().pool, static_cast<Owner&>(*this),
                std::move(connection.initiator),
                ib::BulkQueue::Limits{connection.read_depth, connection.max_message,
                                      hub_.resources().device->needs_fence_before_reads()});
  responder_ = std::move(connection.responder);
  hub_.Map(messages_->number(), *this);
  hub_.Map(bulk_->number(), *this);
}

void RcLane::OnDialed(Result<Connection> connection) {
  if (!connection.ok()) return Break(connection.status());
  checks_to_skip_ = 0;
  Open(*std::move(connection));
  events_->OnWritable();
}

core::Lane::Device RcLane::device() { return {&bulk_->queue(), hub_.resources().memory}; }

void RcLane::Schedule() { hub_.Schedule(*this); }

// Returns false if some must wait.
bool RcLane::WriteSignals() {
  if (messages_->credit().has_news() && messages_->has_room()) messages_->AddEmpty(0);
  if (owes_probe_ && messages_->has_room()) {
    messages_->AddProbe();
    owes_probe_ = false;
  }
  Commit();
  return !owes_probe_ && !messages_->credit().has_news();
}

void RcLane::Commit() {
  if (const int error = messages_->Commit()) [[unlikely]] {
    Break({Code::kDevice, "cannot post a send", error});
  }
}

void RcLane::OnPacket(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
    return OnMessageFailed("a receive", completion.status);
  }
  const std::uint32_t immediate =
      (completion.wc_flags & IBV_WC_WITH_IMM) != 0 ? be32toh(completion.imm_data) : 0;
  // A write with immediate data takes a receive too, but its length is not of our buffer.
  const bool has_data = completion.opcode == IBV_WC_RECV && completion.byte_len != 0;
  checks_to_skip_ = 0;
  PacketCredit& credit = messages_->credit();
  credit.OnReceive(immediate, has_data);
  if (has_output() || credit.has_news()) Schedule();
  if (has_data && !closed() && failure_.code() != Code::kProtocol) {
    const Status read = Read(hub_.resources().receives->DataOf(completion));
    if (!read.ok()) Break(read);
  }
  if ((immediate & PacketCredit::kHangUp) != 0) {
    Break(core::HungUp());
  }
}

void RcLane::OnSent(const ibv_wc& completion) {
  messages_->OnSent(completion.wr_id);
  if (completion.status != IBV_WC_SUCCESS) OnMessageFailed("a send", completion.status);
  if (closed()) Schedule();
}

// Sends and receives complete in no order among each other, so the work that caused a flush may
// still follow it. If none has by the next Service, that asks the device.
void RcLane::OnMessageFailed(std::string_view what, ibv_wc_status status) {
  Break(status == IBV_WC_WR_FLUSH_ERR ? Status() : ib::WorkFailure(what, status));
}

Status RcLane::CauseOfFlush(std::uint32_t queue_pair) {
  return hub_.adapter().CauseOfFlush(queue_pair);
}

void RcLane::OnDrained() {
  drained_ = true;
  // If we did not stop the queue pair ourselves, the probe's completion will tell why it did.
  Probe();
}

void RcLane::CheckLife() {
  if (stage_ == Stage::kDialing) return;
  if (checks_to_skip_ == 0) return Probe();
  --checks_to_skip_;
}

void RcLane::Probe() {
  owes_probe_ = true;
  messages_->credit().ReturnIfIdle();
  Schedule();
}

void RcLane::Break(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  broken_ = true;
  Schedule();
}

void RcLane::OnBulkBusy() {
  bulk_waits_ = true;
  hub_.AwaitResources(*this);
}

void RcLane::OnBulkLost(std::uint32_t queue_pair) {
  hub_.Unmap(queue_pair, *this);
  hub_.connector().Renew(id_);
  Probe();
}

void RcLane::OnBulkFailed(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  Schedule();
}

void RcLane::OnRenewed(Result<Connection> connection) {
  // The peer has closed its lane. Its last frames may be behind this news, and they tell why.
  if (closed() || connection.status().system_error() == ECONNREFUSED) return;
  if (const Status& why = connection.status(); !why.ok()) {
    return OnBulkFailed(
        {why.code() == Code::kRefused ? Code::kPeerLost : Code::kDevice,
         core::Formatted("cannot replace the queue pair for RDMA: %s", why.message()),
         why.system_error()});
  }
  bulk_->Renew(std::move(connection->initiator));
  hub_.Map(bulk_->number(), *this);
  Schedule();
}

void RcLane::Release(Bytes memory) {
  if (bulk_) bulk_->queue().Release(memory);
}

bool RcLane::Service() {
  if (closed()) {
    ServiceClosed();
    return false;
  }
  if (broken_ && failure_.ok()) [[unlikely]] {
    Break(CauseOfFlush(messages_->number()));
  }
  if (failure_.ok()) return stage_ == Stage::kOpen && ServiceOpen();
  ReportSent();
  // Every owner closes the lane in this call.
  if (!closed()) events_->OnLaneFailed(hub_.adapter().Explain(failure_));
  return true;
}

bool RcLane::ServiceOpen() {
  bool waits = !bulk_->queue().Resume();
  const bool progressed = closed() || ServiceOutput(std::exchange(bulk_waits_, false));
  if (closed()) return true;
  waits |= !broken_ && !WriteSignals();
  if (waits || bulk_waits_ || (has_unwritten() && messages_->credit().available()))
    hub_.AwaitResources(*this);
  return progressed;
}

void RcLane::Halt() {
  Break(hub_.adapter().status());
  meeting_.reset();
  flush_timer_.Stop();
  responder_.reset();
  if (bulk_) bulk_->Halt();
  if (messages_) messages_->Stop();
}

void RcLane::Close() {
  ib::Adapter& adapter = hub_.adapter();
  if (!adapter.halted() && adapter.Attempt([this] { StartLingering(); })) return;
  QuiesceAndDrop();
  Halt();
  stage_ = Stage::kDead;
}

void RcLane::StartLingering() {
  Quiesce();
  meeting_.reset();
  if (stage_ == Stage::kDialing) {
    stage_ = Stage::kDead;
  } else {
    hub_.Unmap(bulk_->number(), *this);
    bulk_->Close();
    responder_.reset();
    messages_->credit().Overdraw();
    stage_ = Stage::kLingering;
  }
  hub_.connector().Forget(id_);
  ServiceClosed();
}

// It lingers for as long as the peer's device acknowledges, however long the peer computes. Giving
// up would tell that peer that we were lost.
void RcLane::ServiceClosed() {
  if (stage_ == Stage::kLingering) {
    WriteBatch();
    // The peer may be lingering too, and waiting for our credit.
    if (!broken_ && has_unwritten()) WriteSignals();
    if (!broken_ && !hung_up_ && !has_unwritten() && messages_->has_room()) {
      messages_->AddEmpty(PacketCredit::kHangUp);
      Commit();
      hung_up_ = true;
    }
    if (broken_ || (hung_up_ && messages_->idle())) StartFlushing();
  }
  // Work that completed unsignalled is not flushed, so only a marker shows that the end has come.
  if (stage_ == Stage::kFlushing && messages_->has_room()) {
    messages_->AddProbe();
    Commit();
    stage_ = Stage::kDraining;
  }
  if (stage_ == Stage::kDraining && messages_->idle() &&
      (drained_ || !hub_.resources().device->reports_drained_queues())) {
    stage_ = Stage::kDead;
  }
  if (stage_ == Stage::kDead) {
    flush_timer_.Stop();
    hub_.Bury(*this, messages_ ? messages_->number() : 0);
  } else if (stage_ == Stage::kFlushing || (stage_ == Stage::kLingering && !hung_up_)) {
    hub_.AwaitResources(*this);
  }
}

void RcLane::StartFlushing() {
  stage_ = Stage::kFlushing;
  DropOutput();
  messages_->Stop();
  flush_timer_.Start(kFlushPatience);
}

void RcLane::Hurry() {
  DropOutput();
  ServiceClosed();
}

void RcLane::OnFlushTimeout() {
  stage_ = Stage::kDead;  // The device is gone.
  ServiceClosed();
}

}  // namespace towline::rc
