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
  std::array<int, 2> calls{1, 0};  // By each side: the first at once, then each after the last.
  bool restart = false;            // Either side may forget all, once, and then calls the other.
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
      kRestart,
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
    Host* host = nullptr;
    core::Instant now{};
    std::size_t history = 0;  // A hash of the host's inputs, which determine its state.
    int calls_left = 0;
    std::deque<Wire> inbox;
  };
  struct Stray {
    std::size_t side;
    Wire wire;
  };

  bool quiet() const { return sides_[0].inbox.empty() && sides_[1].inbox.empty(); }
  void Boot(std::size_t side);
  void Deliver(std::size_t side, Wire wire);
  void AfterInput(std::size_t side);
  const Host::End* Find(ud::Incarnation id) const;
  bool Survives(ud::Incarnation id) const;
  void CheckEnd(const Host::End& end) const;

  const Scenario& scenario_;
  int faults_left_;
  std::deque<Host> hosts_;  // Also one that has been replaced.
  std::array<Side, 2> sides_;
  std::vector<Stray> strays_;
};

}  // namespace towline::test
