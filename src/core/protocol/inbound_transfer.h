#pragma once

#include <cstdint>
#include <memory>

#include "core/base/cursor.h"
#include "core/endpoint/access_frames.h"
#include "core/endpoint/channel.h"
#include "core/protocol/unexpected_message.h"

namespace towline::core {

class GpuReceive;
class ReceiveOperation;

// The data of one rendezvous on its way in, as chunks or by reading the sender's read windows.
//
// It outlives a receive that is cancelled (G1). What has arrived then moves to a spill buffer,
// where the rest follows, so that a loop of short timeouts gets the message in the end. If there is
// no room for that, the sender is paused, and starts afresh for the next receive. It also does so
// if a window cannot be read.
//
// A receive on a GPU has one for an eager message too, since its copy takes time.
class InboundTransfer {
 public:
  InboundTransfer(UnexpectedMessage& message, Channel& channel)
      : message_(message),
        channel_(channel),
        stage_(message.header.rendezvous() ? Stage::kIdle : Stage::kComplete) {}
  InboundTransfer(const InboundTransfer&) = delete;
  InboundTransfer& operator=(const InboundTransfer&) = delete;
  // Afterwards nothing touches the receive's buffers (G2).
  ~InboundTransfer();

  UnexpectedMessage& message() const { return message_; }
  ReceiveOperation* receive() const { return receive_; }
  bool complete() const { return stage_ == Stage::kComplete; }
  // The whole message, if it is complete and did not go straight to the receive.
  Bytes held() const {
    return spill_ == nullptr ? message_.data() : Bytes(spill_.get(), message_.header.length);
  }

  // These two may complete the receive, and then this object is gone.
  void Attach(ReceiveOperation& receive);
  // Takes the next step, if what it waits for has happened.
  void Advance();
  // Afterwards nothing touches its buffers (G2).
  void Detach();

  // The frames of its sender.
  Scatter OnChunk(std::uint64_t offset, std::size_t size);
  void OnChunkEnd();
  void OnReadWindow(const ReadWindow& window);
  void OnReference(std::uint64_t offset, std::size_t size, const IpcReference& reference);
  void OnPaused();

  // Has the data sent afresh, as bytes.
  void RefuseReferences(const Status& why);

 private:
  enum class Stage : std::uint8_t { kIdle, kFlowing, kPausing, kComplete };
  class RendezvousRead;

  // The receive's, if the data goes straight there.
  GpuReceive* gpu() const;
  void ClearToSend();
  bool Expect(std::uint64_t offset, std::size_t size);
  void StartRead(const ReadWindow& window, Scatter destination);
  void OnReadDone(RendezvousRead& read, const Status& status);
  void EndRead(RendezvousRead& read);
  bool AllocateSpill();
  bool Spill();
  void DropSpill();
  void Pause();
  void Stop();

  UnexpectedMessage& message_;
  Channel& channel_;
  ReceiveOperation* receive_ = nullptr;
  Stage stage_;
  bool filling_chunk_ = false;  // The lane is writing a chunk.
  bool has_data_ = false;       // Even if none is wanted, the sender ends with a chunk.
  bool only_chunks_ = false;
  bool lost_a_read_ = false;
  bool refuses_references_ = false;
  std::uint8_t interruptions_ = 0;  // It counts up to two.
  std::uint64_t wanted_ = 0;        // Less than the message, if the receive truncates it.
  std::uint64_t announced_ = 0;     // By chunks and read windows.
  std::uint64_t chunk_offset_ = 0;  // Of the one that is landing.
  Scatter unfilled_;
  IntrusiveList<RendezvousRead, RendezvousRead> reads_;
  std::unique_ptr<std::byte[]> spill_;  // NOLINT(*-c-arrays): a vector would touch every page.
};

}  // namespace towline::core
