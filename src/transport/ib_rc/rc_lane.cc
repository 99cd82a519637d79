#include "transport/ib_rc/rc_lane.h"

#include <endian.h>

#include <algorithm>
#include <chrono>

namespace towline::rc {
namespace {

constexpr std::uint64_t kPacketsPerSignal = 16;
// For the device to flush a queue pair that we have stopped. After that it counts as gone.
constexpr Duration kLongestTeardown = std::chrono::seconds(1);

// Each send's immediate data has the low byte of the limit, the credit given back in the next byte,
// and this. A send with no data needs no credit.
constexpr std::uint32_t kOutOfCredit = 1 << 16;
// Only in a send with no data. The bits above it are from the stopped ReadServer's serial.
constexpr std::uint32_t kServerStopped = 1 << 17;
constexpr int kSerialShift = 18;

}  // namespace

RcLane::RcLane(RcTransport& transport, ib::ConnectionId id)
    : Lane(transport, id),
      transport_(transport),
      credit_{.limit = ib::kFirstPacket + ib::kMinWindow},
      window_(transport.queues().srq != nullptr ? transport.receive_budget() : own_budget_),
      slots_(transport.queues().slots),
      teardown_timer_(transport.runtime().timers, [this] {
        teardown_ = Teardown::kTimedOut;
        Schedule();
      }) {
  window_.Resize(ib::kMinWindow);
  window_.Grant(ib::kMinWindow);
  window_.Advertise();
}

RcLane::~RcLane() {
  transport_.Map(packets_.number(), nullptr);
  packets_ = {};  // Only then are the slots free.
  RetireUpTo(posted_);
}

Status RcLane::Resolve(const ip::SocketAddress& listener) {
  url_ = "rc://" + listener.ToString();
  auto resolver =
      CmResolver::Ask(transport_.adapter().loop(), listener, [this](const auto& contact) {
        resolver_.reset();
        if (!contact.ok()) return Break(contact.status());
        const auto to = ib::Destination::FromContact(*contact);
        to ? Connect(*to) : Break({Code::kProtocol, "the listener's contact is malformed"});
      });
  resolver_ = std::move(*resolver);
  return resolver.status();
}

void RcLane::Adopt(PacketQueuePair packets, std::shared_ptr<Targets> targets) {
  own_receives_ = std::move(packets.own_receives);
  if (own_receives_ != nullptr) receives_ = own_receives_.get();
  packets_ = std::move(packets.pair);
  targets_ = std::move(targets);
  max_packet_ = peer().terms.single_mtu != 0 ? peer().terms.mtu_bytes() : kPacketBytes;
  transport_.Map(packets_.number(), this);
}

void RcLane::OnAttached(std::uint8_t index, const Status& status, Attachment initiator) {
  if (!closed()) initiators_[index].OnAttached(status, std::move(initiator));
}

void RcLane::Serve(Attachment server) {
  if (closed() || transport_.adapter().halted()) return;
  if (server_ != nullptr) server_->Destroy();
  server_ = std::make_unique<ReadServer>(transport_, *this, std::move(server));
  server_->Replenish();
}

void RcLane::OnServerStopped(std::uint64_t serial) {
  stop_notice_ = kServerStopped |
                 (static_cast<std::uint32_t>(serial & Initiator::kSerialMask) << kSerialShift);
  Schedule();
}

bool RcLane::ResumeRdma() {
  if (server_ != nullptr) server_->Replenish();
  return initiators_.Resume();
}

inline bool RcLane::HasRoom() {
  if (transport_.HasEntryFor(posted_ - completed_)) [[likely]] {
    return true;
  }
  transport_.AwaitBuffers(*this);
  return false;
}

[[gnu::always_inline]] inline ibv_send_wr& RcLane::Add(ibv_wr_opcode opcode, const ibv_sge& data,
                                                       unsigned flags) {
  transport_.ReserveEntries(1);
  if (++posted_ - signalled_ == kPacketsPerSignal) {
    signalled_ = posted_;
    flags |= IBV_SEND_SIGNALED;
  }
  return transport_.packet_chain().Add(posted_, opcode, data, flags);
}

[[gnu::always_inline]] inline void RcLane::AddSend(const ibv_sge& data, unsigned flags) {
  const std::uint32_t immediate = (window_.Advertise() & 0xff) |
                                  (std::uint32_t{std::exchange(given_back_, 0)} << 8) |
                                  ib::FlagIf(credit_.available() == 0, kOutOfCredit);
  Add(IBV_WR_SEND_WITH_IMM, data, flags).imm_data = htobe32(immediate);
}

MutableBytes RcLane::NewPacket(std::size_t least, std::size_t most) {
  if (credit_.available() <= 0 || least > max_packet_ || !HasRoom()) return {};
  if (auto* slot = most > packets_.max_inline() ? slots_.Take() : nullptr) {
    const MutableBytes packet = slot->bytes.first(std::min(most, max_packet_));
    ++credit_.next;
    AddSend(transport_.queues().slots.Describe(packet), 0);
    slot->work = posted_;
    wants_completion_ = true;
    return packet;
  }
  // Inline packets are also the way in which a lane goes on when others hold all slots.
  if (least > packets_.max_inline()) {
    transport_.AwaitBuffers(*this);
    return {};
  }
  const MutableBytes packet =
      transport_.packet_chain().scratch().first(std::min<std::size_t>(most, packets_.max_inline()));
  ++credit_.next;
  AddSend(ib::WorkChain::Inline(packet), IBV_SEND_INLINE);
  return packet;
}

void RcLane::Commit() {
  ib::WorkChain& chain = transport_.packet_chain();
  if (chain.empty()) return;
  if (wants_completion_ || transport_.entries_are_scarce()) {
    wants_completion_ = false;
    signalled_ = posted_;
    chain.back().send_flags |= IBV_SEND_SIGNALED;
  }
  if (const int error = chain.Post(packets_.qp())) [[unlikely]] {
    Break({Code::kDevice, "cannot post a send", error});
  }
}

// Returns false if it must wait.
bool RcLane::PostProbe() {
  if (!HasRoom()) return false;
  Add(IBV_WR_RDMA_WRITE, {}, 0).wr.rdma = {};
  wants_completion_ = true;
  Commit();
  return true;
}

// A peer that lies about credit gains only a wait in its own device.
void RcLane::OnPacket(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
    return OnPacketFailed("a receive", completion);
  }
  // A write with immediate data takes a receive too, but its length is not of our buffer.
  if (completion.opcode != IBV_WC_RECV) return;
  peer_is_connected_ = true;
  const std::uint32_t immediate = be32toh(completion.imm_data);
  credit_.Raise(credit_.next +
                static_cast<ib::PacketNumber>(static_cast<std::int8_t>(immediate - credit_.next)));
  if (const auto given_back = static_cast<std::uint8_t>(immediate >> 8)) {
    window_.OnGivenBack(given_back);
  }
  if (completion.byte_len == 0) return OnEmptyPacket(immediate);
  if ((immediate & kOutOfCredit) != 0) window_.Grow();
  window_.Slide();
  if (window_.owes_update()) Schedule();
  Deliver(receives_->DataOf(completion));
}

