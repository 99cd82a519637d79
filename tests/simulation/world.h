// The networks, the clock and the trace of one simulation.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "simulation/scenario.h"
#include "simulation/shared_memory.h"
#include "support/fixed_system.h"
#include "support/memory_network.h"
#include "towline/worker.h"

namespace towline::simulation {

// A place on the network, at which one process runs at a time.
using Node = std::size_t;

class World {
 public:
  World(std::uint64_t seed, std::ostream* echo);

  const Scenario& scenario() const { return scenario_; }
  std::size_t nodes() const { return scenario_.workers.size(); }
  Random& random() { return random_; }
  Duration now() const { return network_.now(); }
  test::MemoryNetwork& network() { return network_; }
  model::Fabric& fabric() { return fabric_; }

  Result<Worker> MakeWorker(Node node);
  // Says whose worker is about to make connections.
  void Enter(Node node) { shared_memory_.Enter(node); }
  // Its connections end with no word, and what its worker writes as it is destroyed goes nowhere.
  // It must be isolated meanwhile.
  void Kill(Node node);
  // Each must be undone as often as it is done.
  void Isolate(Node node, bool isolated);
  void StopThreads(Node node, bool stopped);

  template <typename... Args>
  void Note(const absl::FormatSpec<Args...>& format, const Args&... args) {
    Append(absl::StrFormat(format, args...));
  }
  const std::string& trace() const { return trace_; }

 private:
  void Append(const std::string& event);

  std::ostream* const echo_;
  Random random_;
  test::FixedSystem system_;
  SharedMemory shared_memory_;
  const Scenario scenario_;
  std::string trace_;
  test::MemoryNetwork network_;
  model::Fabric fabric_;
  std::vector<int> isolations_;
  std::vector<Node> thread_owners_;  // In the order started.
};

}  // namespace towline::simulation
