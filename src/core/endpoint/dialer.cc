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
constexpr int kMaxDropsWithinHost = 3;
constexpr int kMaxDoublingsWhileBusy = 6;  // To a quarter of a second.

bool IsForManyPeers(const Route& route) {
  return route.transport->scope() == Transport::Scope::kManyPeers;
}

Status Rejection(const Lane& lane, Bytes reason) {
  const Status status(Code::kRejected,
                      reason.empty() ? "no reason given" : Quote(AsText(reason), reason.size()));
  return status.WithPeer(lane.peer_name(), lane.transport());
}

}  // namespace

Dialer::Dialer(Runtime& runtime, Plan plan, Hello hello, Done done)
    : runtime_(runtime),
      hello_(std::move(hello)),
      ticket_(plan.ticket),
      selector_(std::move(plan.selector)),
      done_(std::move(done)),
      next_(runtime.timers, [this] { OnHeadStartOver(); }),
      deadline_(runtime.timers, *runtime.clock, [this] { OnTimeout(); }) {
  for (Route& route : plan.routes) attempts_.emplace_back(*this, std::move(route));
  if (plan.may_move) hello_.transports = selector_.data_transports();
}

void Dialer::Start(Duration timeout) {
  timeout_ = timeout;
  deadline_.Start(timeout);
  DialNext();
}

void Dialer::DialNext() {
  using enum Attempt::State;
  next_.Stop();
  while (Attempt* attempt = First(kUntried)) {
    Transport& transport = *attempt->route.transport;
    if (transport.lanes_below_limit() <= 0 && IsDivertible(*attempt)) {
      Divert(*attempt, "this worker has many peers on it");
      continue;
    }
    const Contact& contact = attempt->route.contact;
    Result<LanePtr> lane =
        IsDivertible(*attempt) ? transport.DialUnlessFull(contact) : transport.Dial(contact);
    if (!lane.ok()) {
      const bool busy = lane.status().system_error() == EAGAIN;
      // Within a host, that is the peer's full backlog.
      if (busy && transport.scope() == Transport::Scope::kThisHost) return Postpone(*attempt);
      attempt->state = busy ? kWorthRetrying : kFailed;
      Remember(*attempt, lane.status());
      continue;
    }
    attempt->state = kRunning;
    attempt->dialed_at = runtime_.clock->Now();
    attempt->hello_at = kNever;
    attempt->half_open.emplace(*std::move(lane),
                               ticket_
                                   ? Credentials::Of(runtime_, {ticket_->worker}, ticket_->key())
                                   : Credentials::Of(runtime_),
                               *attempt);
    return GiveHeadStart(*attempt);
  }
  if (First(kWorthRetrying) == nullptr || retries_ == kMaxRetries) {
    if (First(kRunning) == nullptr) Finish(cause_);
    return;
  }
  for (Attempt& attempt : attempts_) {
    if (attempt.state == kWorthRetrying) attempt.state = kUntried;
  }
  next_.Start(kFirstBackOff * (1 << retries_++));
}

void Dialer::GiveHeadStart(const Attempt& attempt) {
  const Attempt* next = First(Attempt::State::kUntried);
  const Transport* transport = attempt.route.transport;
  // Within a host a dial that has not failed has arrived. The peer is only busy.
  if (next == nullptr || transport->scope() == Transport::Scope::kThisHost) return;
  next_.Start(next->route.transport == transport ? kHeadStart : kBetterTransportsHeadStart);
}

void Dialer::OnHeadStartOver() {
  const Attempt* next = First(Attempt::State::kUntried);
  for (const Attempt& attempt : attempts_) {
    if (attempt.state != Attempt::State::kRunning || next == nullptr ||
        next->route.transport == attempt.route.transport) {
      continue;
    }
    selector_.PassOver(*attempt.route.transport,
                       "no connection within " + FormatDuration(kBetterTransportsHeadStart));
  }
  DialNext();
}

Dialer::Attempt* Dialer::First(Attempt::State state) {
  const auto found = std::ranges::find(attempts_, state, &Attempt::state);
  return found == attempts_.end() ? nullptr : &*found;
}

bool Dialer::IsDivertible(const Attempt& attempt) const {
  return std::ranges::any_of(attempts_, [&attempt](const Attempt& other) {
    return &other != &attempt && other.state == Attempt::State::kUntried &&
           IsForManyPeers(other.route);
  });
}

