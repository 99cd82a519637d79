// How the two ends of a lane prove to each other that they have the same keys, and send none of
// them. This is the usual mutual challenge and response, with HMAC-SHA-256.
//
//   Dialer:    knock       Its addressee and a nonce, with a tag for each key that it has.
//   Acceptor:  challenge   Its own nonce, and a proof over both frames.
//   Dialer:    hello       With a proof. So has the answer.
//
// Every proof is under a lane key, which comes from the addressee's key, the secret and both
// nonces. A knock could be a recording, so its tags prove nothing. They only let the acceptor name
// a mismatch, and show a stranger nothing to guess the secret from.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/base/runtime.h"
#include "core/endpoint/hello.h"

namespace towline::core {

// Whom a dialer wants, which says what key it must have.
struct Addressee {
  bool is_join() const { return endpoint != 0; }

  // None for a listener, which takes no key. Otherwise the key is that of the worker's Ticket,
  WorkerId worker = WorkerId::kNone;
  // or that of the session of this endpoint of the worker's.
  std::uint64_t endpoint = 0;
};

// What a dialer has.
struct Credentials {
  static Credentials Of(Runtime& runtime, const Addressee& addressee = {}, const Key& key = {});

  bool has_any_to_prove() const { return addressee.worker != WorkerId::kNone || !secrets.empty(); }

  Addressee addressee{};
  Key key{};
  // None for a join. Its key stems from the secret of its first lane, which may since have changed.
  std::vector<Key> secrets{};
  bool wants_encryption = false;
};

// What an acceptor has.
class Gatekeeper {
 public:
  virtual std::variant<Key, Refusal> KeyFor(const Addressee& addressee) = 0;
  virtual std::span<const Key> secrets() = 0;
  virtual bool wants_encryption() const = 0;
  // Whether no recent knock has had it. So a recorded one gets no memory for TLS, and no patience.
  virtual bool IsFresh(std::uint64_t nonce) = 0;

 protected:
  ~Gatekeeper() = default;
};

// What the two ends have agreed on.
struct Agreement {
  Key lane_key{};
  bool encrypts = false;
};

// For Hello::knock.
std::vector<std::byte> MakeKnock(const Credentials& credentials);

struct Challenge {
  Addressee addressee;
  Agreement agreement;
  std::vector<std::byte> payload;
  std::optional<Key> secret{};  // The one that the two sides have in common, if they have any.
};
// `frame` is the whole of the hello that has the knock, here and below.
std::variant<Challenge, Refusal> AnswerKnock(Bytes knock, Bytes frame, Gatekeeper& gatekeeper,
                                             bool can_encrypt);

// Nothing unless the challenge proves the credentials' keys, and encrypts if they want that.
std::optional<Agreement> CheckChallenge(Bytes header, Bytes payload, Bytes frame,
                                        const Credentials& credentials, bool can_encrypt);

}  // namespace towline::core
