#pragma once

#include <optional>
#include <vector>

#include "core/base/event_loop.h"
#include "core/base/intrusive_list.h"
#include "core/base/timer.h"
#include "core/lane/scheduler.h"
#include "transport/shm/doorbell.h"
#include "transport/shm/mapped_access.h"
#include "transport/shm/ring.h"
#include "transport/shm/slip.h"
#include "transport/shm/window_table.h"

namespace towline::shm {

class LaneSet;
struct Hot;

// A ring each way, and a doorbell. While a lane is busy it is hot: the LaneSet polls it, and
// neither side makes a system call. A quiet one asks the peer to ring, and then costs nothing.
//
// The writer reads that request after its write, with no fence between, which would cost more than
// the message. So a write and a request may pass each other, by the nanoseconds that a store takes
// to show. The lane makes up for that by staying hot for milliseconds after it has asked.
class ShmLane final : public core::Lane,
                      public core::ListLink<ShmLane>,
                      public core::ListLink<Hot>,
                      public core::Scheduled,
                      private Arena::Visitor,
                      private MappedAccess::Owner,
                      private WindowTable::Owner {
 public:
  ShmLane(LaneSet& lanes, Doorbell doorbell);
  ~ShmLane() override = default;

  // The side that has accepted sends its descriptors first, so that descriptors are in flight only
  // between two workers that are polling.
  Status Start(bool accepted);

  core::FrameSpace ReserveFrame(std::size_t header_size, std::size_t payload_size,
                                core::FrameClass frame_class) override;
  bool CommitFrame() override;
  SendResult SendByReference(Bytes header, core::Gather payload, core::SendToken& token) override;
  bool Reclaim(const core::SendToken& token) override;
  core::Frame PeekFrame() override { return in_.Peek(); }
  void ConsumeFrame() override {
    if (in_.Consume()) OnRoomMade();
  }
  std::size_t Redirect(core::Scatter destination) override { return in_.Redirect(destination); }
  Device device() override { return {&*access_, &*windows_, kLeastRead}; }
  bool PrefersWindow(Bytes run) override { return windows_->PrefersWindow(run); }
  core::RemoteAccess* mapped_access() override { return CanGuardAccesses() ? &*access_ : nullptr; }
  std::shared_ptr<core::IpcGuard> ipc_guard() override;
  std::size_t chunk_bytes() const override { return std::size_t{64} << 10; }
  std::string_view transport() const override { return "shm"; }
  std::string peer_name() const override { return doorbell_.peer_name(); }
  bool can_fail() const override { return false; }

  // For the LaneSet. Poll looks at the rings, and Service does what was scheduled. Both may make
  // upcalls, and return whether anything happened.
  [[gnu::always_inline]] bool Poll() {
    if (stage_ != Stage::kOpen) return false;
    const bool readable = in_.ready();
    if (readable) Read();
    return (blocked_ && can_go_on() && Service()) || readable;
  }
  bool Service();
  bool has_work() { return stage_ == Stage::kOpen && (in_.ready() || (blocked_ && can_go_on())); }
  void AskToBeWoken();
  // Returns false once it need not be polled any more.
  bool StaysHot();
  bool dead() const { return closed_; }

 private:
  enum class Stage : std::uint8_t { kExchangingDescriptors, kOpen, kOver };

  // A reader that keeps up would otherwise let one message hold up the whole worker.
  static constexpr std::size_t kBytesPerPoll = std::size_t{128} << 10;

  // Each piece of a receive's buffer takes a system call of its own.
  static constexpr std::size_t kLeastRead = std::size_t{64} << 10;

  // A frame that the ring has not taken all of.
  struct UnsentFrame {
    std::array<std::byte, core::kMaxFrameHeader> header{};
    std::size_t header_size = 0;  // 0 once it has begun.
    core::Gather payload;         // What is left.
    core::SendToken* token = nullptr;
    std::vector<std::byte> copy{};
  };

  void Close() override;

  void OnRevoked(std::uint64_t place) override;
  bool CheckPeerIsThere() override;
  void OnPosted() override;
  void StopAccess(std::uint64_t access) override;
  void ShutOutPeer();

  [[gnu::always_inline]] void Read() {
    out_.PrefetchAnswer();
    KeepHot();
    allowance_ = kBytesPerPoll;
    in_.Read(events_);
    allowance_ = SIZE_MAX;
    if (in_.TakeMadeRoom()) WakeBlockedWriter();
    if (in_.met_nonsense()) OnNonsense();
  }
  [[gnu::cold]] void OnNonsense();
  [[gnu::noinline]] void OnRoomMade();
  void SlipIfDue();
  [[gnu::noinline]] void WakeBlockedWriter();
  [[gnu::noinline]] void WakeReader();
  bool must_wake_reader() const;
  void OnWritten();
  [[gnu::noinline]] bool AfterCommit();
  void RingDoorbell();
  void KeepHot() {
    if (!busy_) [[unlikely]] {
      BecomeHot();
    }
  }
  void BecomeHot();

  bool can_go_on() { return out_.HasRoomForBulk(); }
  [[gnu::noinline]] core::FrameSpace ReserveOutsideCell(std::size_t header_size,
                                                        std::size_t payload_size,
                                                        core::FrameClass frame_class);
  [[gnu::noinline]] bool CommitOutsideCell();
  void Block();
  UnsentFrame& AddUnsent();
  void WriteUnsent();
  void ReportFailure();

  void OnDoorbell();
  void OnTimer();
  void SendDescriptors();
  Status MapPeer(Doorbell::Descriptors descriptors);
  void OpenIfExchanged();
  void Fail(const Status& cause);
  void End();

  LaneSet& lanes_;
  Stage stage_ = Stage::kExchangingDescriptors;
  // Frames go straight into the ring: it is open, has not failed, and none are unsent.
  bool writes_directly_ = false;
  bool reserved_outside_cell_ = false;
  bool blocked_ = false;  // It has refused a frame or has unsent ones, and so waits for room.
  bool busy_ = false;     // Since it last asked to be woken, or was swept.
  bool closed_ = false;
  bool sent_descriptors_ = false;
  bool asked_ = false;
  std::uint8_t quiet_sweeps_ = 0;
  RingWriter out_;
  RingReader in_;
  Slip slip_;
  // The bytes that had been read at the latest report, and the cells written at the latest stretch.
  std::uint32_t data_at_report_ = 0;
  std::uint32_t written_at_stretch_ = 0;
  // The peer's requests that we have answered.
  std::uint32_t rung_for_data_ = 0;
  std::uint32_t rung_for_room_ = 0;
  // The cells that had been read at the latest prefetch, and at the latest frame by reference.
  std::uint32_t read_at_prefetch_ = 0;
  std::uint32_t read_at_write_ = 0;
  std::size_t allowance_ = SIZE_MAX;  // Of bytes to write, during upcalls.
  core::Instant tick_{};              // Of the coarse clock, when room was last made.
  std::uint64_t outwaited_ = 0;       // The latest access that StopAccess has waited for.
  std::vector<UnsentFrame> unsent_;

  Doorbell doorbell_;
  core::FdWatcher watcher_;
  core::UniqueFd segment_;  // Until it has been sent.
  // A GPU's driver may still call back when the lane has gone, so its guard shares these.
  struct Segments {
    Mapping ours;
    Mapping theirs;
  };
  const std::shared_ptr<Segments> segments_ = std::make_shared<Segments>();
  Mapping& ours_ = segments_->ours;
  Mapping& theirs_ = segments_->theirs;
  std::shared_ptr<core::IpcGuard> ipc_guard_;
  Mapping their_header_;  // Of its arena.
  std::optional<PeerArena> their_arena_;
  std::optional<MappedAccess> access_;
  std::optional<WindowTable> windows_;
  core::Timer timer_;  // For another try at sending descriptors, and later for giving pages back.
  Status failure_;
};

}  // namespace towline::shm
