#include "core/worker/accept_queue.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace towline::core {

std::variant<Key, Refusal> AcceptContext::KeyFor(const Addressee& addressee) {
  if (addressee.worker == WorkerId::kNone && !addressee.is_join()) return Key();
  return owner.KeyFor(addressee);
}

bool AcceptContext::IsFresh(std::uint64_t nonce) {
  constexpr std::size_t kRememberedNonces = 4096;
  auto& [latest, earlier] = nonces;
  if (latest.size() == kRememberedNonces) earlier = std::exchange(latest, {});
  return !earlier.contains(nonce) && latest.insert(nonce).second;
}

void AcceptContext::CountStranger(std::string_view peer_name, std::string_view why) {
  ++strangers_dropped;
  context.log(LogLevel::kInfo, "op=accept dropped %s: %s", peer_name, why);
}

// The dialer cannot learn that we lack descriptors, so the first time is worth a warning.
void AcceptContext::LogFailure(std::string_view peer_name, const Status& cause) {
  const bool shortage = cause.system_error() == EMFILE || cause.system_error() == ENFILE;
  const bool mismatch = cause.code() == Code::kAuthentication;
  secret_mismatches += mismatch ? 1 : 0;
  const bool in_tls = cause.system_error() == EBADMSG;
  const bool warn = mismatch || in_tls ? mismatch_warnings.Admit(context.clock->Now())
                                       : shortage && !std::exchange(warned_of_descriptors, true);
  context.log(warn ? LogLevel::kWarning : LogLevel::kInfo, "op=accept dropped %s: %s", peer_name,
              cause.ToString());
}

IncomingConnection::IncomingConnection(AcceptContext& shared, AcceptQueue& queue,
                                       std::uint64_t serial, const Transport& transport,
                                       LanePtr lane)
    : shared_(shared),
      queue_(&queue),
      serial_(serial),
      transport_(transport),
      peer_name_(lane->peer_name()),
      silence_(shared.context.timers, *shared.context.clock, [this] { OnSilence(); }) {
  half_open_.emplace(std::move(lane), shared, static_cast<Observer&>(*this));
  silence_.Start(std::min(kHelloGrace, shared.context.settings.connect_timeout));
  shared.connections.PushBack(*this);
}

IncomingConnection::IncomingConnection(AcceptContext& shared, const Transport& transport,
                                       LanePtr lane, Handshake handshake, Hello hello)
    : shared_(shared),
      queue_(nullptr),
      serial_(0),
      transport_(transport),
      peer_name_(lane->peer_name()),
      silence_(shared.context.timers, *shared.context.clock, nullptr),
      hello_(std::move(hello)) {
  half_open_.emplace(std::move(lane), std::move(handshake), static_cast<Observer&>(*this));
  shared.connections.PushBack(*this);
  ++shared.unanswered;
}

IncomingConnection::~IncomingConnection() {
  if (queue_ == nullptr) --shared_.unanswered;
}

std::vector<Contact> IncomingConnection::Usable(std::vector<Contact> contacts) const {
  std::erase_if(contacts, [this](const Contact& contact) {
    return (contact.host_only && hello_.host != context().host) ||
           std::ranges::count(hello_.transports, contact.transport) == 0;
  });
  contacts.resize(std::min(contacts.size(), kMaxContacts));
  return contacts;
}

NewLane IncomingConnection::Welcome(const Hello& welcome) {
  half_open_->Send(welcome);
  NewLane lane = half_open_->TakeLane();
  HangUp(Status(Code::kStaleHandle));
  return lane;
}

void IncomingConnection::Refuse(Refusal refusal, std::string_view reason) {
  constexpr std::size_t kMaxReasonBytes = 1024;
  if (!half_open_) return;
  const Bytes text = AsBytes(reason.substr(0, kMaxReasonBytes));
  half_open_->Send(
      {.type = FrameType::kRefusal, .refusal = refusal, .data = {text.begin(), text.end()}});
  HangUp(Status(Code::kRejected));
}

