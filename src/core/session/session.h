#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/base/runtime.h"
#include "core/lane/lane.h"
#include "core/session/frame_io.h"
#include "core/session/path.h"
#include "core/session/reorder_buffer.h"
#include "core/session/replay_log.h"
#include "core/session/striping.h"

namespace towline::core {

// One reliable, ordered stream of frames to a peer and one back, over lanes that come and go. The
// layers above never see which lane carries a frame.
//
// Frames are numbered without saying so: each lane counts, and a kSequence frame resets its count
// when the sender has used another lane meanwhile. The receiver delivers them by number, holds
// those that come early and drops those that it has. The sender keeps what is unacknowledged, and
// sends it again when a lane is dropped. So striping and failover are one mechanism.
//
// A session whose lane cannot fail is not resumable, and does none of that. session.cc has the
// paths, session_output.cc the sending and session_input.cc the receiving.
class Session {
 public:
  using SendResult = Lane::SendResult;

  // Decides which paths a resumable session has: its PathManager.
  class Owner {
   public:
    // It must drop the path, or close the session.
    virtual void OnPathFailed(Path& path, const Status& cause) = 0;
    // Its link_state has changed, or whether it is lagging. Arrange and Resume must follow.
    virtual void OnPathChanged() = 0;
    // Some more megabytes have passed in bulk. It must not call the session.
    virtual void OnBulk() = 0;

   protected:
    ~Owner() = default;
  };

  // `reader` gets the upcalls that a lone lane would make.
  Session(Runtime& runtime, LaneEvents& reader);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { Close(); }

  // It is resumable if it has an owner.
  void Open(LanePtr lane, Owner* owner);
  // Closes its lanes. This needs no memory.
  void Close();
  bool open() const { return !paths_.empty() || resumable(); }
  bool resumable() const { return owner_ != nullptr; }

  // For the owner. Each change to the paths is followed by Arrange.
  Paths& paths() { return paths_; }
  Path& AddPath(LanePtr lane, PathId id);
  void DropPath(Path& path);
  // Small frames take the primary, which is null only if there is no path. Large ones take the
  // rails, if there are any.
  void Arrange(Path* primary);
  // Sends what is due again, and then tells the reader that there is room.
  void Resume();
  Path* primary() const { return primary_; }
  bool has_several_paths() const { return paths_.front() != paths_.back(); }
  // With the primary. 0 if it is alone.
  std::size_t rails() const { return rails_; }
  bool has_rails() const { return rails_ != 0; }
  Path* FindPath(PathId id);
  // Bulk data makes the owner look for rails. Large frames count by themselves.
  void CountBulk(std::size_t bytes);
  const ReplayLog& log() const { return log_; }

  // The primary's, for what it is and can do. Between paths, one that is always busy.
  Lane& lane() const { return *lane_; }
  // As Lane::ChunkBytesAt, and Lane::chunk_bytes.
  std::size_t ChunkBytesAt(const std::byte* source) const;
  std::size_t chunk_bytes() const;

  // Builds a frame in the lane. `write_payload` is given a std::byte* with room for `payload_size`
  // bytes, which must not pass the lane's max_inline_payload.
  template <FrameHeader Header, typename WritePayload>
  [[gnu::always_inline]] SendResult Write(FrameClass frame_class, const Header& header,
                                          std::size_t payload_size, WritePayload write_payload) {
    if (!resumable())
      return Build</*kKeep=*/false>(frame_class, header, payload_size, write_payload);
    const std::size_t record = ReplayLog::RecordBytes(header.encoded_size(), payload_size);
    if (!(on_primary_ && log_.HasRoomFor(record)) && !PrepareToWrite(frame_class, record))
        [[unlikely]] {
      return SendResult::kBusy;
    }
    return Build</*kKeep=*/true>(frame_class, header, payload_size, write_payload);
  }
  // After a Write that is pending: the token hears when that frame has left.
  void TrackLastFrame(SendToken& token) {
    lane_->TrackLastFrame(resumable() ? log_.TrackLast(token, *primary_) : token);
  }

  // Returns false if it is busy.
  template <FrameHeader Header>
  bool SendControl(const Header& header, Bytes payload = {},
                   FrameClass frame_class = FrameClass::kControl) {
    const auto copy = [payload](std::byte* to) { Copy(to, payload); };
    return Write(frame_class, header, payload.size(), copy) != SendResult::kBusy;
  }

  // For a payload of any size. If the frame is pending, the token hears when the session has done
  // with its buffers.
  template <FrameHeader Header>
  SendResult SendData(const Header& header, const Gather& payload, SendToken& token,
                      Borrow borrow) {
    if (payload.size() > lane_->max_inline_payload()) {
      return SendLarge(EncodedHeader(header).bytes(), payload, token, borrow);
    }
    const auto copy = [&payload](std::byte* to) {
      if (payload.HasRun(payload.size())) return Copy(to, {payload.data(), payload.size()});
      Flatten(payload, to);
    };
    const SendResult result = Write(FrameClass::kData, header, payload.size(), copy);
    if (result != SendResult::kPending) return result;
    // It has been copied, and its operation waits for the peer anyway.
    if (borrow == Borrow::kUntilAcknowledged) return SendResult::kDone;
    TrackLastFrame(token);
    return result;
  }
  // As Lane::Reclaim.
  bool Reclaim(const SendToken& token) {
    return resumable() ? log_.Reclaim(token) : lane_->Reclaim(token);
  }

