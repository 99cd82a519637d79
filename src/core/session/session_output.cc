// The sending half of a Session.

#include <utility>

#include "core/session/session.h"

namespace towline::core {

bool Session::PrepareToWrite(FrameClass frame_class, std::size_t record_bytes) {
  return MakeRoom(frame_class, record_bytes) && SwitchTo(*primary_, log_.end(), frame_class);
}

// In the log, for a new frame.
bool Session::MakeRoom(FrameClass frame_class, std::size_t record_bytes) {
  if (primary_ == nullptr || log_.replaying() || log_.IsFullFor(frame_class)) {
    blocked_ = true;
    return false;
  }
  if (!log_.HasRoomFor(record_bytes)) log_.Grow(record_bytes);
  return true;
}

// Returns false if its lane is busy.
bool Session::SwitchTo(Path& path, FrameNumber number, FrameClass frame_class) {
  if (&path != writing_) {
    const EncodedHeader header(SessionFrame{SessionFrame::Type::kSequence, number});
    if (!WriteFrame(*path.lane, frame_class, header.bytes())) return false;
    writing_ = &path;
  }
  on_primary_ = &path == primary_ && !log_.replaying();
  return true;
}

// Null if it must wait for an acknowledgement.
Path* Session::ChooseFor(std::size_t bytes, Borrow borrow) {
  if (!has_rails() || (borrow == Borrow::kUntilSent && bytes < kLeastStripedBytes)) return primary_;
  // The pieces of a batch go in runs, so that they share system calls.
  if (writing_ != nullptr && writing_->is_rail && run_bytes_ != 0 &&
      run_bytes_ + bytes <= kStripeBytes) {
    return writing_;
  }
  run_bytes_ = 0;
  const Instant now = runtime_.clock->Now();
  bottleneck_.Update(paths_, now);
  blocked_ = true;  // If the path is busy, the next acknowledgement may favour another.
  return striping() ? EarliestToFinish(paths_, bytes, now) : primary_;
}

Session::SendResult Session::SendLarge(Bytes header, Gather payload, SendToken& token,
                                       Borrow borrow) {
  if (!resumable()) return lane_->SendByReference(header, payload, token);
  if (!MakeRoom(FrameClass::kData, ReplayLog::RecordBytes(header.size(), sizeof(void*)))) {
    return SendResult::kBusy;
  }
  Path* path = ChooseFor(payload.size(), borrow);
  if (path == nullptr || !SwitchTo(*path, log_.end(), FrameClass::kData)) return SendResult::kBusy;
  TrackedFrame& frame = log_.Prepare(payload, borrow);
  const SendResult result = Transmit(*path, header, frame);
  if (result == SendResult::kBusy) {
    log_.Discard(frame);
    return result;
  }
  log_.Append(header, frame, token);
  CountBulk(payload.size());
  if (result == SendResult::kPending || borrow == Borrow::kUntilAcknowledged) {
    return SendResult::kPending;
  }
  log_.Release(frame);  // Only now, so that the copy adds nothing to the message's latency.
  return SendResult::kDone;
}

Session::SendResult Session::Transmit(Path& path, Bytes header, TrackedFrame& frame) {
  const SendResult result = path.lane->SendByReference(header, frame.payload, frame);
  if (result == SendResult::kBusy) return result;
  frame.path = &path;
  frame.in_lane = result == SendResult::kPending;
  if (has_rails()) {
    run_bytes_ += static_cast<std::uint32_t>(frame.payload.size());
    path.meter.OnSent(frame.number, frame.payload.size(), runtime_.clock->Now());
    if (!lag_check_->running()) lag_check_->Start(kLeastLag);
  }
  return result;
}

void Session::Resume() {
  blocked_ = false;
  for (; log_.replaying(); log_.PassDue()) {
    if (primary_ == nullptr || !Replay(log_.Due())) return;
  }
  reader_.OnWritable();
}

// Returns false if it must wait.
bool Session::Replay(const ReplayLog::Record& record) {
  // Only for a large frame is it worth knowing that its path is still there.
  if (record.large != nullptr && record.large->path != nullptr) {
    writing_ = nullptr;
    return true;
  }
  Path* path = record.large == nullptr
                   ? primary_
                   : ChooseFor(record.large->payload.size(), Borrow::kUntilAcknowledged);
  if (path == nullptr || !SwitchTo(*path, record.number, FrameClass::kData)) return false;
  return record.large == nullptr
             ? WriteFrame(*path->lane, FrameClass::kData, record.header, record.payload)
             : Transmit(*path, record.header, *record.large) != SendResult::kBusy;
}

// The stream is in order, so one frame on a rail that has become very slow would hold up all
// others.
void Session::CheckForLag() {
  if (!has_rails()) return;
  for (const Path& path : paths_) {
    if (path.meter.in_flight() != 0 && !path.lagging) lag_check_->Start(kLeastLag);
  }
  Path* path = FindLagging(paths_, runtime_.clock->Now());
  if (path == nullptr) return;
  path->lagging = true;
  run_bytes_ = 0;
  writing_ = nullptr;
  log_.TakeBackFrom(*path);
  owner_->OnPathChanged();
}

bool Session::AwaitAcknowledgement() {
  if (!resumable() || log_.acknowledged() == log_.end()) return true;
  blocked_ = true;
  delayed_ack_.Start(Duration::zero());
  return false;
}

void Session::OnAck(Path& path, const SessionFrame& ack) {
  if (ack.number > log_.end()) return Violation("an acknowledgement of something never sent");
  path.confirmed = true;
  if (path.meter.in_flight() != 0) path.meter.OnArrived(ack.lane_position, runtime_.clock->Now());
  const bool caught_up = path.meter.in_flight() == 0 && std::exchange(path.lagging, false);
  const bool replaying = log_.replaying();
  if (replaying) writing_ = nullptr;  // The replay may jump ahead.
  log_.Acknowledge(ack.number);
  if (!resumable()) return;
  if (caught_up) return owner_->OnPathChanged();
  if (blocked_ || replaying) Resume();
}

}  // namespace towline::core
