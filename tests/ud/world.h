// Two hosts and all that a network can do to them, one move at a time.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "ud/host.h"

namespace towline::test {

struct Scenario {
  Script caller;
  Script callee;
  int connections = 1;      // Side by side. The two sides take turns at being the caller.
  bool reconnects = false;  // Once, at any moment, both forget all and connect anew.
};

// A direction keeps its order until a fault takes a packet out of it. Such a stray may arrive at
// any later moment. Each side has a clock of its own, so no order of timeouts is ruled out.
class World {
 public:
  struct Move {
    enum class Kind : std::uint8_t {
      kDeliver,
      kDeliverStray,
      kTimeOut,  // A fault, unless both directions are empty.
      kDrop,
      kDuplicate,
      kDelay,
      kReconnect,
    };
    Kind kind;
    std::uint8_t index;  // The side that it happens to, or the stray.
  };

  World(const Scenario& scenario, int faults);

  // None once everything has come to rest.
  std::vector<Move> Moves() const;
  std::string Describe(Move move) const;
  // Both throw if the engine has broken a promise.
  void Make(Move move);
  void CheckAtRest() const;
  // Equal for worlds with the same future.
  std::size_t Fingerprint() const;

 private:
  struct Side {
    Host host;
    core::Instant now{};
    std::size_t history = 0;  // A hash of the host's inputs, which determine its state.
    std::deque<Wire> inbox{};
  };
  struct Stray {
    std::size_t side;
    Wire wire;
  };

  bool quiet() const { return sides_[0].inbox.empty() && sides_[1].inbox.empty(); }
  void Connect();
  void Deliver(std::size_t side, Wire wire);
  void AfterInput(std::size_t side);

  const Scenario& scenario_;
  int faults_left_;
  bool may_reconnect_;
  std::array<Side, 2> sides_;
  std::vector<Stray> strays_;
};

}  // namespace towline::test