// Moves the attempt behind those on transports for many peers. It stays ahead of the rest, because
// even a transport that is past its limit of peers is faster than they are.
void Dialer::Divert(Attempt& attempt, std::string_view why) {
  selector_.PassOver(*attempt.route.transport, why);
  attempt.half_open.reset();
  attempt.state = Attempt::State::kFailed;
  const auto last =
      std::ranges::find_if(attempts_.rbegin(), attempts_.rend(), IsForManyPeers, &Attempt::route);
  attempts_.emplace(last.base(), *this, attempt.route);
}

void Dialer::SayHello(Attempt& attempt) {
  // Another address may yet lead to the peer, but another transport would find it as busy.
  const Attempt* next = First(Attempt::State::kUntried);
  if (next != nullptr && next->route.transport != attempt.route.transport) next_.Stop();
  // A worker recognises a repeated hello, but a listener would ask its application twice.
  if (!ticket_) {
    next_.Stop();
    for (Attempt& other : attempts_) {
      if (&other == &attempt || other.state != Attempt::State::kRunning) continue;
      other.half_open.reset();
      other.state = Attempt::State::kUntried;
    }
  }
  said_hello_ = true;
  // It is back at a listener's port, where it cannot stay.
  if (first_route_ && !CarriesData(attempt.route)) hello_.transports = selector_.data_transports();
  hello_.divertible = IsDivertible(attempt);
  attempt.half_open->Send(hello_);
}

void Dialer::OnReply(Attempt& attempt, Hello reply) {
  if (!reply.compatible()) {
    return GiveUpOn(
        attempt, Attempt::State::kFailed,
        {Code::kProtocol,
         Formatted("the peer speaks protocol %d.%d, and this library %d.%d", reply.version.major,
                   reply.version.minor, kProtocolVersion.major, kProtocolVersion.minor)});
  }
  if (reply.type == FrameType::kWelcome && (!ticket_ || ticket_->worker == reply.worker)) {
    std::string reason = selector_.Explain(*attempt.route.transport, reply.host);
    return Finish(Connected{attempt.half_open->TakeLane(), std::move(reply), std::move(reason),
                            attempt.route});
  }
  // Anything else shows that this is not the peer that we want.
  OnRefusal(attempt,
            reply.type == FrameType::kRefusal ? reply : Hello{.refusal = Refusal::kWrongWorker});
}

void Dialer::OnRefusal(Attempt& attempt, const Hello& refusal) {
  using enum Attempt::State;
  switch (refusal.refusal) {
    case Refusal::kPeerLimit:
      if (!IsDivertible(attempt)) return GiveUpOn(attempt, kWorthRetrying, PastPeerLimit());
      Divert(attempt, "the peer has many peers on it");
      return DialNext();
    case Refusal::kTryAgain:
      // From a worker it means that it has seen this hello before, which waiting may never change.
      if (!ticket_) return Postpone(attempt);
      return GiveUpOn(attempt, kWorthRetrying, {Code::kRefused, "the peer is too busy to accept"});
    case Refusal::kMove: return Move(Route(attempt.route), refusal);
    case Refusal::kNoTransport:
      return GiveUpOn(
          attempt, kFailed,
          {Code::kRefused,
           "the two sides have no transport in common; compare `towline info` on both"});
    case Refusal::kRejected:
      if (ticket_) break;
      return Finish(Rejection(attempt.half_open->lane(), refusal.data));
    case Refusal::kWrongSecret:
    case Refusal::kHasSecret:
    case Refusal::kHasNoSecret: {
      const Lane& lane = attempt.half_open->lane();
      return Finish(SecretMismatch(refusal.refusal, /*as_dialer=*/true)
                        .WithPeer(lane.peer_name(), lane.transport()));
    }
    case Refusal::kWrongWorker:
    case Refusal::kNoSession:
    case Refusal::kClosed:
    case Refusal::kVersion: break;
  }
  GiveUpOn(attempt, kFailed,
           {Code::kRefused, ticket_ ? "the worker of that address is not the one that answered"
                                    : "what answered is not a Towline listener"});
}

