#include "transport/ib_rc/rc_lane.h"

#include <endian.h>

#include <cerrno>
#include <chrono>

#include "absl/strings/str_format.h"
#include "transport/ib_rc/hub.h"

namespace towline::rc {
namespace {

// A lane takes no more data while this much waits: the core's queue can still withdraw it.
constexpr std::size_t kMaxGatheredBytes = 4 * kPacketBytes;
// A burst is more than this many frames between two polls, each soon after the last.
constexpr std::uint32_t kFramesBeforeBurst = 4;
constexpr Duration kGapInBurst = std::chrono::microseconds(20);
// For each stage of closing, which goes on beside the application.
constexpr Duration kClosingPatience = std::chrono::seconds(1);

}  // namespace

RcLane::RcLane(Hub& hub, LinkId id, std::string peer_name)
    : hub_(hub),
      id_(id),
      peer_name_(std::move(peer_name)),
      closing_timer_(hub.runtime().timers, [this] { OnClosingTimeout(); }) {}

void RcLane::Dial(const Destination& to) {
  const ib::Port& port = hub_.resources().device->port();
  if (port.address.CanReach(to.setup.port)) return hub_.connector().Dial(id_, to);
  Break({Code::kRefused,
         absl::StrFormat("our port %s, at %s, is on another kind of network than %s; see "
                         "TOWLINE_DEVICES and TOWLINE_GID_INDEX",
                         port.name(), port.address.ToString(), to.setup.port.ToString())});
}

Status RcLane::Meet(const ip::SocketAddress& listener) {
  auto meeting = ib::CmMeeting::Ask(hub_.loop(), listener, [this](const auto& contact) {
    meeting_.reset();
    if (!contact.ok()) return Break(contact.status());
    const std::optional<Destination> to = Destination::FromContact(*contact);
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
                BulkQueue::Limits{connection.read_depth, connection.max_message});
  responder_ = std::move(connection.responder);
  hub_.Map(messages_->number(), *this);
  hub_.Map(bulk_->number(), *this);
}

void RcLane::OnDialed(Result<Connection> connection) {
  if (!connection.ok()) return Break(connection.status());
  Open(*std::move(connection));
  events_->OnWritable();
}

core::Lane::Device RcLane::device() { return {&*bulk_, hub_.resources().memory.get()}; }

core::Lane::SendResult RcLane::Send(Bytes header, core::Gather payload, core::SendToken* token) {
  if (stage_ != Stage::kOpen || broken_) [[unlikely]] {
    return SendResult::kBusy;  // It will fail, or say when it is up.
  }
  const bool gather = ShouldGather();
  if (!writer_) {
    if (!gather && SendWhole(header, payload)) return SendResult::kDone;
    writer_ = hub_.writers().Borrow();
  }
  hub_.Schedule(*this);
  const bool backed_up =
      writer_->unwritten_bytes() >= kMaxGatheredBytes || writer_->owes_many_receipts();
  if (writer_->full() || (token != nullptr && backed_up)) {
    owes_writable_ = true;
    return SendResult::kBusy;
  }
  writer_->Append(header, payload, token);
  if (!gather || writer_->unwritten_bytes() >= kMaxGatheredBytes) Write();
  return token == nullptr || writer_->TakeSoleReceipt() ? SendResult::kDone : SendResult::kPending;
}

bool RcLane::ShouldGather() {
  if (reading_) return true;
  if (std::exchange(round_, hub_.round()) != round_) frames_in_round_ = 0;
  if (++frames_in_round_ <= kFramesBeforeBurst) return false;
  if (writer_ && writer_->has_unwritten()) return true;
  const core::Instant now = hub_.runtime().clock->Now();
  return now - std::exchange(last_frame_, now) < kGapInBurst;
}

bool RcLane::SendWhole(Bytes header, core::Gather payload) {
  const std::size_t size =
      stream::PreambleSize(stream::MakePrefix(header.size(), payload.size())) + payload.size();
  const MutableBytes packet =
      size <= kPacketBytes ? messages_->AddData(size, size) : MutableBytes();
  if (packet.empty()) return false;
  core::Flatten(payload, stream::WritePreamble(packet.data(), header, payload.size()));
  Commit();
  return true;
}

bool RcLane::Write() {
  bool wrote = false;
  while (writer_ && writer_->has_unwritten() && !broken_) {
    const MutableBytes packet = messages_->AddData(1, writer_->unwritten_bytes());
    if (packet.empty()) break;
    writer_->WriteTo(packet);
    wrote = true;
  }
  Commit();
  return wrote;
}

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
    return Break(ib::WorkFailure("a receive", completion.status));
  }
  const std::uint32_t immediate =
      (completion.wc_flags & IBV_WC_WITH_IMM) != 0 ? be32toh(completion.imm_data) : 0;
  // A write with immediate data takes a receive too, but its length is not of our buffer.
  const bool has_data = completion.opcode == IBV_WC_RECV && completion.byte_len != 0;
  PacketCredit& credit = messages_->credit();
  credit.OnReceive(immediate, has_data);
  if (writer_ || credit.has_news()) hub_.Schedule(*this);
  if (has_data && !closed() && failure_.code() != Code::kProtocol) {
    reading_ = true;
    const bool framed = reader_.Feed(hub_.resources().receives->DataOf(completion), events_);
    reading_ = false;
    if (!framed) Break({Code::kProtocol, "the other side does not speak Towline"});
  }
  if ((immediate & PacketCredit::kHangUp) != 0) {
    Break({Code::kPeerLost, "the connection ended without a goodbye"});
  }
}

