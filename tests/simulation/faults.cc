// What goes wrong in a simulation.
#include <algorithm>

#include "simulation/simulation.h"

namespace towline::simulation {

// In the order of the table in Strike. The first four must be survived. A fault excuses failures,
// so none is drawn that could have no effect.
std::vector<unsigned> Simulation::FaultWeights(const Scenario& scenario) {
  const unsigned streams = scenario.Has("memory") ? 1 : 0;
  const unsigned spare_links = scenario.links > 1 ? streams : 0;
  if (scenario.gentle) return {10, 10, 20 * streams, 10 * spare_links};
  const unsigned rdma = scenario.has_rdma() ? 1 : 0;
  return {10,       10,           20 * streams, 10 * spare_links, 5 * rdma, 10 * (streams | rdma),
          5 * rdma, 10 * streams, 20 * rdma,    10 * rdma,        10,       rdma};
}

void Simulation::Strike() {
  static constexpr std::array kFaults{
      &Simulation::Stall,          &Simulation::Replay, &Simulation::ResetLane,
      &Simulation::CutSpareLink,   &Simulation::Stop,   &Simulation::Partition,
      &Simulation::TakePortDown,   &Simulation::Reset,  &Simulation::FailWork,
      &Simulation::FailAllocation, &Simulation::Crash,  &Simulation::Unplug};
  const auto fault = kFaults.at(faults_.Roll(random()));
  (this->*fault)(random().Between(0, hosts_.size() - 1));
}

void Simulation::MakeWeather() {
  world_.fabric().faults().datagram = [this](Bytes) -> model::Fate {
    if (std::exchange(datagrams_until_failure_, std::max(datagrams_until_failure_ - 1, 0)) == 1) {
      return {.status = IBV_WC_GENERAL_ERR};
    }
    const auto strikes = [this] {
      return std::cmp_less(random().Between(0, 99), world_.scenario().weather);
    };
    if (strikes()) return {.copies = 0};
    return {.copies = strikes() ? 2 : 1,
            .delay = Duration(strikes() ? random().Skewed(50'000'000) : 0)};
  };
}

void Simulation::Heal() {
  world_.Note("== the faults stop");
  while (!agenda_.empty()) agenda_.extract(agenda_.begin()).mapped()();
  world_.fabric().faults() = {};
  world_.network().ResetNothing();
  for (Node node = 0; node < hosts_.size(); ++node) {
    if (hosts_[node].process->shut_down()) hosts_[node].process->Exit();
    Boot(node);
    EXPECT_TRUE(hosts_[node].process->running() || hosts_[node].unplugged);
  }
}

void Simulation::ForAWhile(const char* what, Node node, const std::function<void(bool)>& toggle) {
  const Duration time(random().OneIn(3) ? random().Between(0, 40'000'000'000)
                                        : random().Skewed(5'000'000'000));
  world_.Note("!! n%d %s", node, what);
  toggle(true);
  agenda_.emplace(world_.now() + time, [=, this] {
    world_.Note("!! n%d no longer %s", node, what);
    toggle(false);
  });
}

void Simulation::DisturbAllOf(Node node) {
  for (Node other = 0; other < hosts_.size(); ++other) ledger_.Disturbed(node, other);
}

void Simulation::DisturbAll() {
  for (Node node = 0; node < hosts_.size(); ++node) DisturbAllOf(node);
}

void Simulation::Stall(Node node) {
  ForAWhile("computes", node, [this, node](bool on) { hosts_[node].stalls += on ? 1 : -1; });
}

void Simulation::Replay(Node) {
  world_.Note("!! old datagrams come again");
  world_.fabric().ReplayDatagrams();
}

void Simulation::ResetLane(Node) {
  world_.Note("!! a lane is reset");
  world_.network().ResetSurvivable(random().Between(0, 1000));
}

// Listeners are on link 0, so endpoints can always be opened.
void Simulation::CutSpareLink(Node node) {
  const auto link = static_cast<std::uint8_t>(random().Between(1, world_.scenario().links - 1));
  ForAWhile("sees a spare link cut", node,
            [this, link](bool on) { world_.network().Cut(link, on); });
}

void Simulation::Stop(Node node) {
  DisturbAllOf(node);
  ForAWhile("is stopped", node, [this, node](bool on) {
    hosts_[node].stalls += on ? 1 : -1;
    world_.StopThreads(node, on);
  });
}

void Simulation::Partition(Node node) {
  DisturbAllOf(node);
  ForAWhile("is cut off", node, [this, node](bool on) { world_.Isolate(node, on); });
}

void Simulation::TakePortDown(Node node) {
  DisturbAllOf(node);
  ForAWhile("has its port down", node, [this, node](bool on) {
    world_.fabric().SetPort(world_.scenario().devices[node].name, !on);
  });
}

void Simulation::Reset(Node) {
  DisturbAll();
  world_.Note("!! a stream will be reset");
  world_.network().ResetAt(random().Skewed(100'000));
}

void Simulation::FailWork(Node) {
  DisturbAll();
  model::Faults& faults = world_.fabric().faults();
  const int left = 1 + static_cast<int>(random().Skewed(60));
  const std::uint64_t how = random().Between(0, 3);
  world_.Note("!! work will fail in way %d", how);
  if (how == 0) {
    datagrams_until_failure_ = left;
  } else if (how == 1) {
    faults.refuses = [countdown = left](ibv_wr_opcode) mutable { return --countdown == 0; };
  } else if (how == 2) {
    faults.unacknowledged = [countdown = left]() mutable { return --countdown == 0; };
  } else {
    const auto status =
        OneOf(random(), {IBV_WC_RETRY_EXC_ERR, IBV_WC_REM_OP_ERR, IBV_WC_GENERAL_ERR,
                         IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_QP_OP_ERR});
    faults.work = [countdown = left, status](ibv_wr_opcode) mutable {
      return --countdown == 0 ? status : IBV_WC_SUCCESS;
    };
  }
}

void Simulation::FailAllocation(Node node) {
  DisturbAll();
  model::Fabric& fabric = world_.fabric();
  if (random().OneIn(2)) {
    world_.Note("!! an allocation will fail");
    fabric.faults().failing_allocation = fabric.tally().allocations + 1 + random().Skewed(20);
    return;
  }
  ForAWhile("has locked all memory", node, [&fabric](bool on) {
    fabric.faults().memlock_bytes = on ? fabric.tally().pinned_bytes : SIZE_MAX;
  });
}

// Killed, with no word to its peers; or else its worker is destroyed.
void Simulation::Crash(Node node) {
  if (!hosts_[node].process->running()) return;
  const bool killed = !random().OneIn(3);
  ForAWhile(killed ? "is dead" : "has exited", node, [this, node, killed](bool on) {
    if (!on) return Boot(node);
    if (killed) {
      world_.Isolate(node, true);
      world_.Kill(node);
    }
    hosts_[node].process->Exit();
    if (killed) world_.Isolate(node, false);
  });
}

void Simulation::Unplug(Node node) {
  if (std::exchange(hosts_[node].unplugged, true)) return;
  DisturbAllOf(node);
  world_.Note("!! n%d loses its device", node);
  world_.fabric().Unplug(world_.scenario().devices[node].name);
}

}  // namespace towline::simulation
