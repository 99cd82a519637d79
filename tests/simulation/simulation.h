// One seed: processes act while faults strike, the faults stop, all must finish, and the ledger is
// audited.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "simulation/process.h"

namespace towline::simulation {

class Simulation {
 public:
  // The trace also goes to `echo`, as it grows.
  explicit Simulation(std::uint64_t seed, std::ostream* echo = nullptr);

  // Fails the test if a guarantee is broken.
  void Run();

  const std::string& trace() const { return world_.trace(); }
  const Ledger& ledger() const { return ledger_; }

 private:
  struct Host {
    Process* process = nullptr;
    int stalls = 0;
    bool unplugged = false;
  };

  Random& random() { return world_.random(); }
  bool Awake(Node node) const {
    return hosts_[node].process->running() && hosts_[node].stalls == 0;
  }
  void Boot(Node node);
  Node DrawNode();
  void Step();
  void Advance(Duration time);
  // Returns whether anything happened.
  bool ProgressAll();
  bool RunUntil(const std::function<bool()>& done, Duration patience);
  void ExpectProgress();
  void Finish(bool (Process::*step)(), const char* what);

  // Faults, in faults.cc.
  static std::vector<unsigned> FaultWeights(const Scenario& scenario);
  void MakeWeather();
  void Strike();
  void Heal();
  // Calls `toggle(true)` now, and `toggle(false)` after a while.
  void ForAWhile(const char* what, Node node, const std::function<void(bool)>& toggle);
  void DisturbAllOf(Node node);
  void DisturbAll();
  void Stall(Node node);
  void Replay(Node node);
  void ResetLane(Node node);
  void CutSpareLink(Node node);
  void Stop(Node node);
  void Partition(Node node);
  void TakePortDown(Node node);
  void Reset(Node node);
  void FailWork(Node node);
  void FailAllocation(Node node);
  void Crash(Node node);
  void Unplug(Node node);

  World world_;
  Ledger ledger_{world_};
  Process::Board board_;
  std::deque<Process> processes_;
  std::vector<Host> hosts_;
  const Dice faults_;
  std::multimap<Duration, std::function<void()>> agenda_;
  int datagrams_until_failure_ = 0;
};

}  // namespace towline::simulation
