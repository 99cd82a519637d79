#include "core/endpoint/channel.h"

#include <tuple>
#include <utility>

namespace towline::core {

Channel::Channel(Runtime& runtime, LocalNetwork& network, CreditBudget& budget, Owner& owner,
                 LaneEvents& reader, EndpointId id, WorkerId peer, std::string peer_name)
    : runtime_(runtime),
      owner_(owner),
      network_(network),
      session_(runtime, reader),
      credit_(runtime, *this, counters_),
      window_(runtime, budget, *this, id),
      id_(id),
      peer_(peer),
      peer_name_(std::move(peer_name)) {}

Hello Channel::Introduce(FrameType type) const {
  return {.type = type,
          .worker = network_.self(),
          .incarnation = static_cast<std::uint64_t>(id_),
          .credit = window_.granted(),
          .host = network_.here()};
}

void Channel::Open(NewLane first, const Hello& peer, SharedText transport_reason,
                   std::optional<Route> dialled) {
  LanePtr& lane = first.lane;
  transport_reason_ = std::move(transport_reason);
  if (const Registrar* registrar = lane->device().registrar) device_ = registrar->id();
  if (first.session_key) {
    paths_ = std::make_unique<PathManager>(runtime_, network_, *this, peer.host, *first.session_key,
                                           lane->transport(), std::move(dialled));
  }
  session_.Open(std::move(lane), paths_.get());
  session_.primary()->peer_port = peer.port;
  peer_ = peer.worker;
  peer_incarnation_ = peer.incarnation;
  peer_features_ = peer.features;
  peer_name_ = session_.lane().peer_name();
  transport_ = session_.lane().transport();
  credit_.Open(peer.credit);
  Log(LogLevel::kInfo, "op=connect open to worker %s at %s over %s (%s)", FormatWorkerId(peer_),
      peer_name_, transport_, *transport_reason_);
  if (paths_ != nullptr) paths_->Start();
  owner_.OnSendable();
}

void Channel::OnPrimaryChosen() {
  if (session_.primary() != nullptr) transport_ = session_.lane().transport();
}

std::vector<LaneInfo> Channel::lanes() {
  std::vector<LaneInfo> lanes;
  for (const Path& path : session_.paths()) {
    const Lane& lane = *path.lane;
    const auto other = path.is_rail ? LaneRole::kRail : LaneRole::kStandby;
    // A lane that cannot fail is the only one that its endpoint ever has.
    const Lane::Traffic traffic =
        lane.can_fail() ? Lane::Traffic{lane.traffic().sent + path.by_device.sent,
                                        lane.traffic().received + path.by_device.received}
                        : Lane::Traffic{counters_.bytes_sent, counters_.bytes_received};
    lanes.push_back({.transport = lane.transport(),
                     .peer_name = lane.peer_name(),
                     .role = &path == session_.primary() ? LaneRole::kPrimary : other,
                     .stalled = path.stalled,
                     .bytes_sent = traffic.sent,
                     .bytes_received = traffic.received,
                     .encrypted = lane.encrypted()});
  }
  return lanes;
}

void Channel::SendControl(const Control& control) {
  if (!open()) return;
  ++counters_.control_frames;
  if (congested() || !session_.SendControl(control)) controls_.Push(control);
}

// In two-way traffic, what falls due while a message is read would take a write of its own, ahead
// of the answer. Going a little early with the data, it never falls due.
void Channel::Piggyback() {
  if (congested()) return;
  session_.PiggybackAck();
  if (const std::optional<Control> grant = window_.GrantEarly()) {
    ++counters_.control_frames;
    if (!session_.SendControl(*grant, {}, FrameClass::kPiggyback)) controls_.Push(*grant);
  }
}

void Channel::OnWritable() {
  for (; congested(); controls_.Pop()) {
    if (!session_.SendControl(controls_.front())) return;
  }
  owner_.OnSendable();
  EndIfClosed();
}

bool Channel::OnControl(const Control& control) {
  switch (control.type) {
    case FrameType::kCreditGrant:
      if (close_.outbound().ended) return true;  // It crossed our kEnd.
      if (!credit_.OnGrant(control)) return false;
      owner_.OnSendable();
      return true;
    case FrameType::kCreditRequest: return !close_.inbound().ended && window_.OnRequest(control);
    case FrameType::kCreditReturn: return window_.OnReturn(control.value);
    case FrameType::kEnd: return OnEnd(control.detail);
    case FrameType::kEndAck:
      if (!close_.OnEndAck()) return false;
      EndIfClosed();
      return true;
    case FrameType::kFin: return OnFin();
    case FrameType::kRetire:
    case FrameType::kRetired: return paths_ != nullptr && paths_->OnControl(control);
    default: return false;
  }
}

void Channel::BeginClosing() {
  if (!close_.Begin()) return;
  if (status_.ok()) status_ = Attribute({Code::kClosed, "the endpoint was closed"});
  window_.RetrySoon();
}

void Channel::SendEnd(bool with_gap) {
  if (const std::optional<Control> end = close_.End(with_gap)) {
    credit_.Finish();
    SendControl(*end);
  }
}

bool Channel::SendEndAck() {
  const std::optional<Control> ack = open() ? close_.EndAck() : std::nullopt;
  if (ack) SendControl(*ack);
  return ack.has_value();
}

void Channel::SendFin() {
  if (const std::optional<Control> fin = close_.Fin()) SendControl(*fin);
}

bool Channel::OnEnd(std::uint32_t flags) {
  if (!close_.OnEnd((flags & EndFlags::kClosing) != 0)) return false;
  inbound_gap_ = inbound_gap_ || (flags & EndFlags::kGap) != 0;
  if (close_.inbound().closing) UpdateStatusForPeersClose();
  window_.Finish();
  return true;
}

bool Channel::OnFin() {
  if (!close_.OnFin()) return false;
  UpdateStatusForPeersClose();
  owner_.OnPeerClosing();
  EndIfClosed();
  return true;
}

void Channel::OnGap() {
  inbound_gap_ = true;
  if (close_.inbound().closing) UpdateStatusForPeersClose();
}

// A program must not take a stream with a gap for a whole one, so its end is no clean close (G3).
void Channel::UpdateStatusForPeersClose() {
  if (status_.code() == Code::kClosed) return;
  status_ = inbound_gap_ ? ExhaustedStatus()
                         : Attribute({Code::kPeerClosed, "the peer closed the endpoint"});
}

Status Channel::ExhaustedStatus() const {
  if (inbound_gap_ && !failed()) {
    return Attribute({Code::kPeerAborted,
                      "it dropped the Request of a pending operation, so what it sent has a gap"});
  }
  if (!status_.ok()) return status_;
  return Attribute({Code::kPeerClosed, "the peer has sent its last message"});
}

void Channel::Abort(const Status& cause) {
  if (ended_) return;
  // The peer's Close must not fail only because we did not stay for its last acknowledgement.
  if (close_.peer_satisfied() && !congested()) return End(Attribute(cause));
  const bool fault = cause.code() == Code::kProtocol || cause.code() == Code::kDevice;
  const Bytes reason = AsBytes(cause.message().substr(0, fault ? kMaxAbortReason : 0));
  if (open()) session_.SendControl(Control{.type = FrameType::kAbort}, reason);
  Fail(cause);
}

void Channel::Fail(const Status& cause) {
  if (ended_) return;
  close_.Fail();
  status_ = cause.peer_name().empty() ? Attribute(cause) : cause;
  End(status_);
}

void Channel::Violation(std::string_view what) {
  Abort({Code::kProtocol, Formatted("the peer sent %s", what)});
}

void Channel::OnLaneFailed(const Status& cause) {
  // The status stays that of a clean end. What the peer has not confirmed is still unconfirmed.
  if (close_.peer_may_leave()) return End(Attribute(cause));
  // The lane may still be able to tell the peer of our device's fault.
  if (cause.code() == Code::kDevice) return Abort(cause);
  Fail(cause);
}

void Channel::OnPeerClosedUnheard(const Status& cause) {
  // Without these two steps of ours it could not have completed.
  if (close_.outbound().finished && close_.inbound().confirmed) std::ignore = close_.OnEndAck();
  OnLaneFailed(cause);
}

void Channel::EndIfClosed() {
  if (!close_.complete() || congested()) return;
  // Our process may exit next, and then nobody could send our last frames again.
  if (paths_ != nullptr && paths_->is_unsteady() && !session_.AwaitAcknowledgement()) return;
  End(status_);
}

void Channel::End(const Status& cause) {
  if (std::exchange(ended_, true)) return;
  cause_ = cause;
  if (paths_ != nullptr) paths_->Stop();
  session_.Close();
  controls_ = {};
  credit_.Finish();
  window_.OnChannelEnded();
  Log(LogLevel::kInfo, "op=close ended: %s", absl::FormatStreamed(status_));
  owner_.OnEnded();
}

}  // namespace towline::core
