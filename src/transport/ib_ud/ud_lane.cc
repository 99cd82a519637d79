#include "transport/ib_ud/ud_lane.h"

#include <cerrno>
#include <chrono>

#include "core/base/format.h"
#include "core/base/random.h"
#include "transport/ib_common/memory.h"
#include "transport/ib_ud/hub.h"

namespace towline::ud {
namespace {

constexpr int kMaxRelays = 8;
// By then the lane has usually ended in the ordinary way.
constexpr Duration kDelayOfRelays = std::chrono::milliseconds(20);

Incarnation DrawIncarnation() { return Incarnation{core::DrawRandom() | 1}; }

}  // namespace

UdLane::UdLane(Hub& hub, const ib::Destination& peer)
    : PacketLane(hub.packet_lanes()),
      Connection(hub.commons(), DrawIncarnation(), static_cast<Psn>(core::DrawRandom())),
      hub_(hub),
      sentry_(peer.setup),
      timer_(hub.runtime().timers, [this] { OnTimer(); }),
      service_(peer.service) {}

void UdLane::Locate() {
  const Status reach = hub_.port().CheckReach(sentry_.port);
  if (!reach.ok()) return Break(reach);
  hub_.sentry().Locate(id(), {sentry_, service_});
}

void UdLane::SetDoor(ib::Path path, Sentry::Door door) {
  path_ = std::move(path);
  door_ = {door.qp, std::min(door.packet_bytes, hub_.door().packet_bytes)};
}

void UdLane::OnNews(Sentry::News& news) {
  using Kind = Sentry::News::Kind;
  if (news.kind == Kind::kLocated) {
    SetDoor(std::move(news.path), news.door);
    Dial({service_, door_.packet_bytes, hub_.sentry().address().qp});
    Schedule();
  } else if (news.kind == Kind::kRelayed) {
    --relays_;
  } else if (news.subject == peer()) {  // Or else the service, which no longer matters.
    Break(news.cause);
  }
}

void UdLane::OnDispatched() {
  Schedule();
  if (!came_up_) [[unlikely]] {
    ComeUp();
  }
  Commons& commons = hub_.commons();
  while (Datagram* next = commons.in_order.front()) {
    commons.spent.PushBack(*next);
    if (closed() || !failure_.ok()) continue;
    if (Status read = Read(next->payload()); !read.ok()) failure_ = std::move(read);
  }
}

void UdLane::ComeUp() {
  if (state() != State::kAnswering && state() != State::kOpen) return;
  if (!std::exchange(watched_, true)) hub_.sentry().Watch(id(), sentry_, peer());
  came_up_ = state() == State::kOpen;
  if (!came_up_) return;
  // Only a lane that was dialled has an owner yet.
  if (events_ != nullptr) return events_->OnWritable();
  hub_.services().Deliver(service_, core::LanePtr(this));
}

bool UdLane::Service() {
  bool progressed = false;
  if (!closed() && (state() == State::kEnded || !failure_.ok())) [[unlikely]] {
    ReportSent();
    // Every owner closes the lane in this call.
    events_ != nullptr ? events_->OnLaneFailed(hub_.adapter().Explain(CauseOfEnd())) : Quiesce();
    progressed = true;
  } else if (!closed() && up()) {
    progressed = ServiceOutput();
  }
  if (closed()) Linger();
  if (TransmitPackets() && has_ack() && HasRoomInQueue()) Transmit(TakeAck());
  ArmTimer();
  return progressed;
}

Status UdLane::CauseOfEnd() const {
  if (!failure_.ok()) return failure_;
  switch (ending()) {
    case Ending::kRefused: return {Code::kRefused, "cannot connect", ECONNREFUSED};
    case Ending::kReset: return ib::Liveness::Forgotten();
    case Ending::kBlackHole:
      return {Code::kPeerLost,
              core::Formatted("the peer answers, but packets of up to %d bytes do not reach it; "
                              "check the MTU of the network between",
                              door_.packet_bytes)};
    case Ending::kHungUp:
    case Ending::kClosed:
    case Ending::kAborted: break;
  }
  return core::HungUp();
}

void UdLane::Break(const Status& cause) {
  if (state() != State::kEnded && failure_.ok()) failure_ = cause;
  Abort();
  Schedule();
}

void UdLane::OnSendFault(ibv_wc_status status) {
  const Duration outage = backoff_.OnRefusal(hub_.Now(), oldest_unacknowledged());
  if (outage >= hub_.runtime().settings.peer_timeout) Break(ib::WorkFailure("a send", status));
}

void UdLane::Close() {
  ib::Adapter& adapter = hub_.adapter();
  if (!adapter.halted() && adapter.Attempt([this] { StartLingering(); })) return;
  QuiesceAndDrop();
  Abort();
}

void UdLane::StartLingering() {
  Quiesce();
  if (state() == State::kNew || state() == State::kCalling) Abort();
  Overdraw();
  // Last words cannot wait for a Progress that may not come. Those that find the queue full count
  // as lost, and so are relayed.
  never_waits_ = true;
  Linger();
  never_waits_ = false;
  Schedule();
}

void UdLane::Linger() {
  WriteBatch();
  if (!has_unwritten() || !up()) DropOutput();
  if (has_output() || !has_room() || !HasRoomInQueue()) return;
  HangUp();
  Commit();
  // The application has done with this lane, and may not poll again for long. The peer's Close must
  // not wait for that.
  RelayLastPackets(kDelayOfRelays);
}

void UdLane::RelayLastPackets(Duration delay) {
  ForEachUnacknowledged([this, delay, most = relays_ + kMaxRelays](const Packet& packet) {
    if (relays_ == most || Header::kBytes + packet.payload.size() > Sentry::kMaxRelayedPacket)
      return;
    hub_.sentry().Relay(id(), packet, delay);
    ++relays_;
  });
}

MutableBytes UdLane::AddPacket(std::size_t least, std::size_t most) {
  const std::size_t capacity = door_.packet_bytes - Header::kBytes;
  // It must be able to leave at once, since its frames will count as sent.
  if (least > capacity || !TransmitPackets() || !has_room() || !HasRoomInQueue()) return {};
  return Append(std::min(most, capacity));
}

void UdLane::Commit() {
  TransmitPackets();
  hub_.Post();
  ArmTimer();
}

void UdLane::Schedule() { hub_.Schedule(*this); }

// Returns false if some must wait.
bool UdLane::TransmitPackets() {
  while (has_packet()) {
    if (!HasRoomInQueue()) return false;
    Transmit(TakePacket(hub_.Now()));
  }
  return true;
}

bool UdLane::HasRoomInQueue() {
  if (hub_.queue().room() != 0 || never_waits_) return true;
  hub_.AwaitRoom(*this);
  return false;
}

void UdLane::Transmit(const Packet& packet) {
  if (hub_.queue().room() == 0 || (!backoff_.unused() && backoff_.paused(hub_.Now()))) return;
  hub_.Transmit(path_, door_.qp, packet);
  // A worker that leaves must see it out, or the peer would linger in vain.
  if (state() == State::kEnded) hub_.queue().Signal();
}

// Deadlines mostly move away, so the timer is left to fire early and look again.
void UdLane::ArmTimer() {
  const core::Instant due = deadline();
  if (due < timer_due_) {
    timer_.StartAt(timer_due_ = due);
  } else if (due == core::kNever) {
    timer_.Stop();
    timer_due_ = core::kNever;
  }
}

void UdLane::OnTimer() {
  timer_due_ = core::kNever;
  OnTimeout(hub_.Now());
  Schedule();
}

}  // namespace towline::ud
