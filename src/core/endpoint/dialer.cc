#include "core/endpoint/dialer.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "core/base/text.h"

namespace towline::core {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHeadStart = 100ms;  // Of each route over the next.
constexpr Duration kBetterTransportsHeadStart = 2s;
constexpr Duration kFirstBackOff = 4ms;
constexpr int kMaxRetries = 8;  // About a second in all.

}  // namespace

Dialer::Dialer(Runtime& runtime, Plan plan, Greeting hello, Done done)
    : runtime_(runtime),
      hello_(std::move(hello)),
      transports_(std::move(plan.transports)),
      done_(std::move(done)),
      next_(runtime.timers, [this] { DialNext(); }),
      deadline_(runtime.timers, *runtime.clock, [this] { OnTimeout(); }) {
  for (Route& route : plan.routes) attempts_.emplace_back(*this, std::move(route));
  for (const Transport* transport : transports_) hello_.transports.push_back(transport->id());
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
    if (const auto next = std::ranges::find(attempts_, kUntried, &Attempt::state);
        next != attempts_.end()) {
      next_.Start(next->route.transport == attempt.route.transport ? kHeadStart
                                                                   : kBetterTransportsHeadStart);
    }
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
  if (reply.type == FrameType::kRefusal && reply.refusal == Refusal::kMove) {
    return Move(Route(attempt.route), reply.contacts);
  }
  if (reply.type == FrameType::kRefusal && reply.refusal == Refusal::kNoTransport) {
    return GiveUpOn(attempt, kFailed,
                    {Code::kRefused,
                     "the two sides have no transport in common; compare `towline info` on both"});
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

// Starts over with the listener's better contacts, and the way that we met it as the last resort.
void Dialer::Move(const Route& meeting, const std::vector<Contact>& contacts) {
  next_.Stop();
  attempts_.clear();
  hello_.transports.clear();
  cause_ = {};
  said_hello_ = false;
  for (Transport* transport : std::exchange(transports_, {})) {
    if (transport == meeting.transport) {
      attempts_.emplace_back(*this, meeting);
      continue;
    }
    for (const Contact& contact : contacts) {
      if (contact.transport == transport->id())
        attempts_.emplace_back(*this, Route{transport, contact});
    }
  }
  if (attempts_.empty()) cause_ = {Code::kProtocol, "the listener sent us where we cannot go"};
  DialNext();
}

void Dialer::OnLost(Attempt& attempt, const Status& cause) {
  // A connection that was made and then dropped unanswered may have met a passing overload.
  if (cause.code() == Code::kPeerLost && cause.system_error() != ETIMEDOUT) {
    return GiveUpOn(
        attempt, Attempt::State::kWorthRetrying,
        {Code::kRefused, absl::StrFormat("dropped before any answer: %s", cause.message()),
         cause.system_error()});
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
