#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "core/base/cursor.h"
#include "core/endpoint/channel.h"
#include "core/protocol/gpu_send.h"
#include "core/protocol/operation.h"
#include "towline/endpoint.h"

namespace towline::core {

class Sender;
struct BacklogEntry;
struct PendingAccess;
// The roles of a send's links.
struct AwaitingTurn;
struct AwaitingLane;

// A tagged or active message, as the application has passed it. It lasts only for that call.
struct OutgoingMessage {
  [[gnu::always_inline]] static OutgoingMessage Tagged(Tag tag, std::span<const Bytes> data,
                                                       const SendOptions& options) {
    OutgoingMessage message{.header = {.immediate = options.immediate, .tag = tag}, .data = data};
    for (const Bytes piece : data) message.header.length += piece.size();
    if (options.mode != SendMode::kStandard) [[unlikely]] {
      message.header.flags = options.mode == SendMode::kSynchronous
                                 ? MessageHeader::kSynchronous
                                 : MessageHeader::kSynchronous | MessageHeader::kHoldingSuffices;
    }
    return message;
  }
  // The header and the segments must be within their limits.
  [[gnu::always_inline]] static OutgoingMessage Active(HandlerId handler, Bytes user_header,
                                                       std::span<const Bytes> segments,
                                                       const SendOptions& options) {
    OutgoingMessage message = Tagged(handler, segments, options);
    message.header.flags |= MessageHeader::kActive;
    message.header.segments = static_cast<std::uint32_t>(segments.size());
    message.header.header_bytes = static_cast<std::uint32_t>(user_header.size());
    message.user_header = user_header.data();
    return message;
  }

  // As MessageHeader describes them. The first returns where it ends.
  [[gnu::always_inline]] std::byte* WriteDescriptor(std::byte* to) const {
    for (const Bytes segment : data.first(header.segments)) {
      Store<std::uint64_t>(to, segment.size());
      to += sizeof(std::uint64_t);
    }
    if (header.header_bytes != 0) Copy(to, {user_header, header.header_bytes});
    return to + header.header_bytes;
  }
  [[gnu::always_inline]] void WriteEagerPayload(std::byte* to) const {
    to = WriteDescriptor(to);
    for (const Bytes piece : data) {
      Copy(to, piece);
      to += piece.size();
    }
  }

  MessageHeader header;
  std::span<const Bytes> data;
  const std::byte* user_header = nullptr;
};

// The sender's side of a ReadWindow: the registration that lets the receiver read it.
struct OpenWindow : ListLink<OpenWindow> {
  OpenWindow(Registration registration, std::uint64_t offset, PathId path, std::uint32_t weight)
      : registration(std::move(registration)), offset(offset), path(path), weight(weight) {}

  const Registration registration;
  const std::uint64_t offset;
  const PathId path;
  const std::uint32_t weight;       // One of GPU memory may count as several against the limit.
  std::uint32_t metered_bytes = 0;  // As in flight on that path.
};

// A message that could not leave within the application's call, or that waits for an answer.
//
//   kWaiting --eager-----------------------------------> kSent --> complete, once it has left the
//      \--RTS--> kAwaitingCts --CTS--> kStreaming --/              lane and, if it is a rendezvous
//                     \------- kPausing <--pause--/                or synchronous, been received
//
// kSent means that its last chunk or window has been announced, perhaps not yet read. A recall
// takes an RTS that went out of turn back to kWaiting, from any stage.
struct SendOperation final : Operation,
                             SendToken,
                             ListLink<Sender>,
                             ListLink<AwaitingTurn>,
                             ListLink<AwaitingLane> {
  enum class Stage : std::uint8_t { kWaiting, kAwaitingCts, kStreaming, kPausing, kSent };

  // Copies what the application may change after its call: the list, and the descriptor.
  SendOperation(Context& context, Sender& sender, Channel& channel, const OutgoingMessage& message);
  // For an eager message that has been copied into the lane, and has yet to leave.
  SendOperation(Context& context, Sender& sender, Channel& channel)
      : Operation(context), sender(sender), channel(channel), stage(Stage::kSent) {}

  // Until its last byte is in the lane or open to reads, no receive can complete with it.
  Delivery delivery() const {
    return stage == Stage::kSent ? Delivery::kUnknown : Delivery::kNotDelivered;
  }
  bool has_begun() const override { return stage != Stage::kWaiting; }
  bool in_batch() const override { return stage == Stage::kSent && !header.awaits_answer(); }

  // Without the descriptor.
  Gather data() const {
    Gather all = pieces.all();
    all.Skip(header.descriptor_bytes());
    return all;
  }
  // While streaming: so many more bytes are on their way.
  void Advance(std::size_t bytes) {
    unsent.Skip(bytes);
    offset += bytes;
  }

  // Sends one of its frames. Returns false if the lane is busy.
  template <FrameHeader Header>
  bool Transmit(const Header& frame, Gather payload = {}) {
    const Borrow borrow = header.awaits_answer() && !header.answered_on_arrival()
                              ? Borrow::kUntilAcknowledged
                              : Borrow::kUntilSent;
    const Lane::SendResult result = channel.SendData(frame, payload, *this, borrow);
    if (result == Lane::SendResult::kPending) ++frames_in_lane;
    return result != Lane::SendResult::kBusy;
  }
  // Takes its buffers back from the lane. Returns whether its frames had all left.
  bool Reclaim() {
    return std::exchange(frames_in_lane, 0) == 0 || channel.session().Reclaim(*this);
  }

  OperationInfo Describe() const override;
  void OnSent() override;
  void Interrupt(Code why) override;
  void Recycle() override { context().pool.Delete(*this); }

  Sender& sender;
  Channel& channel;
  Stage stage = Stage::kWaiting;
  bool may_register = true;
  bool may_serve = true;
  std::uint32_t frames_in_lane = 0;
  MessageHeader header;
  PooledArray<std::byte> descriptor;
  BufferList<Bytes> pieces;  // The descriptor, then the data.
  Gather unsent;             // While streaming.
  std::uint64_t offset = 0;  // Of `unsent`, in the data.
  IntrusiveList<OpenWindow, OpenWindow> windows;
  PendingAccess* notifies = nullptr;  // The one-sided operation whose notification this is.
  BacklogEntry* backlog_entry = nullptr;
  std::unique_ptr<GpuSend> gpu;  // Until it completes.
};

}  // namespace towline::core