[[gnu::noinline]] void RcLane::OnEmptyPacket(std::uint32_t immediate) {
  if ((immediate & kServerStopped) != 0) initiators_.OnServerStopped(immediate >> kSerialShift);
  Schedule();
}

void RcLane::OnWorkCompleted(const ibv_wc& completion) {
  if ((completion.wr_id & Initiator::kIdBit) != 0) return initiators_.OnCompletion(completion);
  if ((completion.wr_id & ReadServer::kIdBit) != 0) {
    if (server_ != nullptr) server_->OnCompletion(completion);
    return;
  }
  RetireUpTo(completion.wr_id);
  if (completion.status != IBV_WC_SUCCESS) OnPacketFailed("a send", completion);
  if (closed()) Schedule();
}

// A completion stands for the unsignalled work before it too.
void RcLane::RetireUpTo(std::uint64_t work) {
  slots_.ReturnUpTo(work);
  transport_.ReturnEntries(work - std::exchange(completed_, work));
}

// Sends and receives complete in no order among each other, so the work that caused a flush may
// still follow it. If none has by the next Service, that asks the device.
[[gnu::noinline]] void RcLane::OnPacketFailed(std::string_view what, const ibv_wc& completion) {
  if (completion.status != IBV_WC_WR_FLUSH_ERR) return Break(ib::WorkFailure(what, completion));
  flushed_ = true;
  Schedule();
}

