#include "transport/ib_ud/ud_lane.h"

#include <cstring>

#include "core/base/format.h"

namespace towline::ud {

UdLane::UdLane(UdTransport& transport, ib::ConnectionId id)
    : Lane(transport, id),
      transport_(transport),
      connection_(transport.context(), id),
      timer_(transport.runtime().timers, [this] { OnTimer(); }) {}

MutableBytes UdLane::NewPacket(std::size_t least, std::size_t most) {
  const std::size_t capacity = peer().terms.mtu_bytes() - Header::kBytes;
  Outbound& outbound = connection_.outbound();
  // It must be able to leave at once, since its frames will count as sent.
  if (least > capacity || (outbound.has_packet() && !TransmitPackets()) ||
      !outbound.window_is_open() || !transport_.HasDatagramRoom(*this)) {
    return {};
  }
  return outbound.Append(std::min(most, capacity));
}

void UdLane::Commit() {
  TransmitPackets();
  transport_.PostDatagrams();
  ArmTimer();
}

// Returns false if some must wait.
bool UdLane::TransmitPackets() {
  while (connection_.outbound().has_packet()) {
    if (!transport_.HasDatagramRoom(*this)) return false;
    Transmit(connection_.TakePacket(Now()));
  }
  return true;
}

[[gnu::always_inline]] inline void UdLane::Transmit(const Packet& packet) {
  if (!backoff_.unused() && backoff_.paused(Now())) return;
  ib::DatagramQueue& queue = transport_.datagrams();
  const MutableBytes out =
      queue.Add(peer().path, peer().terms.qp, Header::kBytes + packet.payload.size(), id());
  packet.header.Encode(out.data());
  if (!packet.payload.empty()) {
    std::memcpy(&out[Header::kBytes], packet.payload.data(), packet.payload.size());
  }
  if (closed()) queue.Signal();  // A worker that is being destroyed waits for it to leave.
}

bool UdLane::OnPacket(const Header& header, MutableBytes payload, core::Instant now) {
  const bool useful =
      connection_.Receive(header, payload, now, [this](MutableBytes piece) { Deliver(piece); });
  const bool has_work =
      has_output() || closed() || connection_.has_ack() || connection_.outbound().has_packet();
  has_work ? Schedule() : ArmTimer();
  return useful;
}

void UdLane::SendCreditAndAcks() {
  if (broken()) return;
  if (TransmitPackets() && connection_.has_ack() && transport_.HasDatagramRoom(*this)) {
    Transmit(connection_.TakeAck());
  }
  ArmTimer();
}

void UdLane::OnSendFault(const ibv_wc& completion) {
  const Duration outage = backoff_.OnRefusal(Now(), connection_.outbound().oldest_unacknowledged());
  if (outage >= transport_.device().peer_timeout()) Break(ib::WorkFailure("a send", completion));
}

void UdLane::OnClosed() {
  if (!up()) return;
  connection_.outbound().Overdraw();
  WriteBatch();
  // The peer may be waiting to close too, and this one is signalled after all of our packets.
  if (transport_.HasDatagramRoom(*this)) Transmit(connection_.TakeAck());
  transport_.PostDatagrams();
}

// Only our Progress repeats a lost packet, and the peer's Close must not wait for that.
void UdLane::ExtendTail(std::vector<std::byte>& tail) {
  std::vector<std::byte> all = connection_.outbound().CopyUnacknowledged();
  all.insert(all.end(), tail.begin(), tail.end());
  const std::span fitting = std::span(all).last(std::min(all.size(), ib::Connector::kMaxTail));
  tail.assign(fitting.begin(), fitting.end());
  if (tail.size() == all.size()) connection_.outbound().Clear();
}

// Deadlines mostly move away, so the timer is left to fire early and look again.
void UdLane::ArmTimer() {
  const core::Instant due = connection_.deadline();
  if (due < timer_due_) {
    timer_.StartAt(timer_due_ = due);
  } else if (due == core::kNever) {
    timer_.Stop();
    timer_due_ = core::kNever;
  }
}

void UdLane::OnTimer() {
  timer_due_ = core::kNever;
  if (connection_.OnTimeout(Now())) return Schedule();
  Break({Code::kPeerLost,
         core::Formatted("the peer answers, but packets of up to %d bytes do not reach it; "
                         "check the MTU of the network between",
                         peer().terms.mtu_bytes()),
         ETIMEDOUT});
}

}  // namespace towline::ud
