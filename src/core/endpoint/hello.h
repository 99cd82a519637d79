// The frames of the handshake: a hello, answered by a welcome or a refusal.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/crypto.h"
#include "core/endpoint/frames.h"
#include "core/lane/transport.h"
#include "towline/types.h"

namespace towline::core {

std::string FormatWorkerId(WorkerId id);

// Equal for two processes exactly when they share a loopback interface.
enum class HostId : std::uint64_t {};

inline constexpr std::size_t kMaxContacts = 32;
// A count, then each contact. GetContacts returns nothing if they are malformed or too many.
void PutContacts(WireWriter& out, std::span<const Contact> contacts);
std::vector<Contact> GetContacts(WireReader& in);

// Peers of one major version can talk.
struct ProtocolVersion {
  std::uint16_t major;
  std::uint16_t minor;
};
inline constexpr ProtocolVersion kProtocolVersion{2, 0};

// The part of a worker address that a dialer must prove that it has, to be let in (G9).
struct Ticket {
  bool operator==(const Ticket&) const = default;

  Key key() const;

  WorkerId worker = WorkerId::kNone;
  std::array<std::uint64_t, 2> token{};
};

// What a listener gives to the dialers that it moves to a better transport. Those transports can be
// reached from anywhere, so only this shows that a dialer first came to the address where the
// listener was told to listen (G9).
struct Referral {
  // In constant time, so that a dialer cannot learn it piece by piece.
  bool operator==(const Referral& other) const {
    return ((token[0] ^ other.token[0]) | (token[1] ^ other.token[1])) == 0;
  }

  std::array<std::uint64_t, 2> token{};
};

enum class Refusal : std::uint8_t {
  kRejected = 0,     // By the application.
  kWrongWorker = 1,  // The token or referral is missing, unexpected or not ours.
  kTryAgain = 2,     // Too many connections wait, or this pair has a connection already.
  kVersion = 3,
  kMove = 4,         // Dial these contacts instead.
  kNoTransport = 5,  // We may use none of the same transports.
  kPeerLimit = 6,    // This transport has too many peers. Only in answer to a divertible hello.
  // To a join, from the right worker.
  kNoSession = 7,  // That endpoint has ended.
  kClosed = 8,     // It has ended with the last step of a close, and so had all your messages.
  // The two sides share no secret.
  kWrongSecret = 9,
  kHasSecret = 10,    // And the dialer has none.
  kHasNoSecret = 11,  // And the dialer has one.
};

inline constexpr int kMaxMoves = 8;

// Any of those three frames. They share one layout, and a challenge has the same header.
struct Hello {
  static constexpr std::size_t kMaxPayload = 2 * kMaxPrivateDataBytes;

  bool compatible() const { return version.major == kProtocolVersion.major; }

  static constexpr std::size_t encoded_size() { return 8; }  // Of the header.
  void EncodeTo(std::byte* to) const;
  std::vector<std::byte> EncodePayload() const;

  // The header is the same in every version; only a compatible one's payload can be read.
  static std::optional<Hello> DecodeHeader(Bytes header);
  [[nodiscard]] bool DecodePayload(Bytes payload);

  FrameType type{};
  ProtocolVersion version = kProtocolVersion;
  std::uint64_t features = 0;  // None is defined yet; unknown bits are ignored.
  WorkerId worker = WorkerId::kNone;
  std::uint64_t incarnation = 0;  // The sender's endpoint id, which only grows.
  std::uint64_t credit = 0;
  HostId host{};
  std::vector<std::byte> knock{};  // If a hello has one, it has nothing else: see authentication.h.
  Refusal refusal{};
  std::vector<std::byte> data{};  // A hello's private data, or a rejection's reason.
  // A hello: the transports that its sender could move to.
  std::vector<TransportId> transports{};
  std::vector<Contact> contacts{};  // Where to move, best first.
  // A hello: its sender could use a Scope::kManyPeers transport. A join: it is only for a rail.
  bool divertible = false;
  // A hello: an incarnation of the receiver that an earlier endpoint has been opened with.
  std::uint64_t answered = 0;
  std::optional<Referral> referral{};  // A listener's order to move, and the hellos that follow it.
  std::uint8_t moves = 0;              // A hello: how often its sender has been moved or handed on.
  std::uint64_t path = 0;              // A join: the PathId for the lane.
  // The sender's end of the lane, as DeviceKey::port.
  std::uint8_t port = 0;
  // Where nothing is proved: the sender's KeyShare, for the key of their session. Unless both sides
  // send one, they have none.
  std::optional<Key> share{};
};

}  // namespace towline::core
