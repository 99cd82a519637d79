#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/endpoint/authentication.h"
#include "core/endpoint/hello.h"
#include "core/session/frame_io.h"

namespace towline::core {

// One side's state in the handshake of one lane. It does no I/O.
//
//   Dialer:     kConnecting -> [kAwaitingChallenge -> [kEncrypting] ->] kAwaitingHello -> kDone
//   Acceptor:   kAwaitingHello -> [kChallenging ->] kAnswering -> kDone
//
// The parts in brackets are for a dialer that has something to prove. Neither the hello nor its
// private data leaves before the acceptor has proved itself.
class Handshake {
 public:
  enum class State : std::uint8_t {
    kConnecting,
    kAwaitingChallenge,
    kEncrypting,
    kAwaitingHello,  // Or for a dialer, the answer to its own.
    kChallenging,
    kAnswering,
    kDone,
  };

  // As those of Lane.
  struct Traits {
    bool can_fail = true;
    bool can_encrypt = false;
  };

  struct Outgoing {
    EncodedHeader header;
    std::vector<std::byte> payload;
  };

  // What to do after a frame, in this order.
  struct Step {
    std::optional<Outgoing> send{};
    std::optional<Key> encrypt{};  // A dialer calls TakeHello once that is done.
    Status failure{};
    // Proved, if anything is. One that is not compatible() has only its type and version set.
    std::optional<Hello> hello{};
  };

  Handshake(Credentials credentials, Traits traits)
      : credentials_(std::move(credentials)), traits_(traits), state_(State::kConnecting) {}
  Handshake(Gatekeeper& gatekeeper, Traits traits)
      : gatekeeper_(&gatekeeper), traits_(traits), state_(State::kAwaitingHello) {}

  State state() const { return state_; }
  bool is_dialer() const { return gatekeeper_ == nullptr; }
  // Whose key the dialer has proved, once its hello has come.
  const Addressee& addressee() const { return credentials_.addressee; }
  // Whether both sides have proved their keys in the frames that follow the challenge.
  bool proves() const { return lane_key_.has_value(); }
  // After a welcome. Nothing if the endpoint can have no session.
  const std::optional<Key>& session_key() const { return session_key_; }

  // Takes this side's hello or answer, and returns what to send now.
  Outgoing Send(Hello hello);
  Outgoing TakeHello();

  // For an acceptor in kAnswering. Returns why that one would not have let the dialer in, if so.
  [[nodiscard]] std::optional<Refusal> HandTo(Gatekeeper& gatekeeper);

  // Returns where the payload goes, or nothing if the frame is malformed or untimely.
  std::optional<MutableBytes> OnFrame(Bytes header, std::size_t payload_size);
  Step OnPayloadEnd();

 private:
  Outgoing Seal(Hello hello);
  Key Proof(bool dialers, Bytes header, Bytes payload) const;
  void AgreeOnSession(const Key& peers_share);
  Step OnChallenge(Bytes header, Bytes payload);
  Step OnKnock(const Hello& hello, Bytes frame);
  Step OnHello(Hello hello);
  Step Refuse(Refusal refusal);

  Gatekeeper* gatekeeper_ = nullptr;
  Credentials credentials_;  // An acceptor has the addressee and the secret in common.
  const Traits traits_;
  State state_;
  Hello incoming_;
  std::vector<std::byte> frame_;  // The incoming one: its header, then its payload.
  std::vector<std::byte> knock_;  // The dialer's frame, likewise.
  Hello held_;                    // The dialer's, until the challenge.
  std::optional<Key> lane_key_;
  std::optional<KeyShare> share_;
  std::optional<Key> peers_share_;
  std::optional<Key> session_key_;
};

// Code::kAuthentication for a refusal that is about the secret, and otherwise OK.
Status SecretMismatch(Refusal refusal, bool as_dialer);

}  // namespace towline::core
