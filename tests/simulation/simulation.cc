#include "simulation/simulation.h"

#include <algorithm>

namespace towline::simulation {

using namespace std::chrono_literals;  // NOLINT(*-using-namespace)

Simulation::Simulation(std::uint64_t seed, std::ostream* echo)
    : world_(seed, echo),
      hosts_(world_.nodes()),
      faults_(random(), FaultWeights(world_.scenario())) {}

void Simulation::Boot(Node node) {
  Host& host = hosts_[node];
  if (host.process != nullptr && host.process->running()) return;
  host.process = &processes_.emplace_back(world_, ledger_, board_, node);
  world_.Note("n%d %s", node, host.process->Start() ? "has started" : "cannot start");
}

void Simulation::Advance(Duration time) {
  world_.network().Advance(time);
  while (!agenda_.empty() && agenda_.begin()->first <= world_.now()) {
    agenda_.extract(agenda_.begin()).mapped()();
  }
}

bool Simulation::ProgressAll() {
  bool progressed = false;
  for (Node node = 0; node < hosts_.size(); ++node) {
    if (Awake(node)) progressed |= hosts_[node].process->Progress();
  }
  // The devices, and the threads beside the workers, go on while every process computes.
  model::Fabric::TakeTurn();
  return world_.fabric().TakeActivity() || progressed;
}

// Time passes only when all is quiet, and the faster the longer the application has seen nothing.
bool Simulation::RunUntil(const std::function<bool()>& done, Duration patience) {
  const Duration end = world_.now() + patience;
  Duration quiet_since = world_.now();
  for (int busy_rounds = 0; !testing::Test::HasFailure() && world_.now() < end;) {
    const Tick tick = ledger_.tick();
    if (done()) return true;
    busy_rounds = ProgressAll() ? busy_rounds + 1 : 0;
    if (ledger_.tick() != tick) quiet_since = world_.now();
    if (busy_rounds % 1000 == 0) {
      Advance(std::clamp<Duration>((world_.now() - quiet_since) / 4, 20us, 200ms));
    }
  }
  return false;
}

void Simulation::Step() {
  const Node node = random().Between(0, hosts_.size() - 1);
  if (random().OneIn(40)) Strike();
  if (random().OneIn(30)) RunUntil([] { return false; }, Duration(random().Skewed(8'000'000'000)));
  if (Awake(node) && random().OneIn(2)) hosts_[node].process->Act();
  for (std::uint64_t rounds = random().Skewed(7); rounds != 0; --rounds) {
    const Node other = random().Between(0, hosts_.size() - 1);
    if (Awake(other)) hosts_[other].process->Progress();
  }
  Advance(Duration(random().Skewed(300'000)));
}

void Simulation::Finish(bool (Process::*step)(), const char* what) {
  world_.Note("== %s", what);
  const auto all_done = [&] {
    bool done = true;
    for (const Host& host : hosts_) done &= !host.process->running() || (host.process->*step)();
    return done;
  };
  EXPECT_TRUE(RunUntil(all_done, 5min) || testing::Test::HasFailure())
      << "this never ends: " << what;
}

void Simulation::Run() {
  MakeWeather();
  for (Node node = 0; node < hosts_.size(); ++node) Boot(node);
  for (int step = 0; step < world_.scenario().steps && !testing::Test::HasFailure(); ++step) Step();

  Heal();
  Finish(&Process::Drain, "receiving all that was sent");
  Finish(&Process::CloseAll, "closing");
  // What the faults have left behind may take a timeout to go.
  if (!world_.scenario().gentle) RunUntil([] { return false; }, 4s);
  for (Node node = 0; node < hosts_.size() && !testing::Test::HasFailure(); ++node) {
    const Node next = (node + 1) % hosts_.size();
    if (!hosts_[node].unplugged && !hosts_[next].unplugged) hosts_[node].process->Greet(next);
  }
  Finish(&Process::Drain, "connecting anew");
  Finish(&Process::CloseAll, "closing again");

  const bool finished = !testing::Test::HasFailure();
  for (const Host& host : hosts_) {
    if (finished && host.process->running()) host.process->ExpectNothingLeft();
  }
  if (finished) ledger_.AuditMessages();
  for (const Host& host : hosts_) host.process->Exit();
  if (finished) ledger_.AuditMemory();
}

}  // namespace towline::simulation
