// What one seed simulates. Each leaves out some kinds of action and fault, so that others pile up.
#pragma once

#include <string>
#include <vector>

#include "support/random.h"
#include "towline/options.h"
#include "verbs_model/fabric.h"

namespace towline::simulation {

using test::Random;

struct Scenario {
  static Scenario Draw(Random& random, bool crowd);
  std::string ToString() const;
  bool Has(std::string_view transport) const {
    return transports.find(transport) != std::string::npos;
  }
  bool has_rdma() const { return Has("rc") || Has("ud") || Has("dc"); }

  std::string transports;
  std::vector<model::DeviceSpec> devices;  // One for each node.
  std::vector<WorkerOptions> workers;
  std::size_t nodes_per_host = 1;  // Those of one host can share memory.
  std::uint8_t links = 1;          // Of the memory transport.
  bool crowd = false;              // Hundreds of nodes, which talk to node 0 alone.
  // At the start, the others send node 0 this many bursts, for which its budget is too small.
  std::size_t floods = 0;
  std::size_t flood_length = 0;  // At most, in messages.
  bool atomics_by_nic = false;
  std::size_t largest = 0;  // Of a message or access.
  int steps = 0;
  int weather = 0;  // The percentage of datagrams lost, doubled and delayed, each.
  // Nothing happens that may fail an endpoint: no abort, and only faults that must be survived.
  bool gentle = false;
};

// Draws indices, by weights of which it has dropped some and raised others.
class Dice {
 public:
  Dice(Random& random, std::vector<unsigned> weights);

  std::size_t Roll(Random& random) const;

 private:
  std::vector<unsigned> sums_;
};

template <typename T>
T OneOf(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.Between(0, choices.size() - 1)];
}

}  // namespace towline::simulation
