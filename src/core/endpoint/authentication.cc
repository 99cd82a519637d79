#include "core/endpoint/authentication.h"

#include <algorithm>

#include "core/base/random.h"
#include "core/base/wire.h"
#include "core/session/frame_io.h"

namespace towline::core {
namespace {

constexpr std::size_t kNonceBytes = 16;

void PutNonce(WireWriter& out) {
  out.Put(DrawRandom());
  out.Put(DrawRandom());
}

Key KnockTag(const Key& key, Bytes body) { return Mac(key, "towline knock", {body}); }

Key LaneKey(const Key& key, const Key& secret, Bytes knock_frame, Bytes challenge_body) {
  return Mac(Mac(secret, "towline keys", {key}), "towline lane", {knock_frame, challenge_body});
}

Key ChallengeProof(const Key& lane_key, Bytes header) {
  return Mac(lane_key, "towline challenge", {header});
}

// The first of the dialer's secrets that is one of ours.
struct CommonSecret {
  std::uint8_t index = 0;
  Key key{};
};

std::variant<CommonSecret, Refusal> FindCommonSecret(Bytes tags, Bytes body,
                                                     std::span<const Key> ours) {
  if (tags.empty() && ours.empty()) return CommonSecret();
  if (tags.empty()) return Refusal::kHasSecret;
  if (ours.empty()) return Refusal::kHasNoSecret;
  for (std::uint8_t index = 0; !tags.empty(); ++index, tags = tags.subspan(sizeof(Key))) {
    for (const Key& secret : ours) {
      if (Matches(KnockTag(secret, body), tags.first(sizeof(Key))))
        return CommonSecret{index, secret};
    }
  }
  return Refusal::kWrongSecret;
}

}  // namespace

Credentials Credentials::Of(Runtime& runtime, const Addressee& addressee, const Key& key) {
  const std::span<const Key> secrets =
      addressee.is_join() ? std::span<const Key>() : runtime.secrets();
  return {addressee, key, {secrets.begin(), secrets.end()}, runtime.settings.wants_encryption()};
}

std::vector<std::byte> MakeKnock(const Credentials& credentials) {
  WireWriter out;
  out.Put(credentials.addressee.worker);
  out.Put(credentials.addressee.endpoint);
  PutNonce(out);
  out.Put<std::uint8_t>(credentials.wants_encryption ? 1 : 0);
  out.Put(static_cast<std::uint8_t>(credentials.secrets.size()));
  const std::size_t body = out.bytes().size();
  out.PutBytes(KnockTag(credentials.key, out.bytes()));
  for (const Key& secret : credentials.secrets) {
    out.PutBytes(KnockTag(secret, out.bytes().first(body)));
  }
  return std::move(out).Finish();
}

std::variant<Challenge, Refusal> AnswerKnock(Bytes knock, Bytes frame, Gatekeeper& gatekeeper,
                                             bool can_encrypt) {
  WireReader in(knock);
  const Addressee addressee{in.Get<WorkerId>(), in.Get<std::uint64_t>()};
  const auto nonce = in.Get<std::uint64_t>();
  in.GetBytes(kNonceBytes - sizeof nonce);
  const bool wants_encryption = in.Get<std::uint8_t>() != 0;
  const std::size_t secrets = in.Get<std::uint8_t>();
  const Bytes body = knock.first(knock.size() - in.rest().size());
  const Bytes key_tag = in.GetBytes(sizeof(Key));
  const Bytes secret_tags = in.GetBytes(secrets * sizeof(Key));
  if (!in.ok() || secrets > Keyring::kMaxSecrets) return Refusal::kWrongWorker;

  const std::variant<Key, Refusal> key = gatekeeper.KeyFor(addressee);
  if (const auto* refusal = std::get_if<Refusal>(&key)) return *refusal;
  if (!Matches(KnockTag(std::get<Key>(key), body), key_tag)) return Refusal::kWrongWorker;
  const std::variant<CommonSecret, Refusal> common =
      addressee.is_join() ? CommonSecret()
                          : FindCommonSecret(secret_tags, body, gatekeeper.secrets());
  if (const auto* refusal = std::get_if<Refusal>(&common)) return *refusal;
  const auto& [index, secret] = std::get<CommonSecret>(common);
  // Anybody could have made a knock with no key at all, or sent a recorded one.
  if ((addressee.worker == WorkerId::kNone && secrets == 0) || !gatekeeper.IsFresh(nonce)) {
    return Refusal::kWrongWorker;
  }
  const bool encrypts = can_encrypt && (wants_encryption || gatekeeper.wants_encryption());

  WireWriter out;
  PutNonce(out);
  out.Put(index);
  out.Put<std::uint8_t>(encrypts ? 1 : 0);
  const Key lane_key = LaneKey(std::get<Key>(key), secret, frame, out.bytes());
  out.PutBytes(
      ChallengeProof(lane_key, EncodedHeader(Hello{.type = FrameType::kChallenge}).bytes()));
  return Challenge{addressee,
                   {lane_key, encrypts},
                   std::move(out).Finish(),
                   secrets == 0 ? std::nullopt : std::optional(secret)};
}

std::optional<Agreement> CheckChallenge(Bytes header, Bytes payload, Bytes frame,
                                        const Credentials& credentials, bool can_encrypt) {
  WireReader in(payload);
  in.GetBytes(kNonceBytes);
  const std::size_t index = in.Get<std::uint8_t>();
  const bool encrypts = in.Get<std::uint8_t>() != 0;
  const Bytes body = payload.first(payload.size() - in.rest().size());
  const std::vector<Key>& secrets = credentials.secrets;
  if (!in.ok() || index >= std::max<std::size_t>(secrets.size(), 1)) return std::nullopt;
  const Key lane_key =
      LaneKey(credentials.key, secrets.empty() ? Key() : secrets[index], frame, body);
  const bool suits = encrypts ? can_encrypt : !(can_encrypt && credentials.wants_encryption);
  if (!Matches(ChallengeProof(lane_key, header), in.rest()) || !suits) return std::nullopt;
  return Agreement{lane_key, encrypts};
}

}  // namespace towline::core
