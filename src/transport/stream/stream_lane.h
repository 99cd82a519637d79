#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "core/base/clock.h"
#include "core/lane/lane.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace towline::stream {

// What a worker's stream lanes of one transport share.
struct Batching {
  const core::Clock& clock;
  WriterPool writers{};
  std::uint64_t round = 0;  // The transport counts its polls here.
};

// What suits one kind of stream.
struct BatchPolicy {
  std::size_t max_inline_payload;
  // A batch is written once it has this much. While that cannot be done the lane refuses data,
  // which is better off in the core's queue, where a cancel can still withdraw it.
  std::size_t batch_bytes;
  // It takes this much bulk data between two polls. Small frames in both directions wait for as
  // long as that takes to write.
  std::size_t bulk_per_round = SIZE_MAX;
  // This many data frames between two polls are not held back, unless they continue a long burst.
  std::uint32_t frames_before_burst;
};

// A lane whose frames form a byte stream. A frame that finds the lane idle leaves at once, for
// latency. Data frames in a burst are batched until the next poll, for rate.
//
// Derived provides:
//   static constexpr BatchPolicy kPolicy;
//   bool up();          Whether the stream can reach the peer. If not, it fails or says when.
//   bool congested();   Whether it has a reason of its own to refuse data for now.
//   bool WriteBatch();  Writes what it can of writer(), if any. Returns whether that was anything.
//   void Schedule();    Has ServiceOutput called before the worker next sleeps.
//   std::byte* ReserveUnbatched(size_t size);   Room in the stream itself, or null.
//   void CommitUnbatched();
template <typename Derived>
class StreamLane : public core::Lane {
 public:
  core::FrameSpace ReserveFrame(std::size_t header_size, std::size_t payload_size,
                                core::FrameClass frame_class) final {
    if (!self().up()) [[unlikely]] {
      return {};
    }
    const Prefix prefix = MakePrefix(header_size, payload_size);
    batches_frame_ = frame_class == core::FrameClass::kData
                         ? IsInBurst()
                         : in_upcall_ != kNone || frame_class == core::FrameClass::kPiggyback;
    // A padded frame would fit in no packet.
    if (!writer_ && !batches_frame_ && payload_size < kMinAlignedPayload) [[likely]] {
      if (std::byte* room = self().ReserveUnbatched(sizeof prefix + header_size + payload_size)) {
        core::Store(room, prefix);
        return {.header = room + sizeof prefix, .payload = room + sizeof prefix + header_size};
      }
    }
    return ReserveInBatch(prefix, frame_class);
  }
  bool CommitFrame() final {
    if (writer_) return CommitToBatch();
    self().CommitUnbatched();
    NoteWrite();
    return true;
  }
  void TrackLastFrame(core::SendToken& token) final { writer_->TrackLastFrame(token); }
  SendResult SendByReference(Bytes header, core::Gather payload, core::SendToken& token) final {
    if (!self().up()) return SendResult::kBusy;
    batches_frame_ = IsInBurst();
    adds_control_ = false;
    if (!AdmitToBatch(core::FrameClass::kData) || !AdmitBulk(payload.size())) {
      return SendResult::kBusy;
    }
    writer_->AppendByReference(header, payload);
    if (CommitToBatch()) return SendResult::kDone;
    TrackLastFrame(token);
    return SendResult::kPending;
  }
  bool Reclaim(const core::SendToken& token) final { return writer_->Reclaim(token); }

  core::Frame PeekFrame() final { return reader_.Peek(); }
  void ConsumeFrame() final { reader_.Consume(); }
  std::size_t Redirect(core::Scatter destination) final { return reader_.Redirect(destination); }

 protected:
  explicit StreamLane(Batching& batching)
      : Lane(Derived::kPolicy.max_inline_payload), batching_(batching) {}

  bool closed() const { return closed_; }
  FrameReader& reader() { return reader_; }
  // There is one only while there is something to write or report.
  FrameWriter& writer() { return *writer_; }
  bool has_output() const { return writer_ != nullptr; }
  bool has_unwritten() const { return writer_ && writer_->has_unwritten(); }
  std::size_t unwritten_bytes() const { return writer_ ? writer_->unwritten_bytes() : 0; }

  // `feed` gives reader() its input and returns what that does. Frames that the core sends
  // meanwhile are batched, so service the lane before the application runs again.
  template <typename Feed>
  Status ReadWith(Feed feed) {
    in_upcall_ = kReading;
    const bool framed = feed();
    in_upcall_ = kNone;
    if (framed) [[likely]] {
      return {};
    }
    return {Code::kProtocol, "the other side does not speak Towline"};
  }

