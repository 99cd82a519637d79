#include "core/endpoint/handshake.h"

#include <algorithm>
#include <utility>

namespace towline::core {
namespace {

constexpr std::size_t kHeaderBytes = Hello::encoded_size();

Handshake::Step NotTowline() {
  return {.failure = {Code::kProtocol, "the other side does not speak Towline"}};
}

Handshake::Step Unproved() {
  return {.failure = {Code::kAuthentication,
                      "the other side's proof is wrong: its handshake was recorded or altered"}};
}

// An acceptor that cannot find the dialer's keys cannot prove these.
bool MayComeUnproved(const Hello& answer) {
  using enum Refusal;
  return answer.type == FrameType::kRefusal &&
         (answer.refusal == kWrongWorker || answer.refusal == kNoSession ||
          answer.refusal == kVersion || !SecretMismatch(answer.refusal, /*as_dialer=*/true).ok());
}

}  // namespace

Status SecretMismatch(Refusal refusal, bool as_dialer) {
  if (refusal == Refusal::kWrongSecret) {
    return {Code::kAuthentication, "the two sides have different secrets (TOWLINE_SECRET)"};
  }
  if (refusal != Refusal::kHasSecret && refusal != Refusal::kHasNoSecret) return {};
  return {Code::kAuthentication, (refusal == Refusal::kHasSecret) == as_dialer
                                     ? "the peer has a secret (TOWLINE_SECRET), and we have none"
                                     : "we have a secret (TOWLINE_SECRET), and the peer has none"};
}

Handshake::Outgoing Handshake::Send(Hello hello) {
  if (!is_dialer() || !credentials_.has_any_to_prove()) return Seal(std::move(hello));
  const Hello knock{
      .type = FrameType::kHello, .version = hello.version, .knock = MakeKnock(credentials_)};
  held_ = std::move(hello);
  state_ = State::kAwaitingChallenge;
  Outgoing frame{EncodedHeader(knock), knock.EncodePayload()};
  knock_.assign(frame.header.bytes().begin(), frame.header.bytes().end());
  knock_.insert(knock_.end(), frame.payload.begin(), frame.payload.end());
  return frame;
}

std::optional<Refusal> Handshake::HandTo(Gatekeeper& gatekeeper) {
  gatekeeper_ = &gatekeeper;
  const std::span<const Key> accepted = gatekeeper.secrets();
  const std::vector<Key>& proved = credentials_.secrets;
  if (proved.empty() != accepted.empty())
    return proved.empty() ? Refusal::kHasSecret : Refusal::kHasNoSecret;
  if (proved.empty() || std::ranges::count(accepted, proved[0]) != 0) return std::nullopt;
  return Refusal::kWrongSecret;
}

Handshake::Outgoing Handshake::TakeHello() { return Seal(std::exchange(held_, {})); }

Handshake::Outgoing Handshake::Seal(Hello hello) {
  state_ = is_dialer() ? State::kAwaitingHello : State::kDone;
  // With no key in common, only this keeps whoever listens in from joining the session.
  const bool shares = is_dialer() || (peers_share_ && hello.type == FrameType::kWelcome);
  if (!proves() && traits_.can_fail && shares) {
    hello.share = share_.emplace().public_part();
    if (peers_share_) AgreeOnSession(*peers_share_);
  }
  Outgoing frame{EncodedHeader(hello), hello.EncodePayload()};
  if (proves()) {
    const Key proof = Proof(is_dialer(), frame.header.bytes(), frame.payload);
    frame.payload.insert(frame.payload.end(), proof.begin(), proof.end());
  }
  return frame;
}

Key Handshake::Proof(bool dialers, Bytes header, Bytes payload) const {
  return Mac(lane_key_.value_or(Key()), dialers ? "towline hello" : "towline answer",
             {header, payload});
}

void Handshake::AgreeOnSession(const Key& peers_share) {
  const std::optional<Key> shared = share_ ? share_->AgreeWith(peers_share) : std::nullopt;
  if (!share_ || !shared) return;
  const auto [dialers, acceptors] = is_dialer() ? std::pair(share_->public_part(), peers_share)
                                                : std::pair(peers_share, share_->public_part());
  session_key_ = Mac(*shared, "towline session", {dialers, acceptors});
}

std::optional<MutableBytes> Handshake::OnFrame(Bytes header, std::size_t payload_size) {
  std::optional<Hello> hello = Hello::DecodeHeader(header);
  const bool in_turn = state_ == State::kAwaitingChallenge || state_ == State::kAwaitingHello ||
                       state_ == State::kChallenging;
  if (!in_turn || !hello) return std::nullopt;
  incoming_ = *std::move(hello);
  // Another version's payload is skipped, so that both sides can still name the versions.
  if (!incoming_.compatible()) return MutableBytes();
  if (header.size() != kHeaderBytes || payload_size > Hello::kMaxPayload) return std::nullopt;
  frame_.resize(kHeaderBytes + payload_size);
  std::ranges::copy(header, frame_.begin());
  return std::span(frame_).subspan(kHeaderBytes);
}

Handshake::Step Handshake::OnPayloadEnd() {
  Hello hello = std::exchange(incoming_, {});
  const std::vector<std::byte> frame = std::exchange(frame_, {});
  if (!hello.compatible()) {
    if (proves()) return Unproved();
    state_ = is_dialer() ? State::kDone : State::kAnswering;
    return {.hello = std::move(hello)};
  }
  const Bytes header = Bytes(frame).first(kHeaderBytes);
  Bytes payload = Bytes(frame).subspan(kHeaderBytes);
  if (hello.type == FrameType::kChallenge) {
    return state_ == State::kAwaitingChallenge ? OnChallenge(header, payload) : NotTowline();
  }
  if (proves()) {
    const Bytes proof = payload.last(std::min(payload.size(), sizeof(Key)));
    payload = payload.first(payload.size() - proof.size());
    if (!Matches(Proof(!is_dialer(), header, payload), proof)) return Unproved();
  }
  if (!hello.DecodePayload(payload)) return NotTowline();
  return hello.knock.empty() ? OnHello(std::move(hello)) : OnKnock(hello, frame);
}

Handshake::Step Handshake::OnKnock(const Hello& hello, Bytes frame) {
  if (is_dialer() || proves() || hello.type != FrameType::kHello) return NotTowline();
  auto answer = AnswerKnock(hello.knock, frame, *gatekeeper_, traits_.can_encrypt);
  if (const auto* refusal = std::get_if<Refusal>(&answer)) return Refuse(*refusal);
  auto& [addressee, agreement, payload, secret] = std::get<Challenge>(answer);
  credentials_.addressee = addressee;
  if (secret) credentials_.secrets = {*secret};
  lane_key_ = agreement.lane_key;
  state_ = State::kChallenging;
  Step step{.send =
                Outgoing{EncodedHeader(Hello{.type = FrameType::kChallenge}), std::move(payload)}};
  if (agreement.encrypts) step.encrypt = Mac(agreement.lane_key, "towline tls");
  return step;
}

Handshake::Step Handshake::OnChallenge(Bytes header, Bytes payload) {
  const std::optional<Agreement> agreement =
      CheckChallenge(header, payload, knock_, credentials_, traits_.can_encrypt);
  if (!agreement) return Unproved();
  lane_key_ = agreement->lane_key;
  if (!agreement->encrypts) return {.send = TakeHello()};
  state_ = State::kEncrypting;
  return {.encrypt = Mac(agreement->lane_key, "towline tls")};
}

Handshake::Step Handshake::OnHello(Hello hello) {
  if (state_ == State::kAwaitingChallenge && !MayComeUnproved(hello)) return Unproved();
  if (!is_dialer() && !proves() && hello.type == FrameType::kHello &&
      !gatekeeper_->secrets().empty()) {
    return Refuse(Refusal::kHasSecret);
  }
  state_ = is_dialer() ? State::kDone : State::kAnswering;
  if (lane_key_) {
    if (traits_.can_fail) session_key_ = Mac(*lane_key_, "towline session");
  } else if (is_dialer()) {
    if (hello.share) AgreeOnSession(*hello.share);
  } else {
    peers_share_ = hello.share;
  }
  return {.hello = std::move(hello)};
}

Handshake::Step Handshake::Refuse(Refusal refusal) {
  Status why = SecretMismatch(refusal, /*as_dialer=*/false);
  if (why.ok()) {
    why = {Code::kRefused, refusal == Refusal::kNoSession
                               ? "the endpoint that it would join has ended"
                               : "it lacks the token of this worker, or the key of that session"};
  }
  return {.send = Seal({.type = FrameType::kRefusal, .refusal = refusal}), .failure = why};
}

}  // namespace towline::core