void RcLane::OnDrained() {
  drained_ = true;
  // If we did not stop the queue pair ourselves, the probe's completion will tell why it did.
  Probe();
}

void RcLane::Probe() {
  owes_probe_ = true;
  Schedule();
}

void RcLane::OnProbeTimer() {
  if (!peer_is_connected_) return;
  // Credit that a burst took goes back to the peer's other lanes once we are idle.
  if (credit_.next == next_at_last_probe_ && given_back_ == 0) {
    given_back_ = static_cast<std::uint8_t>(credit_.GiveBack());
  }
  next_at_last_probe_ = credit_.next;
  Probe();
}

// Where the probes can tell, the process is only stopped.
void RcLane::OnPeerSilent(const Status& cause) {
  peer_is_connected_ && !broken() ? transport_.connector().CheckPeer(id()) : OnPeerGone(cause);
}

void RcLane::SendCreditAndAcks() {
  if (flushed_ && !broken()) Break(transport_.adapter().CauseOfFlush(packets_.number()));
  if (up() && (window_.owes_update() || given_back_ != 0 || stop_notice_ != 0) && HasRoom()) {
    AddSend({}, 0);
    transport_.packet_chain().back().imm_data |= htobe32(std::exchange(stop_notice_, 0));
    Commit();
  }
  if (owes_probe_ && !broken() && teardown_ == Teardown::kNotBegun) owes_probe_ = !PostProbe();
}

void RcLane::EndRdma() {
  if (targets_ != nullptr) targets_->Close();
  if (server_ != nullptr) server_->Destroy();
  initiators_.Close();
}

void RcLane::OnClosed() {
  resolver_.reset();
  EndRdma();
  if (!up()) return;
  credit_.limit += ib::kMinWindow;  // The last frames should not wait for a peer that computes.
  WriteBatch();
}

bool RcLane::Drain() {
  if (has_work_in_flight() && !broken()) {
    if (signalled_ != posted_) PostProbe();  // Or no completion would come.
    return false;
  }
  if (teardown_ == Teardown::kNotBegun) {
    teardown_ = Teardown::kOwesMarker;
    teardown_timer_.Start(kLongestTeardown);
    packets_.Stop();
  }
  if (teardown_ == Teardown::kOwesMarker && PostProbe()) teardown_ = Teardown::kAwaitsMarker;
  const bool flushed = teardown_ == Teardown::kAwaitsMarker && completed_ == posted_ &&
                       (drained_ || own_receives_ != nullptr ||
                        !transport_.device().quirks().reports_drained_queues);
  if (!flushed && teardown_ != Teardown::kTimedOut) return false;
  // Its last completions must not be left for the next queue pair of that number.
  ib::CompletionQueue& cq = transport_.queues().cq;
  cq.PollAll();
  if (std::ranges::count(cq.polled(), packets_.number(), &ibv_wc::qp_num) != 0) {
    Schedule();
    return false;
  }
  if (!flushed) return true;  // Only destroying it frees its slots.
  transport_.Map(packets_.number(), nullptr);
  transport_.connector().thread().Discard(
      PacketQueuePair{std::move(own_receives_), std::exchange(packets_, {})});
  return true;
}

void RcLane::OnHalt() {
  resolver_.reset();
  teardown_timer_.Stop();
  EndRdma();
  if (packets_.is_open()) packets_.Stop();
}

}  // namespace towline::rc
