#include "transport/shm/shm_lane.h"

#include <sys/mman.h>

#include <cerrno>
#include <chrono>

#include "transport/shm/lane_set.h"
#include "transport/shm/life_sign.h"

namespace towline::shm {
namespace {

// Control frames are taken even when the ring is full, but not without end.
constexpr std::size_t kMaxUnsentFrames = 64;
// The first may come at once.
constexpr std::uint8_t kSweepsAfterAsking = 2;
constexpr Duration kBetweenDescriptorRetries = std::chrono::milliseconds(10);
constexpr Duration kBetweenTrims = std::chrono::seconds(1);

}  // namespace

ShmLane::ShmLane(LaneSet& lanes, Doorbell doorbell)
    : Lane(kMaxInlinePayload),
      lanes_(lanes),
      doorbell_(std::move(doorbell)),
      timer_(lanes.runtime().timers, [this] { OnTimer(); }) {}

Status ShmLane::Start(bool accepted) {
  Result<core::UniqueFd> segment = CreateMemory("towline-ring", sizeof(Segment));
  if (!segment.ok()) return segment.status();
  Result<Mapping> ours =
      Mapping::Create(segment->get(), 0, sizeof(Segment), Mapping::Mode::kReadWrite);
  if (!ours.ok()) return ours.status();
  auto watcher =
      core::FdWatcher::Create(lanes_.loop(), doorbell_.fd(), [this](auto) { OnDoorbell(); });
  if (!watcher.ok()) return watcher.status();
  segment_ = *std::move(segment);
  ours_ = *std::move(ours);
  auto& shared = ours_.As<Segment>();
  shared.visitor_bit = lanes_.arena().AddVisitor(*this);
  shared.address = reinterpret_cast<std::uintptr_t>(&shared);
  WindowReader::Announce(shared);
  watcher_ = *std::move(watcher);
  watcher_.Watch({.readable = true, .writable = false});
  if (accepted) SendDescriptors();
  return {};
}

void ShmLane::SendDescriptors() {
  const int error = doorbell_.SendDescriptors(segment_.get(), lanes_.arena().fd());
  // The user's descriptors in flight are limited, across all processes.
  if (error == ETOOMANYREFS) return timer_.Start(kBetweenDescriptorRetries);
  if (error != 0) return Fail(core::HungUp());
  segment_ = {};
  sent_descriptors_ = true;
  OpenIfExchanged();
}

Status ShmLane::MapPeer(Doorbell::Descriptors descriptors) {
  auto theirs =
      Mapping::Create(descriptors.segment.get(), 0, sizeof(Segment), Mapping::Mode::kRead);
  if (!theirs.ok()) return theirs.status();
  auto arena = Mapping::Create(descriptors.arena.get(), 0, PageSize(), Mapping::Mode::kReadWrite);
  if (!arena.ok()) return arena.status();
  theirs_ = *std::move(theirs);
  their_header_ = *std::move(arena);
  their_arena_.emplace(std::move(descriptors.arena), their_header_.As<ArenaHeader>(),
                       theirs_.As<Segment>().visitor_bit, lanes_.mappings());
  auto& ours = ours_.As<Segment>();
  access_.emplace(static_cast<MappedAccess::Owner&>(*this), *their_arena_, lanes_.arena().header(),
                  ours, theirs_.As<Segment>(), doorbell_.process());
  windows_.emplace(static_cast<WindowTable::Owner&>(*this), ours, theirs_.As<Segment>(),
                   lanes_.arena(), out_);
  sent_descriptors_ ? OpenIfExchanged() : SendDescriptors();
  return {};
}

void ShmLane::OpenIfExchanged() {
  if (!theirs_) return;
  stage_ = Stage::kOpen;
  out_ = RingWriter(ours_.As<Segment>(), theirs_.As<Segment>());
  in_ = RingReader(ours_.As<Segment>(), theirs_.As<Segment>());
  writes_directly_ = failure_.ok();
  Block();  // So that OnWritable says that it is up.
}

void ShmLane::OnDoorbell() {
  if (theirs_) {
    if (!doorbell_.Drain()) Fail(core::HungUp());
    KeepHot();
  } else if (std::optional<Result<Doorbell::Descriptors>> theirs = doorbell_.ReceiveDescriptors()) {
    const Status status = theirs->ok() ? MapPeer(**std::move(theirs)) : theirs->status();
    if (!status.ok()) Fail(status);
  }
  Poll();
  if (!failure_.ok()) Service();
}

void ShmLane::Fail(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  writes_directly_ = false;
  watcher_ = {};
  lanes_.Schedule(*this);
  KeepHot();
}

void ShmLane::BecomeHot() {
  busy_ = true;
  lanes_.MarkHot(*this);
}

void ShmLane::RingDoorbell() {
  if (!doorbell_.Ring()) Fail(core::HungUp());
  their_header_.As<ArenaHeader>().rung = 1;
}

inline bool ShmLane::must_wake_reader() const {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return !busy_ || out_.wake_request() != rung_for_data_;
}

inline void ShmLane::OnWritten() {
  if (must_wake_reader()) [[unlikely]] {
    WakeReader();
  }
}

void ShmLane::WakeReader() {
  KeepHot();
  const std::uint32_t request = out_.wake_request();
  if (std::exchange(rung_for_data_, request) != request) RingDoorbell();
}

// A program that computes between receives straight from the ring must still poll now and then.
void ShmLane::OnRoomMade() {
  if (in_.at_report()) {
    const core::Instant tick = lanes_.runtime().clock->CoarseNow();
    if (std::exchange(tick_, tick) != tick) in_.ShowNoMore();
    // Frames that fit their cells need no slip.
    if (std::exchange(data_at_report_, in_.data_read()) != in_.data_read()) SlipIfDue();
  }
  WakeBlockedWriter();
}

void ShmLane::SlipIfDue() {
  // In a conversation the writer waits for our answers. A stream gets only credit back.
  if (out_.cells_written() - std::exchange(written_at_stretch_, out_.cells_written()) > 1) return;
  const core::Instant now = std::chrono::steady_clock::now();
  if (!slip_.IsDue(now) || in_.is_far_behind()) return;
  while (std::chrono::steady_clock::now() < now + Slip::kLength) {
  }
}

void ShmLane::WakeBlockedWriter() {
  if (stage_ != Stage::kOpen) return;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  const auto request = theirs_.As<Segment>().wake_for_room.load(std::memory_order_relaxed);
  if (std::exchange(rung_for_room_, request) != request) RingDoorbell();
}

void ShmLane::OnNonsense() {
  if (stage_ != Stage::kOpen) return;
  failure_ = {Code::kProtocol, "the peer's ring holds nonsense"};
  End();
  lanes_.Schedule(*this);
}

void ShmLane::OnPosted() {
  lanes_.Schedule(*this);
  KeepHot();
}

// A dead owner's pages stay mapped here, so an access to them would seem to succeed.
bool ShmLane::CheckPeerIsThere() {
  if (!failure_.ok()) return false;
  if (theirs_.As<Segment>().ended == 0 &&
      (LifeSign::Shows(their_header_.As<ArenaHeader>().life_sign) || !doorbell_.HasHungUp())) {
    return true;
  }
  Fail(core::HungUp());
  return false;
}

void ShmLane::OnRevoked(std::uint64_t place) {
  if (stage_ != Stage::kOpen) return;
  StopAccess(place);
  if (!IsLease(place)) OnWritten();  // Wakes the peer to unmap it.
}

// Afterwards it touches none of our regions through this lane (G2).
void ShmLane::ShutOutPeer() {
  ours_.As<Segment>().ended = 1;
  if (const std::uint64_t access = theirs_.As<Segment>().accessing; access != 0) StopAccess(access);
}

std::shared_ptr<core::IpcGuard> ShmLane::ipc_guard() {
  if (ipc_guard_ != nullptr) return ipc_guard_;
  using Side = std::shared_ptr<core::IpcGuard::Side>;
  return ipc_guard_ = std::make_shared<core::IpcGuard>(Side(segments_, &ours_.As<Segment>().ipc),
                                                       Side(segments_, &theirs_.As<Segment>().ipc));
}

void ShmLane::StopAccess(std::uint64_t access) {
  const auto& accessing = theirs_.As<Segment>().accessing;
  if (accessing != access || access == outwaited_ || doorbell_.HasHungUp()) return;
  outwaited_ = access;
  // If the peer has just moved on, this spoils another read. It notices, and uses the ring for it.
  if (IsWindowKey(access)) their_header_.As<ArenaHeader>().reading[0].size = 0;
  AwaitGuardedAccess(accessing, access);
}

core::FrameSpace ShmLane::ReserveFrame(std::size_t header_size, std::size_t payload_size,
                                       core::FrameClass frame_class) {
  if (writes_directly_ && out_.HasCellFor(header_size + payload_size)) [[likely]] {
    return out_.ReserveCell(header_size, payload_size);
  }
  return ReserveOutsideCell(header_size, payload_size, frame_class);
}

// In the data ring if the frame is large, or for a control frame that finds no room, in unsent_.
core::FrameSpace ShmLane::ReserveOutsideCell(std::size_t header_size, std::size_t payload_size,
                                             core::FrameClass frame_class) {
  if (writes_directly_ && payload_size <= kMaxPiece) {
    const core::FrameSpace space = out_.Reserve(header_size, payload_size);
    reserved_outside_cell_ = static_cast<bool>(space);
    if (space) return space;
  }
  if (stage_ != Stage::kOpen) return {};
  Block();
  if (frame_class == core::FrameClass::kData || unsent_.size() == kMaxUnsentFrames) return {};
  std::vector<std::byte> payload(payload_size);
  UnsentFrame& frame = AddUnsent();
  frame.header_size = header_size;
  frame.copy = std::move(payload);
  frame.payload = core::Gather(frame.copy);
  reserved_outside_cell_ = true;
  return {.header = frame.header.data(), .payload = frame.copy.data()};
}

bool ShmLane::CommitFrame() {
  if (reserved_outside_cell_) [[unlikely]] {
    return CommitOutsideCell();
  }
  out_.CommitCell();
  if (out_.should_prefetch() || must_wake_reader()) [[unlikely]] {
    return AfterCommit();
  }
  return true;
}

bool ShmLane::AfterCommit() {
  OnWritten();
  // In a conversation the reader is about to poll those cells, and would only have to win them
  // back.
  if (out_.should_prefetch() &&
      in_.cells_read() - std::exchange(read_at_prefetch_, in_.cells_read()) <= 1) {
    out_.Prefetch();
  }
  return true;
}

bool ShmLane::CommitOutsideCell() {
  reserved_outside_cell_ = false;
  if (writes_directly_) {
    out_.Commit();
    return AfterCommit();
  }
  if (unsent_.front().token == nullptr) WriteUnsent();  // Writing one with a token makes an upcall.
  return true;
}

core::Lane::SendResult ShmLane::SendByReference(Bytes header, core::Gather payload,
                                                core::SendToken& token) {
  const std::size_t size = payload.size();
  // A peer that has sent something since the last such frame is likely to wait for this one.
  const bool waiting = std::exchange(read_at_write_, in_.cells_read()) != in_.cells_read();
  if (!writes_directly_ || allowance_ == 0 || !can_go_on() ||
      !out_.Write(header, payload, waiting)) {
    Block();
    return SendResult::kBusy;
  }
  allowance_ -= std::min(allowance_, size);
  OnWritten();
  if (payload.empty()) return SendResult::kDone;
  Block();
  AddUnsent() = {.payload = payload, .token = &token};
  return SendResult::kPending;
}

void ShmLane::Block() {
  blocked_ = true;
  KeepHot();
}

ShmLane::UnsentFrame& ShmLane::AddUnsent() {
  UnsentFrame& frame = unsent_.emplace_back();
  writes_directly_ = false;
  return frame;
}

// Only a frame that has begun is kept with its token, so that is the first.
bool ShmLane::Reclaim(const core::SendToken& token) {
  if (unsent_.empty() || unsent_.front().token != &token) return true;
  UnsentFrame& frame = unsent_.front();
  frame.token = nullptr;
  frame.copy.resize(frame.payload.size());
  core::Flatten(frame.payload, frame.copy.data());
  frame.payload = core::Gather(frame.copy);
  return false;
}

bool ShmLane::Service() {
  if (events_ == nullptr) return false;
  KeepHot();
  allowance_ = kBytesPerPoll;
  // Mapped accesses need no room in the ring, so they do not wait for the peer.
  if (access_ && access_->Report() && events_ != nullptr) events_->OnWritable();
  if (!failure_.ok()) {
    ReportFailure();
  } else if (blocked_) {
    WriteUnsent();
    if (writes_directly_ && can_go_on()) {
      blocked_ = false;
      events_->OnWritable();
    }
  }
  allowance_ = SIZE_MAX;
  return true;
}

void ShmLane::ReportFailure() {
  // What the peer wrote before it went comes first.
  if (stage_ == Stage::kOpen && in_.ready()) return lanes_.Schedule(*this);
  End();
  if (events_ != nullptr) std::exchange(events_, nullptr)->OnLaneFailed(failure_);
}

void ShmLane::WriteUnsent() {
  while (!unsent_.empty()) {
    UnsentFrame& frame = unsent_.front();
    if (!out_.Write(Bytes(frame.header).first(frame.header_size), frame.payload)) return;
    frame.header_size = 0;
    OnWritten();
    if (!frame.payload.empty()) return;
    core::SendToken* const token = frame.token;
    unsent_.erase(unsent_.begin());
    writes_directly_ = unsent_.empty() && failure_.ok();
    if (token != nullptr) token->OnSent();
  }
}

void ShmLane::AskToBeWoken() {
  if (stage_ != Stage::kOpen || (asked_ && !busy_)) return;
  auto& ours = ours_.As<Segment>();
  ours.wake_for_data.fetch_add(1);
  if (blocked_) ours.wake_for_room.fetch_add(1);
  busy_ = false;
  asked_ = true;
  quiet_sweeps_ = 0;
}

bool ShmLane::StaysHot() {
  if (their_arena_) their_arena_->UnmapRevoked();
  if (stage_ == Stage::kOpen && out_.holds_pages() && !timer_.running()) {
    timer_.Start(kBetweenTrims);
  }
  if (std::exchange(busy_, false) || has_work()) {
    asked_ = false;
    return true;
  }
  if (stage_ != Stage::kOpen) return false;
  AskToBeWoken();
  return quiet_sweeps_++ < kSweepsAfterAsking;
}

void ShmLane::OnTimer() {
  if (!sent_descriptors_) return SendDescriptors();
  if (const MutableBytes idle = out_.Trim(); !idle.empty()) {
    madvise(idle.data(), idle.size(), MADV_REMOVE);
  }
  if (out_.holds_pages()) timer_.Start(kBetweenTrims);
}

// What is in the ring stays for the peer, whatever becomes of us. What does not fit there could
// only follow while we poll, and the peer must not wait for that.
void ShmLane::Close() {
  events_ = nullptr;
  closed_ = true;
  if (access_) access_->Close();
  if (their_arena_) their_arena_->Close();
  if (stage_ == Stage::kOpen && failure_.ok()) {
    if (!unsent_.empty()) unsent_.front().token = nullptr;
    WriteUnsent();
  }
  End();
}

// The mappings stay until the LaneSet frees the lane, when none of its methods can be on the stack.
void ShmLane::End() {
  if (stage_ == Stage::kOpen) ShutOutPeer();
  stage_ = Stage::kOver;
  unsent_.clear();
  writes_directly_ = blocked_ = false;
  timer_.Stop();
  watcher_ = {};
  segment_ = {};
  doorbell_.HangUp();
  KeepHot();
}

}  // namespace towline::shm