  // As FrameSource::PeekFrame.
  Frame Peek() { return source_->PeekFrame(); }
  // As ReadFrame.
  [[gnu::always_inline]] bool Consume(const Frame& frame, const Scatter& destination) {
    if (!frame.whole() || !destination.HasRun(frame.data.size())) [[unlikely]] {
      return ConsumeInPieces(frame, destination);
    }
    Copy(destination.data(), frame.data);
    source_->ConsumeFrame();
    CountReceived(frame.payload_size);
    return true;
  }
  // In place of Consume, for one that SessionFrame::Is.
  void ConsumeOwn(const Frame& frame);
  // As FrameSource::Redirect.
  std::size_t Redirect(Scatter destination);
  // Before an answer that completes an operation of the peer's. Its session would otherwise have to
  // copy what it has borrowed from that operation.
  void AcknowledgeIfOwed() {
    if (resumable() && unacknowledged_ != 0) Acknowledge();
  }
  // Returns whether the peer has acknowledged all. If not, the reader gets OnWritable after the
  // next acknowledgement, and the peer, which may be waiting likewise, soon gets ours.
  bool AwaitAcknowledgement();
  // On the paths in use, or on this one. Even if it has said the same before, which may have been
  // lost with a path.
  void Acknowledge(FrameClass frame_class = FrameClass::kControl);
  void SendAck(Path& path, FrameClass frame_class = FrameClass::kControl);
  // Whether control frames can share the write of a data frame with this payload.
  bool CarriesPiggybacks(std::size_t payload_size) const {
    return resumable() && payload_size > lane_->max_inline_payload() && !has_several_paths();
  }
  // Before such a frame.
  void PiggybackAck();

 private:
  friend Path;

  // What a frame counts for beside its payload, so that small ones are acknowledged in hundreds.
  static constexpr std::size_t kWeightOfFrame = 2048;

  // The frame whose payload is on its way to the reader's buffers.
  struct Unfinished {
    std::size_t size;
    Scatter destination;
  };

  bool striping() const { return has_rails() && bottleneck_.is_links(); }
  void Violation(const char* what);

  // Sending.
  template <bool kKeep, FrameHeader Header, typename WritePayload>
  [[gnu::always_inline]] SendResult Build(FrameClass frame_class, const Header& header,
                                          std::size_t payload_size, WritePayload write_payload) {
    Lane& lane = *lane_;
    const FrameSpace space = lane.ReserveFrame(header.encoded_size(), payload_size, frame_class);
    if (!space) [[unlikely]] {
      return SendResult::kBusy;
    }
    // The header comes last. In shared memory the peer is polling its cache line, and would take
    // that away from us again during a long copy.
    write_payload(space.payload);
    header.EncodeTo(space.header);
    if constexpr (kKeep) log_.Append(header, {space.payload, payload_size});
    return lane.CommitFrame() ? SendResult::kDone : SendResult::kPending;
  }
  bool PrepareToWrite(FrameClass frame_class, std::size_t record_bytes);
  bool MakeRoom(FrameClass frame_class, std::size_t record_bytes);
  bool SwitchTo(Path& path, FrameNumber number, FrameClass frame_class);
  Path* ChooseFor(std::size_t bytes, Borrow borrow);
  SendResult SendLarge(Bytes header, Gather payload, SendToken& token, Borrow borrow);
  SendResult Transmit(Path& path, Bytes header, TrackedFrame& frame);
  bool Replay(const ReplayLog::Record& record);
  void CheckForLag();
  void OnAck(Path& path, const SessionFrame& ack);

  // Receiving.
  [[gnu::always_inline]] void CountReceived(std::size_t payload_size) {
    if (!resumable()) return;
    ++received_;
    CountToAcknowledge(payload_size);
  }
  [[gnu::always_inline]] void CountToAcknowledge(std::size_t payload_size) {
    unacknowledged_ += payload_size + kWeightOfFrame;
    if (unacknowledged_ >= acknowledge_at_) [[unlikely]] {
      OnAckThreshold();
    }
  }
  bool ConsumeInPieces(const Frame& frame, Scatter destination);
  void OnReadable(Path& path);
  void OnPayloadEnd(Path& path);
  void ReadFrom(Path* path);
  void ReadOutOfTurn(Path& path);
  void ConsumeOwn(Path& path, const Frame& frame);
  void TakeOverUnfinished(Path* path, FrameSource& source, const Frame& frame);
  void Finish();
  void OnEarlyFrameEnd(Path& path);
  void DeliverEarly();
  void OnAckThreshold();

  Owner* owner_ = nullptr;
  Lane* lane_;
  FrameSource* source_;  // Of the frame that Peek shows.
  Runtime& runtime_;
  LaneEvents& reader_;
  Paths paths_;
  Path* primary_ = nullptr;
  std::uint32_t bulk_bytes_ = 0;  // Since the last Owner::OnBulk.
  std::uint8_t rails_ = 0;
  Bottleneck bottleneck_;

  bool on_primary_ = false;      // A new frame may go straight to the primary.
  bool blocked_ = false;         // The reader waits for an acknowledgement to make room.
  std::uint32_t run_bytes_ = 0;  // Given to writing_ since it was last chosen.
  Path* writing_ = nullptr;      // The path that counts the next frame right by itself, if any.
  ReplayLog log_;
  std::unique_ptr<Timer> lag_check_;  // Once it has had rails.

  FrameNumber received_ = 0;  // All below it have been delivered.
  std::size_t unacknowledged_ = 0;
  std::size_t acknowledge_at_ = 0;
  // The path that is at frame received_, if any. Its position is not kept up meanwhile.
  Path* reading_ = nullptr;
  std::optional<Unfinished> unfinished_;
  std::unique_ptr<ReorderBuffer> early_;  // Once a frame has come early.
  Timer delayed_ack_;
};

}  // namespace towline::core