  // The next two return whether anything happened. They make upcalls, which may close the lane.
  bool ReportSent() {
    bool reported = false;
    while (core::SendToken* token = writer_ ? writer_->PopSent() : nullptr) {
      token->OnSent();
      reported = true;
    }
    return reported;
  }
  // Writes, reports, and asks the core for more if it was refused and there is room, or `anyway`.
  bool ServiceOutput(bool anyway = false) {
    if (!writer_ && !owes_writable_ && !anyway) return false;
    bool progressed = self().WriteBatch();
    if (progressed && frames_in_round_ >= kLongBurst) NoteWrite();
    progressed |= ReportSent();
    const bool has_room = owes_writable_ && !RefusesData() && !IsBulkSpent();
    if (!closed_ && (has_room || anyway)) {
      owes_writable_ = false;
      in_upcall_ = kRefilling;
      events_->OnWritable();
      in_upcall_ = kNone;
      progressed |= self().WriteBatch() || has_room;
      progressed |= ReportSent();
    }
    if (writer_ && writer_->idle()) DropOutput();
    if (!closed_ && owes_writable_ && !has_unwritten()) self().Schedule();
    return progressed;
  }

  // No more upcalls, and no more use of the core's buffers. What it has taken can still be written.
  void Quiesce() {
    events_ = nullptr;
    closed_ = true;
    if (writer_) writer_->ReclaimAll();
  }
  // The same but for the last, which needs no memory.
  void QuiesceAndDrop() {
    DropOutput();
    Quiesce();
  }
  void DropOutput() {
    if (writer_) batching_.writers.Return(std::move(writer_));
  }

 private:
  enum Upcall : std::uint8_t { kNone, kReading, kRefilling };

  // A data frame that comes this long after the last write is not part of a burst.
  static constexpr Duration kBurstGap = std::chrono::microseconds(20);
  static constexpr std::uint32_t kLongBurst = 16;

  Derived& self() { return static_cast<Derived&>(*this); }
  bool IsBatchReady() const {
    return writer_ && (writer_->full() || unwritten_bytes() >= Derived::kPolicy.batch_bytes);
  }
  bool RefusesData() {
    return IsBatchReady() || (writer_ && writer_->owes_many_receipts()) || self().congested();
  }

  void NoteRound() {
    if (round_ == batching_.round) return;
    round_ = batching_.round;
    // A long burst most likely goes on, and its next frame is not worth a write of its own.
    frames_in_round_ = frames_in_round_ >= kLongBurst ? Derived::kPolicy.frames_before_burst : 0;
    bulk_in_round_ = 0;
  }
  bool IsBulkSpent() {
    NoteRound();
    return bulk_in_round_ >= Derived::kPolicy.bulk_per_round;
  }
  bool AdmitBulk(std::size_t bytes) {
    if (IsBulkSpent()) {
      owes_writable_ = true;
      return false;
    }
    bulk_in_round_ += bytes;
    return true;
  }
  // Counts one more data frame.
  bool IsInBurst() {
    if (in_upcall_ == kReading) return true;
    NoteRound();
    if (++frames_in_round_ <= Derived::kPolicy.frames_before_burst) return false;
    return has_unwritten() || batching_.clock.Now() - last_write_ < kBurstGap;
  }
  void NoteWrite() {
    if (frames_in_round_ < Derived::kPolicy.frames_before_burst) return;
    last_write_ = batching_.clock.Now();
  }

  [[gnu::noinline]] core::FrameSpace ReserveInBatch(Prefix prefix, core::FrameClass frame_class) {
    const std::size_t size = PayloadSize(prefix);
    adds_control_ = frame_class == core::FrameClass::kControl;
    // Small frames that have piled up in the core are bulk too.
    const bool bulk = in_upcall_ == kRefilling && frame_class == core::FrameClass::kData;
    if (!AdmitToBatch(frame_class) || (bulk && !AdmitBulk(kMaxPreamble + size))) return {};
    return writer_->Reserve(HeaderSize(prefix), size);
  }
  bool AdmitToBatch(core::FrameClass frame_class) {
    if (!writer_) writer_ = batching_.writers.Borrow();
    const bool refused = frame_class == core::FrameClass::kData ? RefusesData() : writer_->full();
    // A batch that cannot be written yet has its own wake-up, and a poll for it would spin.
    if (!refused || !has_unwritten()) self().Schedule();
    owes_writable_ |= refused;
    return !refused;
  }
  // Returns whether the frame has left, with no earlier one still to be reported.
  [[gnu::noinline]] bool CommitToBatch() {
    if (!batches_frame_ || IsBatchReady()) {
      self().WriteBatch();
      NoteWrite();
    }
    if (!writer_->idle()) return false;
    // Thousands of lanes may acknowledge in one round, and should not hold a writer each.
    if (adds_control_) DropOutput();
    return true;
  }

  Batching& batching_;
  std::unique_ptr<FrameWriter> writer_;
  std::uint64_t round_ = 0;  // In which the frames and the bulk were counted.
  core::Instant last_write_{};
  std::size_t bulk_in_round_ = 0;
  std::uint32_t frames_in_round_ = 0;
  Upcall in_upcall_ = kNone;
  bool batches_frame_ = false;  // The one that is being added.
  bool adds_control_ = false;   // Likewise.
  bool owes_writable_ = false;
  bool closed_ = false;
  FrameReader reader_;
};

}  // namespace towline::stream
