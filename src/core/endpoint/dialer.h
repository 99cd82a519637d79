#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/base/runtime.h"
#include "core/endpoint/handshake.h"
#include "core/lane/transport.h"

namespace towline::core {

// The active side of the handshake. It tries the routes in order, starting the next when one fails
// or is slow, and takes the first that is welcomed.
class Dialer {
 public:
  struct Route {
    Transport* transport;
    Contact contact;
  };
  struct Connected {
    LanePtr lane;
    Greeting welcome;
  };
  // Called once, perhaps from Start. It must destroy the Dialer.
  using Done = absl::AnyInvocable<void(Result<Connected>)>;

  struct Plan {
    std::vector<Route> routes;  // Not empty.
    // Those that may carry data, if the routes only lead to a listener that picks among them.
    std::vector<Transport*> transports{};
  };

  Dialer(Runtime& runtime, Plan plan, Greeting hello, Done done);

  void Start(Duration timeout);

 private:
  struct Attempt final : Handshake::Observer {
    enum class State : std::uint8_t { kUntried, kRunning, kWorthRetrying, kFailed };

    Attempt(Dialer& dialer, Route route) : dialer(dialer), route(std::move(route)) {}

    void OnLaneUp() override { dialer.SayHello(*this); }
    void OnGreeting(Greeting greeting) override { dialer.OnReply(*this, std::move(greeting)); }
    void OnHandshakeFailed(const Status& cause) override { dialer.OnLost(*this, cause); }

    Dialer& dialer;
    const Route route;
    State state = State::kUntried;
    std::optional<Handshake> handshake;
  };

  void DialNext();
  bool Any(Attempt::State state) const;
  void SayHello(Attempt& attempt);
  void OnReply(Attempt& attempt, Greeting reply);
  void Move(const Route& meeting, const std::vector<Contact>& contacts);
  void OnLost(Attempt& attempt, const Status& cause);
  void GiveUpOn(Attempt& attempt, Attempt::State next, const Status& cause);
  void Remember(const Status& cause);
  void OnTimeout();
  void Finish(Result<Connected> result);

  Runtime& runtime_;
  Greeting hello_;
  std::vector<Transport*> transports_;  // Until it has moved.
  Done done_;
  std::deque<Attempt> attempts_;
  int retries_ = 0;
  bool said_hello_ = false;
  Status cause_;
  Duration timeout_{};
  Timer next_;
  PatientTimer deadline_;
};

}  // namespace towline::core