// Starts over with the peer's better contacts, and the way that we first met it as the last resort.
// A worker does this once. A listener may also hand us to another worker's, and that one may too.
void Dialer::Move(const Route& from, const Hello& refusal) {
  attempts_.clear();
  cause_ = {};
  said_hello_ = false;
  hello_.referral = refusal.referral;
  const bool is_handed_on = hello_.transports.empty();
  if (hello_.moves++ == 0 && !is_handed_on) first_route_ = from;
  hello_.transports.clear();
  if (first_route_ && hello_.moves <= (ticket_ ? 1 : kMaxMoves)) {
    for (Route& route : selector_.RoutesTo(refusal.host, refusal.contacts)) {
      attempts_.emplace_back(*this, std::move(route));
    }
    if (is_handed_on || CarriesData(*first_route_)) {
      attempts_.emplace_back(*this, *first_route_);
    }
  }
  if (attempts_.empty()) cause_ = {Code::kProtocol, "the peer sent us where we cannot go"};
  DialNext();
}

bool Dialer::CarriesData(const Route& route) const {
  return std::ranges::count(selector_.data_transports(), route.transport->id()) != 0;
}

void Dialer::OnLost(Attempt& attempt, const Status& cause) {
  if (cause.system_error() == EUSERS) return OnRefusal(attempt, {.refusal = Refusal::kPeerLimit});
  // A connection that was made and then dropped unanswered may have met a passing overload.
  if (cause.code() == Code::kPeerLost && cause.system_error() != ETIMEDOUT) {
    // If our hello was late, that says nothing against the route.
    const Duration delay = std::min(attempt.hello_at, runtime_.clock->Now()) - attempt.dialed_at;
    if (delay >= kHelloGrace) {
      attempt.half_open.reset();
      attempt.state = Attempt::State::kUntried;
      return DialNext();
    }
    return GiveUpOn(attempt, Attempt::State::kWorthRetrying,
                    {Code::kRefused, Formatted("dropped before any answer: %s", cause.message()),
                     cause.system_error()});
  }
  GiveUpOn(attempt, Attempt::State::kFailed, cause);
}

void Dialer::GiveUpOn(Attempt& attempt, Attempt::State next, const Status& cause) {
  const Lane& lane = attempt.half_open->lane();
  Remember(attempt, cause.WithPeer(lane.peer_name(), lane.transport()));
  attempt.half_open.reset();
  // The endpoint would keep a worse route for life, and within a host a retry is cheap.
  const bool at_once = next == Attempt::State::kWorthRetrying &&
                       attempt.route.transport->scope() == Transport::Scope::kThisHost &&
                       ++attempt.drops <= kMaxDropsWithinHost;
  attempt.state = at_once ? Attempt::State::kUntried : next;
  DialNext();
}

// The peer is there, but busy. Another route would find it as busy, and the endpoint would keep
// that worse route for life. So this one is tried again until the deadline.
void Dialer::Postpone(Attempt& attempt) {
  attempt.half_open.reset();
  attempt.state = Attempt::State::kUntried;
  next_.Start(kFirstBackOff * (1 << postponements_));
  postponements_ = std::min(postponements_ + 1, kMaxDoublingsWhileBusy);
}

// The first cause is the one reported, unless a later one shows what kind of peer is there.
void Dialer::Remember(const Attempt& attempt, const Status& cause) {
  selector_.PassOver(*attempt.route.transport, cause.WithPeer("", "").ToString());
  runtime_.log(LogLevel::kInfo, "endpoint=%d op=connect attempt failed: %s", hello_.incarnation,
               cause.ToString());
  const auto is_telling = [](const Status& status) {
    return status.code() == Code::kProtocol || status.code() == Code::kAuthentication;
  };
  if (cause_.ok() || (is_telling(cause) && !is_telling(cause_))) cause_ = cause;
}

void Dialer::OnTimeout() {
  std::string_view what = "no connection";
  if (said_hello_) what = "connected, but the peer did not answer the hello";
  if (postponements_ != 0) what = "the peer was too busy to accept";
  std::string text = Formatted("%s within %s", what, FormatDuration(timeout_));
  if (!cause_.ok()) AppendFormatted(&text, "; an attempt failed: %s", cause_.ToString());
  Finish(Status(Code::kDeadline, std::move(text)));
}

void Dialer::Finish(Result<Connected> result) { std::exchange(done_, nullptr)(std::move(result)); }

}  // namespace towline::core
