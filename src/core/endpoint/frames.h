// The frames of an open endpoint. docs/wire-format.md describes them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/base/wire.h"
#include "core/session/frame_io.h"
#include "towline/types.h"

namespace towline::core {

// The first byte of every header.
enum class FrameType : std::uint8_t {
  // Handshake.
  kHello = 1,
  kWelcome = 2,
  kRefusal = 3,
  // From the sender of a message.
  kMessage = 4,   // An eager message, or the RTS (ready to send) of a rendezvous.
  kChunk = 5,     // Bytes of rendezvous `id`, from offset `value`.
  kWithdraw = 6,  // Message `id` is cancelled. `detail` is set if its Request was dropped.
  kFlush = 7,     // Answer with kFlushed when you hold all that came before this.
  // From its receiver.
  kClearToSend = 8,  // Send `value` bytes of rendezvous `id`. `detail` has ClearFlags.
  kDecline = 9,      // Message `id` will not be received; `detail` is a DeclineReason.
  kReceived = 10,    // Rendezvous or synchronous message `id` has been received.
  kFlushed = 11,     // Answers every flush up to `id`.
  // Flow control: see credits.h.
  kCreditGrant = 12,    // Of `value`, in answer to request `id` or 0. `detail`: no more for now.
  kCreditRequest = 13,  // Number `detail`: the next message needs `id`, and would like `value`.
  kCreditReturn = 14,   // Gives back `value`, unused.
  kCreditDenied = 15,   // The receiver is closing and full, so no credit will come.
  // Ending: see close_handshake.h.
  kEnd = 16,     // No more messages follow. `detail` has EndFlags.
  kEndAck = 17,  // I hold or have declined all your messages.
  kFin = 18,     // All my sends have completed, and I am closing.
  kAbort = 19,   // Its payload, if any, says what fault we met.
  // Rendezvous by read windows, and one-sided operations in software: see access_frames.h.
  kReadWindow = 20,
  kReadDone = 21,  // I have read the window of message `id` at offset `value`. `detail`: I failed.
  kAccessRequest = 22,
  kAccessResponse = 23,
  // After a receive has been cancelled, or a window could not be read.
  kPause = 24,   // Stop sending the data of rendezvous `id`, and wait for another kClearToSend.
  kPaused = 25,  // No more of that data follows.
  // From a receiver that has no room for the sender's next message: see protocol/lookahead.h.
  kQuery = 26,    // Number `detail`: send an RTS for your first match of tag `id` and mask `value`.
  kHandler = 27,  // Handler `id` is set, or if `detail` is 0, no longer.
  kPermit = 28,   // Send your first active message that has a handler, without credit.
  kRecall = 29,   // Take back RTS `id`, if its turn has not come.
  kForget = 30,   // Forget my queries, handlers and permit.
  // From that sender.
  kNoMatch = 31,    // Nothing matches query `detail` yet. It stands until something does.
  kInTurn = 32,     // This is the place of RTS `id`, which came out of turn. It costs credit.
  kForgotten = 33,  // Answers kForget.
  // About the session's paths: see path_manager.h.
  kContacts = 34,  // Its payload says where I accept further lanes. Later ones add to it.
  kRetire = 35,    // Number `id`: I have closed my end of path `value`, so close yours.
  kRetired = 36,   // Answers every kRetire up to `id`.
  // Handshake: see authentication.h.
  kChallenge = 37,
  // As kChunk, for `detail` bytes in GPU memory. Its payload is their IpcReference.
  kReference = 38,
};

struct ClearFlags {
  static constexpr std::uint32_t kNoWindows = 1;
  static constexpr std::uint32_t kTakesReferences = 2;
  static constexpr std::uint32_t kNoServedWindows = 4;  // See Lane::ReadServerFor.
};

struct EndFlags {
  static constexpr std::uint32_t kClosing = 1;  // The sender has called Close.
  static constexpr std::uint32_t kGap = 2;      // It has lost an operation by dropping its Request.
};

// Between two kForget frames, at most this many filters are queried and handlers named.
inline constexpr std::uint32_t kMaxQueries = 1 << 20;

enum class DeclineReason : std::uint32_t { kDeclined = 0, kClosing = 1, kTruncated = 2 };

// The header of most frames. Only kChunk, kReference, kAccessResponse, kAbort and kContacts have a
// payload.
struct Control {
  static constexpr std::size_t encoded_size() { return 24; }
  void EncodeTo(std::byte* to) const {
    StoreAll(to, type, std::uint8_t{0}, std::uint16_t{0}, detail, id, value);
  }
  static std::optional<Control> Decode(Bytes header) {
    if (header.size() != encoded_size()) return std::nullopt;
    return Control{.type = Load<FrameType>(header.data()),
                   .detail = Load<std::uint32_t>(&header[4]),
                   .id = Load<std::uint64_t>(&header[8]),
                   .value = Load<std::uint64_t>(&header[16])};
  }

  FrameType type{};
  std::uint32_t detail = 0;
  std::uint64_t id = 0;
  std::uint64_t value = 0;
};

// Announces a message. Its payload is an active message's descriptor (the segments' sizes, then the
// user's header), followed by the data unless it is the RTS of a rendezvous.
struct MessageHeader {
  static constexpr std::uint8_t kActive = 1;
  static constexpr std::uint8_t kSynchronous = 2;
  static constexpr std::uint8_t kReadyToSend = 4;  // A rendezvous: the data waits for kClearToSend.
  // With kSynchronous: answer as soon as the message is held (SendMode::kConfirmed).
  static constexpr std::uint8_t kHoldingSuffices = 8;
  // It answers a kQuery or kPermit, has passed messages that wait for credit, and costs none.
  static constexpr std::uint8_t kOutOfTurn = 16;