void IncomingConnection::Move(std::vector<Contact> contacts, std::optional<Referral> referral) {
  half_open_->Send({.type = FrameType::kRefusal,
                    .host = context().host,
                    .refusal = Refusal::kMove,
                    .contacts = std::move(contacts),
                    .referral = referral});
  HangUp(Status(Code::kRejected));
}

std::unique_ptr<DetachedConnection> IncomingConnection::Detach() {
  std::unique_ptr<DetachedLane> detached = lane().Detach();
  if (detached == nullptr) return nullptr;
  const absl::Cleanup hang_up = [this] { HangUp(Status(Code::kStaleHandle)); };
  return std::make_unique<DetachedConnection>(std::move(detached), half_open_->TakeHandshake(),
                                              std::move(hello_));
}

void IncomingConnection::HangUp(const Status& cause) {
  if (failure_.ok()) failure_ = cause;
  half_open_.reset();
}

void IncomingConnection::OnSilence() {
  if (lane().has_deferred_input()) return silence_.Start(kHelloGrace);  // The wait is ours.
  const Duration left = context().settings.connect_timeout - kHelloGrace;
  if (std::exchange(overdue_, true) || left <= Duration::zero()) {
    return queue_->Drop(serial_, "it sent no hello in time");
  }
  silence_.Start(left);
  // One that has knocked is a peer, which may compute between two frames.
  if (!half_open_->handshake().proves()) queue_->MarkOverdue(serial_);
}

void IncomingConnection::OnHello(Hello hello) {
  if (hello.type != FrameType::kHello) return queue_->Drop(serial_, "it sent no hello");
  if (!hello.compatible()) {
    Refuse(Refusal::kVersion);
    return queue_->Drop(
        serial_, Formatted("it speaks protocol %d.%d, and this library %d.%d", hello.version.major,
                           hello.version.minor, kProtocolVersion.major, kProtocolVersion.minor));
  }
  hello_ = std::move(hello);
  addressee_ = half_open_->handshake().addressee();
  silence_.Stop();
  ++shared_.unanswered;
  std::exchange(queue_, nullptr)->PassOn(serial_);
}

void IncomingConnection::OnHandshakeFailed(const Status& cause) {
  if (queue_ == nullptr) return HangUp(cause);
  ++shared_.strangers_dropped;
  shared_.LogFailure(peer_name_, cause);
  queue_->Take(serial_).reset();
}

void AcceptQueue::Add(const Transport& transport, Result<LanePtr> lane) {
  if (!lane.ok()) return shared_.LogFailure("a caller", lane.status());
  if (silent_.size() == kMaxSilent) Drop(silent_.begin()->first, "too many callers are silent");
  const std::uint64_t serial = next_serial_++;
  silent_.emplace(serial, std::make_unique<IncomingConnection>(shared_, *this, serial, transport,
                                                               *std::move(lane)));
}

void AcceptQueue::MarkOverdue(std::uint64_t serial) {
  overdue_.insert(serial);
  if (overdue_.size() > kMaxOverdue) Drop(*overdue_.begin(), "too many callers are silent");
}

std::unique_ptr<IncomingConnection> AcceptQueue::Take(std::uint64_t serial) {
  overdue_.erase(serial);
  return std::move(silent_.extract(serial).mapped());
}

void AcceptQueue::PassOn(std::uint64_t serial) {
  std::unique_ptr<IncomingConnection> incoming = Take(serial);
  if (incoming->addressee().is_join()) return shared_.owner.OnJoin(*incoming);
  // The limit is for listeners: a hello by address is answered without the application.
  if (incoming->addressee().worker == WorkerId::kNone &&
      shared_.unanswered > AcceptContext::kMaxUnanswered) {
    return incoming->Refuse(Refusal::kTryAgain);
  }
  if (incoming->hello().divertible && incoming->transport().lanes_below_limit() < 0) {
    return incoming->Refuse(Refusal::kPeerLimit);
  }
  on_hello_(std::move(incoming));
}

void AcceptQueue::Drop(std::uint64_t serial, std::string_view why) {
  shared_.CountStranger(Take(serial)->peer_name(), why);
}

}  // namespace towline::core
