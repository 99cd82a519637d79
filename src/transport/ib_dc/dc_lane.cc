#include "transport/ib_dc/dc_lane.h"

#include <algorithm>
#include <chrono>

namespace towline::dc {
namespace {

// Asking again makes up for a lost update, and keeps a lease alive.
constexpr Duration kFirstAskInterval = std::chrono::milliseconds(2);
constexpr std::uint8_t kMostAskDoublings = 7;
static_assert(kFirstAskInterval * (1 << kMostAskDoublings) < kLease / 3);

}  // namespace

DcLane::DcLane(DcTransport& transport, ib::ConnectionId id)
    : Lane(transport, id),
      transport_(transport),
      ask_timer_(transport.runtime().timers, [this] { AskForCredit(); }) {}

void DcLane::OnOpened() {
  grant_.OpenWindow();
  Schedule();
}

MutableBytes DcLane::NewPacket(std::size_t least, std::size_t most) {
  const std::size_t capacity = packet_capacity();
  if (least > capacity || !credit_.Available(transport_.runtime())) return {};
  const MutableBytes packet = queue_.AddPacket(PacketHeader::kBytes + std::min(most, capacity));
  if (packet.empty()) {
    queue_.PostAdded();  // Our caller may not commit.
    return {};
  }
  PacketHeader{peer().id, credit_.Spend(), grant_.Piggyback()}.Encode(packet.data());
  asks_ = 0;
  return packet.subspan(PacketHeader::kBytes);
}

void DcLane::Commit() {
  queue_.PostAdded();
  if (has_unwritten() && asks_ == 0) [[unlikely]] {
    AskForCredit();
  }
}

void DcLane::AskForCredit() {
  const bool dry = has_unwritten() && !credit_.Available(transport_.runtime());
  if (!up() || !has_unwritten() || (!dry && !credit_.leased())) {
    asks_ = 0;
    return;
  }
  // The first time, credit may be on its way unasked.
  owes_request_ = asks_ != 0 || (dry && !credit_.full_window());
  ask_timer_.Start(kFirstAskInterval * (1 << std::min(asks_, kMostAskDoublings)));
  if (asks_ <= kMostAskDoublings) ++asks_;
  SendCreditUpdates();
}

void DcLane::SendCreditUpdates() {
  if (owes_request_) {
    const auto backlog = std::min<std::size_t>(
        (unwritten_bytes() + packet_capacity() - 1) / packet_capacity(), ib::kMaxWindow);
    owes_request_ =
        !SendCreditUpdate({.limit = credit_.next() + static_cast<ib::PacketNumber>(backlog),
                           .kind = CreditUpdate::Kind::kRequest});
  }
  if (grant_.owes_update() && transport_.HasDatagramRoom(*this)) {
    SendCreditUpdate(grant_.TakeUpdate());
  }
}

bool DcLane::SendCreditUpdate(CreditUpdate update) {
  if (!transport_.HasDatagramRoom(*this)) return false;
  update.to = peer().id;
  update.Encode(
      transport_.datagrams().Add(peer().path, peer().terms.qp, CreditUpdate::kBytes, 0).data());
  transport_.PostDatagrams();
  return true;
}

void DcLane::OnCreditUpdate(const CreditUpdate& update, core::Instant earliest, core::Instant now) {
  using enum CreditUpdate::Kind;
  switch (update.kind) {
    case kRequest: grant_.OnRequest(update.limit); break;
    case kRecalled: grant_.OnRecalled(update.serial); break;
    case kGrant: credit_.OnGrant(update, earliest, now); break;
    case kRecall:
      credit_.OnGrant(update, earliest, now);
      if (up()) SendCreditUpdate({.serial = update.serial, .kind = kRecalled});
      break;
  }
  Schedule();
}

void DcLane::OnPacket(const PacketHeader& header, MutableBytes data) {
  if (header.number != grant_.expected()) [[unlikely]] {
    ++transport_.runtime().packets.dropped;
    if (core::Distance(grant_.expected(), header.number) > 0) {
      Fail({Code::kProtocol, "the peer has skipped a packet"});
    }
    return;
  }
  grant_.OnPacket();
  credit_.OnPiggyback(header.limit);
  if (grant_.owes_update()) Schedule();
  Deliver(data);
}

bool DcLane::ResumeRdma() {
  queue_.Resume();
  return queue_.rdma().TakeCoreWaits();
}

void DcLane::SendCreditAndAcks() {
  if (closed() && !broken()) queue_.Resume();
  if (up()) SendCreditUpdates();
  queue_.Yield();
}

void DcLane::OnClosed() {
  queue_.DropRdma();
  if (opened()) transport_.back_end().ShutOut(id());
}

bool DcLane::Drain() {
  if (has_work_in_flight() && !broken()) return false;
  queue_.DropAll();  // It may need memory, so it is not left to the destructor.
  return true;
}

void DcLane::OnHalt() {
  ask_timer_.Stop();
  queue_.DropAll();
}

}  // namespace towline::dc
