#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/base/runtime.h"
#include "core/endpoint/half_open_lane.h"
#include "core/endpoint/transport_selector.h"
#include "core/lane/transport.h"

namespace towline::core {

// Connects to a peer. It tries the routes in order, starting the next when one fails or is slow,
// and takes the first on which the peer answers its hello with a welcome.
class Dialer {
 public:
  struct Connected {
    NewLane lane;
    Hello welcome;
    std::string reason;  // Why it has that transport.
    Route route;
  };
  // Called once, perhaps from Start. It must destroy the Dialer.
  using Done = absl::AnyInvocable<void(Result<Connected>)>;

  struct Plan {
    TransportSelector selector;
    std::vector<Route> routes;       // Not empty.
    bool may_move = false;           // The peer may know better ones.
    std::optional<Ticket> ticket{};  // None for a listener.
  };

  Dialer(Runtime& runtime, Plan plan, Hello hello, Done done);

  void Start(Duration timeout);

 private:
  struct Attempt final : HalfOpenLane::Observer {
    enum class State : std::uint8_t { kUntried, kRunning, kWorthRetrying, kFailed };

    Attempt(Dialer& dialer, Route route) : dialer(dialer), route(std::move(route)) {}

    void OnLaneUp() override { dialer.SayHello(*this); }
    void OnHelloSent() override { hello_at = dialer.runtime_.clock->Now(); }
    void OnHello(Hello hello) override { dialer.OnReply(*this, std::move(hello)); }
    void OnHandshakeFailed(const Status& cause) override { dialer.OnLost(*this, cause); }

    Dialer& dialer;
    const Route route;
    State state = State::kUntried;
    int drops = 0;
    Instant dialed_at{};
    Instant hello_at = kNever;
    std::optional<HalfOpenLane> half_open;
  };

  void DialNext();
  void GiveHeadStart(const Attempt& attempt);
  Attempt* First(Attempt::State state);
  bool IsDivertible(const Attempt& attempt) const;
  void Divert(Attempt& attempt, std::string_view why);
  void SayHello(Attempt& attempt);
  void OnReply(Attempt& attempt, Hello reply);
  void OnRefusal(Attempt& attempt, const Hello& refusal);
  void Move(const Route& from, const Hello& refusal);
  bool CarriesData(const Route& route) const;
  void OnLost(Attempt& attempt, const Status& cause);
  void GiveUpOn(Attempt& attempt, Attempt::State next, const Status& cause);
  void Postpone(Attempt& attempt);
  void Remember(const Attempt& attempt, const Status& cause);
  void OnHeadStartOver();
  void OnTimeout();
  void Finish(Result<Connected> result);

  Runtime& runtime_;
  Hello hello_;
  const std::optional<Ticket> ticket_;
  TransportSelector selector_;
  Done done_;
  std::list<Attempt> attempts_;
  std::optional<Route> first_route_;  // Once the peer has moved us from it.
  int retries_ = 0;
  int postponements_ = 0;
  bool said_hello_ = false;
  Status cause_;
  Duration timeout_{};
  Timer next_;
  PeerTimeout deadline_;
};

}  // namespace towline::core