  bool active() const { return (flags & kActive) != 0; }
  bool synchronous() const { return (flags & kSynchronous) != 0; }
  bool rendezvous() const { return (flags & kReadyToSend) != 0; }
  bool out_of_turn() const { return (flags & kOutOfTurn) != 0; }
  bool answered_on_arrival() const {
    return synchronous() && !rendezvous() && (flags & kHoldingSuffices) != 0;
  }
  bool awaits_answer() const { return synchronous() || rendezvous(); }

  std::size_t sizes_bytes() const { return std::size_t{segments} * sizeof(std::uint64_t); }
  std::size_t descriptor_bytes() const { return sizes_bytes() + header_bytes; }
  std::size_t payload_bytes() const { return descriptor_bytes() + (rendezvous() ? 0 : length); }

  // Eager messages that need no answer have no id, and so a shorter header.
  std::size_t encoded_size() const {
    if (flags == 0) return 16;
    if (flags == kActive) return 24;
    return out_of_turn() ? 44 : 40;
  }
  [[gnu::always_inline]] void EncodeTo(std::byte* to) const {
    // As one word: the peer may be polling this cache line, so the fewer stores the better.
    const std::uint64_t first = (std::uint64_t{immediate} << 32) | (std::uint64_t{flags} << 8) |
                                static_cast<std::uint8_t>(FrameType::kMessage);
    StoreAll(to, first, tag);
    if (flags == 0) return;
    if (flags == kActive) return StoreAll(to + 16, segments, header_bytes);
    StoreAll(to + 16, id, length, segments, header_bytes);
    if (out_of_turn()) Store(to + 40, query);
  }

  // Whether it is the header of a message with no flags.
  static bool IsPlain(Bytes header) {
    return header.size() == 16 &&
           Load<std::uint16_t>(header.data()) == static_cast<std::uint16_t>(FrameType::kMessage);
  }
  // The same for one whose only flag is kActive.
  static bool IsPlainActive(Bytes header) {
    return header.size() == 24 &&
           Load<std::uint16_t>(header.data()) ==
               (static_cast<std::uint16_t>(FrameType::kMessage) | kActive << 8);
  }
  // The part that every message has.
  static MessageHeader DecodePlain(Bytes header, std::size_t payload_size) {
    return {.immediate = Load<std::uint32_t>(&header[4]),
            .tag = Load<Tag>(&header[8]),
            .length = payload_size};
  }

  // Succeeds only if the header keeps the limits and agrees with the size of its payload.
  static std::optional<MessageHeader> Decode(Bytes header, std::size_t payload_size) {
    if (header.size() < 16) return std::nullopt;
    return Decode(Load<std::uint8_t>(&header[1]), header, payload_size);
  }
  [[gnu::always_inline]] static std::optional<MessageHeader> Decode(std::uint8_t flags,
                                                                    Bytes header,
                                                                    std::size_t payload_size) {
    MessageHeader message = DecodePlain(header, payload_size);
    message.flags = flags;
    if (message.flags >= 2 * kOutOfTurn || header.size() != message.encoded_size()) {
      return std::nullopt;
    }
    if (message.flags == 0) return message;

    if (message.flags == kActive) {
      message.segments = Load<std::uint32_t>(&header[16]);
      message.header_bytes = Load<std::uint32_t>(&header[20]);
      message.length -= message.descriptor_bytes();  // If that wraps, it fails below.
    } else {
      message.id = Load<std::uint64_t>(&header[16]);
      message.length = Load<std::uint64_t>(&header[24]);
      message.segments = Load<std::uint32_t>(&header[32]);
      message.header_bytes = Load<std::uint32_t>(&header[36]);
      if (message.out_of_turn()) message.query = Load<std::uint32_t>(&header[40]);
    }
    const bool descriptor_ok = message.active() ? message.segments <= kMaxSegments &&
                                                      message.header_bytes <= kMaxHeaderBytes &&
                                                      message.tag <= UINT32_MAX
                                                : message.descriptor_bytes() == 0;
    const bool length_ok = message.rendezvous() || message.length <= payload_size;
    if (!descriptor_ok || !length_ok || message.payload_bytes() != payload_size) {
      return std::nullopt;
    }
    return message;
  }

  std::uint8_t flags = 0;
  std::uint32_t immediate = 0;
  Tag tag = 0;
  std::uint64_t id = 0;  // Counts up on each endpoint, so a late frame cannot name a newer send.
  std::uint64_t length = 0;
  std::uint32_t segments = 0;
  std::uint32_t header_bytes = 0;
  std::uint32_t query = 0;  // The one that a tagged message out of turn answers.
};

// The credit that a kMessage frame takes: the memory in which a receiver would hold it.
inline constexpr std::uint64_t kMessageOverhead = 256;
constexpr std::uint64_t CreditCost(std::size_t payload_bytes) {
  if (payload_bytes - 1 < 64) [[likely]] {
    return kMessageOverhead + 64;
  }
  return kMessageOverhead + (payload_bytes == 0 ? 0 : std::bit_ceil(payload_bytes));
}
inline constexpr std::uint64_t kMaxRtsCost =
    CreditCost((kMaxSegments * sizeof(std::uint64_t)) + kMaxHeaderBytes);

// Where credit sends its frames: the Channel, or a test.
class ControlSink {
 public:
  virtual void SendControl(const Control& control) = 0;

 protected:
  ~ControlSink() = default;
};

}  // namespace towline::core
