// The receiving half of a Session.

#include <chrono>
#include <utility>

#include "core/session/session.h"

namespace towline::core {
namespace {

// With one path an acknowledgement only frees the sender's memory, so it can wait.
constexpr std::size_t kBytesPerAck = std::size_t{1} << 20;
// One that costs no write goes sooner, so that the sender's copies reuse memory that is in its
// cache.
constexpr std::size_t kBytesPerPiggybackAck = std::size_t{128} << 10;
constexpr Duration kAckDelay = std::chrono::milliseconds(100);

}  // namespace

[[gnu::always_inline]] inline void Session::OnReadable(Path& path) {
  if (&path != reading_) [[unlikely]] {
    if (path.position != received_ || unfinished_) return ReadOutOfTurn(path);
    ReadFrom(&path);
  }
  reader_.OnReadable();
  if (early_ != nullptr) [[unlikely]] {
    DeliverEarly();
  }
}

void Path::OnReadable() { session.OnReadable(*this); }
void Path::OnPayloadEnd() { session.OnPayloadEnd(*this); }

bool Session::ConsumeInPieces(const Frame& frame, Scatter destination) {
  const bool whole = ReadFrame(*source_, frame, destination);
  if (whole) {
    CountReceived(frame.payload_size);
  } else if (resumable()) {
    unfinished_ = {frame.payload_size, destination};
  }
  return whole;
}

// If the frame has lost its path, nothing counts as having arrived: it will come again, whole.
std::size_t Session::Redirect(Scatter destination) {
  if (unfinished_) unfinished_->destination = destination;
  return source_->Redirect(destination);
}

void Session::OnPayloadEnd(Path& path) {
  &path == reading_ ? Finish() : OnEarlyFrameEnd(path);
  if (early_ != nullptr) DeliverEarly();
}

void Session::Finish() {
  const std::size_t size = unfinished_.value_or(Unfinished()).size;
  unfinished_.reset();
  CountReceived(size);
  CountBulk(size);
  reader_.OnPayloadEnd();
}

// Takes one frame from a path that is behind or ahead, or that repeats the unfinished frame.
[[gnu::noinline]] void Session::ReadOutOfTurn(Path& path) {
  Lane& lane = *path.lane;
  const Frame frame = lane.PeekFrame();
  if (!frame) return;
  if (SessionFrame::Is(frame.header)) return ConsumeOwn(path, frame);
  if (early_ == nullptr) early_ = std::make_unique<ReorderBuffer>(runtime_.pool);
  early_->SkipTo(received_);
  // Of two copies on their way, either may be on a lane that is about to fail, so both are kept.
  if (path.position == received_ && reading_ == nullptr) {
    TakeOverUnfinished(&path, lane, frame);
    return DeliverEarly();
  }
  if (path.position >= received_ && !early_->Has(path.position)) {
    path.filling = early_->Begin(path.position, frame);
    if (path.filling == nullptr) return Violation("frames beyond its window");
  }
  const Scatter room = path.filling == nullptr ? Scatter() : Scatter(path.filling->payload());
  if (ReadFrame(lane, frame, room)) OnPayloadEnd(path);
}

// Also for a frame that was dropped, because another path has it.
void Session::OnEarlyFrameEnd(Path& path) {
  const FrameNumber number = path.position++;
  std::size_t size = 0;
  if (EarlyFrame* frame = std::exchange(path.filling, nullptr)) {
    size = frame->payload().size();
    early_->SkipTo(received_);
    early_->Insert(number, *frame);
  }
  CountToAcknowledge(size);
  CountBulk(size);
}

// The reader has seen the header, so this copy of the frame goes to where the first was going.
// The first may still be trickling in, and must not write there any more (G2).
void Session::TakeOverUnfinished(Path* path, FrameSource& source, const Frame& frame) {
  if (!unfinished_ || frame.payload_size != unfinished_->size) {
    return Violation("two different frames with one number");
  }
  source_->Redirect({});
  ReadFrom(path);
  if (ReadFrame(source, frame, unfinished_->destination)) Finish();
}

void Session::DeliverEarly() {
  while (resumable() && !early_->empty()) {
    early_->SkipTo(received_);
    if (!early_->Has(received_)) return;
    if (unfinished_) {
      TakeOverUnfinished(nullptr, *early_, early_->PeekFrame());
      continue;
    }
    ReadFrom(nullptr);
    source_ = early_.get();
    reader_.OnReadable();
    ReadFrom(nullptr);
  }
}

void Session::ConsumeOwn(const Frame& frame) {
  if (!resumable()) return Violation("a frame of a session that it has not asked for");
  ConsumeOwn(*reading_, frame);
}

void Session::ConsumeOwn(Path& path, const Frame& frame) {
  const std::optional<SessionFrame> own = SessionFrame::Decode(frame);
  if (!own) return Violation("a malformed frame of its session");
  path.lane->ConsumeFrame();
  if (own->type == SessionFrame::Type::kAck) return OnAck(path, *own);
  if (&path == reading_) ReadFrom(nullptr);
  path.position = own->number;
}

void Session::OnAckThreshold() {
  // Several paths are told apart by how soon they deliver, so the sender must hear of it at once.
  acknowledge_at_ = has_several_paths() ? RateMeter::kLeastSample : kBytesPerAck;
  if (unacknowledged_ >= acknowledge_at_) return Acknowledge();
  if (!delayed_ack_.running()) delayed_ack_.Start(kAckDelay);
}

void Session::PiggybackAck() {
  if (unacknowledged_ >= kBytesPerPiggybackAck) Acknowledge(FrameClass::kPiggyback);
}

// On each path that has brought something, since any of the others may have fallen silent.
void Session::Acknowledge(FrameClass frame_class) {
  unacknowledged_ = acknowledge_at_ = 0;
  if (reading_ != nullptr) reading_->position = received_;
  bool sent = false;
  for (Path& path : paths_) {
    if (path.position == path.acknowledged) continue;
    SendAck(path, frame_class);
    sent = true;
  }
  if (!sent && primary_ != nullptr) SendAck(*primary_, frame_class);
  delayed_ack_.Stop();
}

void Session::SendAck(Path& path, FrameClass frame_class) {
  if (&path == reading_) path.position = received_;
  const EncodedHeader ack(SessionFrame{SessionFrame::Type::kAck, received_, path.position});
  path.owes_ack = !WriteFrame(*path.lane, frame_class, ack.bytes());
  path.acknowledged = path.position;
}

}  // namespace towline::core
