#include "transport/ib_ud/sentry.h"

#include <cerrno>

#include "core/base/text.h"

namespace towline::ud {
namespace {

// After those of RC, whose set-up channel may have had our queue pair's number before.
enum class SentryRequest : std::uint8_t { kQuestion = 3, kRelay = 4 };
enum class SentryReply : std::uint8_t { kKnown = 0, kUnknown = 1 };

// Relayed packets that a busy worker has not taken yet. Further ones are told to wait.
constexpr std::size_t kMaxUntakenNews = 16384;
// So that strangers cannot fill the queue of commands.
constexpr std::size_t kMaxCommandsBeforeResolve = 16;

// A rest and then silence take just under the peer timeout.
Duration RestBetweenQuestions(Duration peer_timeout) { return peer_timeout / 4; }
Duration PatienceWithQuestion(Duration peer_timeout) { return peer_timeout / 10 * 7; }

}  // namespace

Sentry::Sentry(const core::Runtime& runtime, core::EventLoop& loop, const ib::Device& device,
               const ib::Services& services, Door door, std::launch launch)
    : clock_(*runtime.clock),
      peer_timeout_(runtime.settings.peer_timeout),
      loop_(loop),
      services_(services),
      door_(door),
      channel_(device, launch, clock_, PatienceWithQuestion(peer_timeout_), *this) {}

Status Sentry::Start(const ib::Threading& threading) {
  if (Status status = channel_.Open(); !status.ok()) return status;
  Result<std::unique_ptr<ib::Sideline>> sideline = threading.start(*this);
  const Status status = sideline.status();
  sideline_ = *std::move(sideline);
  return status;
}

void Sentry::Watch(Incarnation connection, const Subject& subject) {
  Command([this, connection, subject] {
    Watched& watched = watched_[connection];
    DropQuestion(watched);
    watched.id = connection;
    watched.subject = subject;
    watched.located = subject.connection != Incarnation::kNone;
    watched.located ? Rest(watched) : Question(watched);
  });
}

void Sentry::Forget(Incarnation connection) {
  Command([this, connection] {
    if (auto gone = watched_.extract(connection)) DropQuestion(gone.mapped());
  });
}

void Sentry::Relay(Incarnation connection, const Packet& packet) {
  Body request(1 + Header::kBytes + packet.payload.size());
  core::Store(request.data(), SentryRequest::kRelay);
  packet.header.Encode(&request[1]);
  std::ranges::copy(packet.payload, request.begin() + 1 + Header::kBytes);
  Command([this, connection, request = std::move(request)]() mutable {
    const auto watched = watched_.find(connection);
    if (watched == watched_.end()) return Report({News::Kind::kRelayed, connection});
    exchanges_[channel_.Ask(watched->second.subject.sentry, std::move(request))] = connection;
  });
}

ib::Path Sentry::PathTo(const ib::PortAddress& port) {
  ib::Path path = channel_.paths().Find(port);
  if (path == nullptr && commands_.size() < kMaxCommandsBeforeResolve) {
    Command([this, port] { std::ignore = channel_.paths().Resolve(port); });
  }
  return path;
}

void Sentry::Command(absl::AnyInvocable<void()> command) {
  if (sideline_ == nullptr) return;
  commands_.Push(std::move(command));
  sideline_->Wake();
}

void Sentry::Report(News news) {
  news_.Push(std::move(news));
  loop_.Interrupt();
}

void Sentry::RunCommands() {
  if (commands_.empty()) return;
  for (auto& command : commands_.TakeAll()) command();
}

core::Instant Sentry::Step() {
  RunCommands();
  const core::Instant now = clock_.Now();
  while (!resting_.empty() && resting_.front()->due <= now) Question(*resting_.PopFront());
  const core::Instant channel_due = channel_.Step();
  return resting_.empty() ? channel_due : std::min(channel_due, resting_.front()->due);
}

void Sentry::Rest(Watched& watched) {
  watched.due = clock_.Now() + RestBetweenQuestions(peer_timeout_);
  resting_.PushBack(watched);
}

void Sentry::Question(Watched& watched) {
  core::WireWriter request;
  request.Put(SentryRequest::kQuestion);
  request.Put(watched.subject.connection);
  request.Put(watched.subject.service);
  watched.question = channel_.Ask(watched.subject.sentry, std::move(request).Finish());
  exchanges_[watched.question] = watched.id;
}

void Sentry::DropQuestion(Watched& watched) {
  channel_.Cancel(watched.question);
  exchanges_.erase(std::exchange(watched.question, 0));
}

void Sentry::OnOutcome(ExchangeId exchange, const Result<Bytes>& reply) {
  const Incarnation id = exchanges_.extract(exchange).mapped();
  const auto found = watched_.find(id);
  if (found == watched_.end()) return;
  Watched& watched = found->second;
  if (exchange != watched.question) return Report({News::Kind::kRelayed, id});
  watched.question = 0;
  const Status verdict = Judge(watched, reply);
  if (verdict.ok()) return Rest(watched);
  Report({News::Kind::kLost, id, watched.subject.connection, verdict});
}

Status Sentry::Judge(Watched& watched, const Result<Bytes>& reply) {
  const bool dialing = watched.subject.connection == Incarnation::kNone;
  if (const Status& failure = reply.status(); !failure.ok()) {
    if (dialing) return failure;
    if (failure.system_error() != ETIMEDOUT) {
      return {Code::kPeerLost, std::string(failure.message()), failure.system_error()};
    }
    return {Code::kPeerLost,
            "no sign of life within the peer timeout of " + core::FormatDuration(peer_timeout_)};
  }
  core::WireReader in(*reply);
  const bool known = in.Get<SentryReply>() == SentryReply::kKnown;
  const Door door{in.Get<std::uint32_t>(), in.Get<std::uint16_t>()};
  if (!known || !in.ok() || door.packet_bytes < Call::kMinPacketBytes) {
    return dialing ? Status(Code::kRefused, "cannot connect", ECONNREFUSED)
                   : Status(Code::kPeerLost, "the peer no longer knows the connection", ECONNRESET);
  }
  if (watched.located) return {};
  const Result<ib::Path> path = channel_.paths().Resolve(watched.subject.sentry.port);
  watched.located = *path != nullptr;
  if (watched.located) {
    Report({.kind = News::Kind::kLocated, .connection = watched.id, .path = *path, .door = door});
  }
  return path.status();
}

std::optional<Sentry::Body> Sentry::OnRequest(const ib::DatagramAddress&, Bytes request) {
  RunCommands();  // The request may be about a connection that the worker has just made.
  core::WireReader in(request);
  const auto kind = in.Get<SentryRequest>();
  bool known = false;
  if (kind == SentryRequest::kQuestion) {
    const auto connection = in.Get<Incarnation>();
    const auto service = in.Get<ib::Service>();
    known = in.ok() && (connection == Incarnation::kNone ? services_.IsOpen(service)
                                                         : watched_.contains(connection));
  } else if (const Bytes packet = in.rest();
             kind == SentryRequest::kRelay && packet.size() >= Header::kBytes) {
    known = watched_.contains(Header::Decode(packet.data()).to);
    if (known && news_.size() >= kMaxUntakenNews) return std::nullopt;
    if (known) Report({.kind = News::Kind::kPacket, .packet = {packet.begin(), packet.end()}});
  }
  core::WireWriter reply;
  reply.Put(known ? SentryReply::kKnown : SentryReply::kUnknown);
  reply.Put(door_.qp);
  reply.Put(door_.packet_bytes);
  return std::move(reply).Finish();
}

}  // namespace towline::ud