void RcLane::OnSent(const ibv_wc& completion) {
  messages_->OnSent(completion.wr_id);
  if (completion.status != IBV_WC_SUCCESS) Break(ib::WorkFailure("a send", completion.status));
  if (closed()) hub_.Schedule(*this);
}

void RcLane::OnDrained() {
  drained_ = true;
  // If we did not stop the queue pair ourselves, the probe's completion will tell why it did.
  Probe();
}

void RcLane::Probe() {
  if (stage_ == Stage::kDialing) return;
  owes_probe_ = true;
  messages_->credit().ReturnIfIdle();
  hub_.Schedule(*this);
}

void RcLane::Break(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  broken_ = true;
  hub_.Schedule(*this);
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
  hub_.Schedule(*this);
}

void RcLane::OnRenewed(Result<Connection> connection) {
  // The peer has closed its lane. Its last frames may be behind this news, and they tell why.
  if (closed() || connection.status().system_error() == ECONNREFUSED) return;
  if (const Status& why = connection.status(); !why.ok()) {
    return OnBulkFailed(
        {why.code() == Code::kRefused ? Code::kPeerLost : Code::kDevice,
         absl::StrFormat("cannot replace the queue pair for RDMA: %s", why.message()),
         why.system_error()});
  }
  bulk_->Renew(std::move(connection->initiator));
  hub_.Map(bulk_->number(), *this);
  hub_.Schedule(*this);
}

void RcLane::Release(const ibv_mr& region) {
  if (bulk_) bulk_->Release(region);
}

bool RcLane::ReportSent() {
  bool reported = false;
  while (core::SendToken* token = writer_ && !closed() ? writer_->PopSent() : nullptr) {
    token->OnSent();
    reported = true;
  }
  return reported;
}

bool RcLane::Service() {
  if (closed()) {
    ServiceClosed();
    return false;
  }
  if (failure_.ok()) return stage_ == Stage::kOpen && ServiceOpen();
  ReportSent();
  // Every owner closes the lane in this call.
  if (!closed()) events_->OnLaneFailed(hub_.Explain(failure_));
  return true;
}

bool RcLane::ServiceOpen() {
  bool progressed = Write();
  progressed |= ReportSent();
  bool waits = !closed() && !bulk_->Resume();
  const bool has_room =
      !writer_ || (!writer_->full() && writer_->unwritten_bytes() < kMaxGatheredBytes);
  if (!closed() && (bulk_waits_ || (owes_writable_ && has_room))) {
    progressed |= owes_writable_ && has_room;
    owes_writable_ = bulk_waits_ = false;
    events_->OnWritable();
    if (!closed()) progressed |= Write();
    progressed |= ReportSent();
  }
  if (closed()) return true;

  waits |= !broken_ && !WriteSignals();
  if (writer_ && writer_->idle()) hub_.writers().Return(std::move(writer_));
  const bool unwritten = writer_ && writer_->has_unwritten();
  if (owes_writable_ && !unwritten) hub_.Schedule(*this);
  if (waits || bulk_waits_ || (unwritten && messages_->credit().available()))
    hub_.AwaitResources(*this);
  return progressed;
}

void RcLane::Close() {
  events_ = nullptr;
  closed_ = true;
  meeting_.reset();
  if (stage_ == Stage::kDialing) {
    stage_ = Stage::kDead;
  } else {
    hub_.Unmap(bulk_->number(), *this);
    bulk_->Close();
    responder_.reset();
    if (writer_) writer_->AbandonAll();
    messages_->credit().Overdraw();
    stage_ = Stage::kLingering;
    closing_timer_.Start(kClosingPatience);
  }
  hub_.connector().Forget(id_);
  ServiceClosed();
}

void RcLane::ServiceClosed() {
  if (stage_ == Stage::kLingering) {
    Write();
    if (!broken_ && !hung_up_ && !(writer_ && writer_->has_unwritten()) && messages_->has_room()) {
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
    closing_timer_.Stop();
    hub_.Bury(*this, messages_ ? messages_->number() : 0);
  } else if (stage_ == Stage::kFlushing || (stage_ == Stage::kLingering && !hung_up_)) {
    hub_.AwaitResources(*this);
  }
}

void RcLane::StartFlushing() {
  stage_ = Stage::kFlushing;
  if (writer_) hub_.writers().Return(std::move(writer_));
  messages_->Stop();
  closing_timer_.Start(kClosingPatience);
}

void RcLane::Hurry() {
  if (writer_) hub_.writers().Return(std::move(writer_));
  ServiceClosed();
}

void RcLane::OnClosingTimeout() {
  if (stage_ != Stage::kLingering) {
    stage_ = Stage::kDead;  // The device is gone.
  } else if (writer_ && writer_->has_unwritten()) {
    closing_timer_.Start(kClosingPatience);
  } else {
    StartFlushing();
  }
  Hurry();
}

}  // namespace towline::rc
