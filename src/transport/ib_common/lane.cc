#include "transport/ib_common/lane.h"

#include "transport/ib_common/transport.h"

namespace towline::ib {

Lane::Lane(Transport& transport, ConnectionId id)
    : PacketLane(transport.batching()), transport_(transport), id_(id) {}

std::string_view Lane::transport() const { return transport_.name(); }

core::Link Lane::link() const { return transport_.LinkTo(peer_.address.port); }

bool Lane::LeadsTo(const core::Contact& contact) const {
  const std::optional<Destination> to = Destination::FromContact(contact.bytes);
  return !to || to->address.port.gid == peer_.address.port.gid;
}

void Lane::Connect(const Destination& to, Divertible divertible) {
  peer_.address = to.address;
  const Status reach = transport_.device().CheckReach(to.address.port);
  reach.ok() ? transport_.connector().Connect(transport_, id_, to, divertible) : Break(reach);
}

void Lane::Open(Peer peer, TransportControl::Handover handover) {
  if (stage_ != Stage::kConnecting || broken_) return;
  stage_ = Stage::kOpen;
  peer_ = std::move(peer);
  if (handover) handover(*this);
  OnOpened();
  if (events_ != nullptr) events_->OnWritable();  // Only a lane that was dialled has an owner yet.
}

// Work in flight would still need the old path.
void Lane::Reroute(Path path) {
  if (bytes_sent_ == 0) peer_.path = std::move(path);
}

void Lane::Fail(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  Schedule();
}

void Lane::Break(const Status& cause) {
  broken_ = true;
  Fail(cause);
}

void Lane::OnPeerGone(const Status& cause) {
  Break(peer_tail_ != nullptr && cause.system_error() != ESHUTDOWN ? core::HungUp() : cause);
}

void Lane::OnPeerDisconnected(std::uint64_t offset, Bytes tail) {
  std::vector<std::byte> bytes(stream::kMaxPreamble + tail.size());
  std::ranges::copy(tail, bytes.begin() + stream::kMaxPreamble);
  peer_tail_ = std::make_unique<Tail>(Tail{offset, std::move(bytes)});
  Schedule();
}

void Lane::ReadPeerTail() {
  if (!closed() && bytes_received_ < peer_tail_->offset) return;
  const std::unique_ptr<Tail> tail = std::move(peer_tail_);
  broken_ = true;  // Whatever these bytes make the core answer, the peer has stopped reading.
  const MutableBytes bytes = std::span(tail->bytes).subspan(stream::kMaxPreamble);
  const std::uint64_t known = bytes_received_ - tail->offset;  // Those came in packets too.
  if (opened() && known < bytes.size()) Deliver(bytes.subspan(known));
  Fail(core::HungUp());
}

bool Lane::OnStallTick() {
  using enum StallDetector::Finding;
  if (closed() || !up()) return false;
  if (has_unwritten() || awaits_answer()) detector_.OnOutput();
  const StallDetector::Finding finding = detector_.Tick();
  if (finding == kAskPeer) transport_.connector().CheckPeer(id_);
  if (silent_ != (finding == kStalled)) Schedule();
  silent_ = finding == kStalled;
  output_starts_ticks_ = finding == kIdle;
  return finding != kIdle;
}

inline core::LinkState Lane::link_state() const {
  using enum core::LinkState;
  if (transport_.adapter().port_down()) return kDown;
  return silent_ ? kSilent : kSound;
}

bool Lane::Service() {
  if (peer_tail_ != nullptr) ReadPeerTail();
  bool progressed = false;
  if (link_state() != reported_state_ && !closed() && up()) [[unlikely]] {
    events_->OnLinkState(reported_state_ = link_state());
    progressed = true;
  }
  if (!closed() && !failure_.ok()) {
    ReportSent();
    // Every owner closes the lane in this call.
    if (!closed()) events_->OnLaneFailed(transport_.adapter().Explain(failure_));
    progressed = true;
  } else if (!closed() && up()) {
    const bool core_waits = ResumeRdma();
    progressed = closed() || ServiceOutput(core_waits);
  }
  if (transport_.adapter().halted()) return progressed;
  if (closed()) Linger();
  if (opened()) SendCreditAndAcks();
  if (stage_ != Stage::kEnded || (opened() && !Drain())) return progressed;
  transport_.Remove(*this);
  return true;
}

void Lane::Close() {
  const auto start_lingering = [this] {
    Quiesce();
    OnClosed();
    Linger();  // Now, because the application may never poll again.
    Schedule();
  };
  Adapter& adapter = transport_.adapter();
  if (!adapter.halted() && adapter.Attempt(start_lingering)) return;
  QuiesceAndDrop();
  Halt();
}

void Lane::Linger() {
  if (up() && unwritten_bytes() > Connector::kMaxTail) WriteBatch();
  if (up() && unwritten_bytes() <= Connector::kMaxTail) {
    std::vector<std::byte> tail = TakeUnwritten();
    const std::uint64_t end = bytes_sent_ + tail.size();
    ExtendTail(tail);
    const std::uint64_t offset = end - tail.size();
    stage_ = Stage::kDisconnecting;
    transport_.Disconnect(id_, offset, std::move(tail));
  }
  if (stage_ == Stage::kConnecting || broken_) stage_ = Stage::kEnded;
  if (!up()) DropOutput();
}

void Lane::OnDisconnectAnswered() {
  stage_ = Stage::kEnded;
  Schedule();
}

void Lane::Halt() {
  Break(transport_.adapter().status());
  OnHalt();
}

}  // namespace towline::ib
