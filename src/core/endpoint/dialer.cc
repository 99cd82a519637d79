#include "core/endpoint/dialer.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "core/base/text.h"

namespace towline::core {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHeadStart = 100ms;  // Of each route over the next.
constexpr Duration kFirstBackOff = 4ms;
constexpr int kMaxRetries = 8;  // About a second in all.

}  // namespace

Dialer::Dialer(Runtime& runtime, std::vector<Route> routes, Greeting hello, Done done)
    : runtime_(runtime),
      hello_(std::move(hello)),
      done_(std::move(done)),
      next_(runtime.timers, [this] { DialNext(); }),
      deadline_(runtime.timers, *runtime.clock, [this] { OnTimeout(); }) {
  for (Route& route : routes) attempts_.emplace_back(*this, std::move(route));
}

void Dialer::Start(Duration timeout) {
  timeout_ = timeout;
  deadline_.Start(timeout);
  DialNext();
}

void Dialer::DialNext() {
  using enum Attempt::State;
  for (Attempt& attempt : attempts_) {
    if (attempt.state != kUntried) continue;
    Result<LanePtr> lane = attempt.route.transport->Dial(attempt.route.contact);
    if (!lane.ok()) {
      attempt.state = kFailed;
      Remember(lane.status());
      continue;
    }
    attempt.state = kRunning;
    attempt.handshake.emplace(*std::move(lane), attempt);
    if (Any(kUntried)) next_.Start(kHeadStart);
    return;
  }
  if (!Any(kWorthRetrying) || retries_ == kMaxRetries) {
    if (!Any(kRunning)) Finish(cause_);
    return;
  }
  for (Attempt& attempt : attempts_) {
    if (attempt.state == kWorthRetrying) attempt.state = kUntried;
  }
  next_.Start(kFirstBackOff * (1 << retries_++));
}

bool Dialer::Any(Attempt::State state) const {
  return std::ranges::find(attempts_, state, &Attempt::state) != attempts_.end();
}

void Dialer::SayHello(Attempt& attempt) {
  // A worker recognises a repeated hello, but a listener would ask its application twice.
  if (!hello_.ticket) {
    next_.Stop();
    for (Attempt& other : attempts_) {
      if (&other == &attempt || other.state != Attempt::State::kRunning) continue;
      other.handshake.reset();
      other.state = Attempt::State::kUntried;
    }
  }
  said_hello_ = true;
  attempt.handshake->Send(hello_);
}

void Dialer::OnReply(Attempt& attempt, Greeting reply) {
  using enum Attempt::State;
  if (!reply.compatible()) {
    return GiveUpOn(
        attempt, kFailed,
        {Code::kProtocol, absl::StrFormat("the peer speaks protocol %d.%d, and this library %d.%d",
                                          reply.version.major, reply.version.minor,
                                          kProtocolVersion.major, kProtocolVersion.minor)});
  }
  if (reply.type == FrameType::kWelcome &&
      (!hello_.ticket || hello_.ticket->worker == reply.worker)) {
    return Finish(Connected{attempt.handshake->TakeLane(), std::move(reply)});
  }
  if (reply.type == FrameType::kRefusal && reply.refusal == Refusal::kTryAgain) {
    return GiveUpOn(attempt, kWorthRetrying, {Code::kRefused, "the peer is too busy to accept"});
  }
  if (reply.type == FrameType::kRefusal && reply.refusal == Refusal::kRejected && !hello_.ticket) {
    const Lane& lane = attempt.handshake->lane();
    const std::string reason =
        reply.data.empty() ? "no reason given" : Quote(AsText(reply.data), reply.data.size());
    return Finish(Status(Code::kRejected, reason).WithPeer(lane.peer_name(), lane.transport()));
  }
  GiveUpOn(
      attempt, kFailed,
      {Code::kRefused, hello_.ticket ? "the worker of that address is not the one that answered"
                                     : "what answered is not a Towline listener"});
}

void Dialer::OnLost(Attempt& attempt, const Status& cause) {
  // A connection that was made and then dropped unanswered may have met a passing overload.
  if (cause.code() == Code::kPeerLost && cause.system_error() != ETIMEDOUT) {
    return GiveUpOn(
        attempt, Attempt::State::kWorthRetrying,
        {Code::kRefused, "the connection was dropped before any answer", cause.system_error()});
  }
  GiveUpOn(attempt, Attempt::State::kFailed, cause);
}

void Dialer::GiveUpOn(Attempt& attempt, Attempt::State next, const Status& cause) {
  const Lane& lane = attempt.handshake->lane();
  Remember(cause.WithPeer(lane.peer_name(), lane.transport()));
  attempt.handshake.reset();
  attempt.state = next;
  DialNext();
}

// The first cause is the one reported, unless a later one shows what kind of peer is there.
void Dialer::Remember(const Status& cause) {
  runtime_.log(LogLevel::kInfo, "endpoint=%d op=connect attempt failed: %s", hello_.incarnation,
               cause.ToString());
  if (cause_.ok() || (cause.code() == Code::kProtocol && cause_.code() != Code::kProtocol)) {
    cause_ = cause;
  }
}

void Dialer::OnTimeout() {
  Finish(Status(Code::kDeadline,
                absl::StrFormat("%s within %s",
                                said_hello_ ? "connected, but the peer did not answer the hello"
                                            : "no connection",
                                FormatDuration(timeout_))));
}

void Dialer::Finish(Result<Connected> result) { std::exchange(done_, nullptr)(std::move(result)); }

}  // namespace towline::core
