#pragma once

#include "support/fixed_system.h"
#include "support/testbed.h"

namespace towline::test {

// Workers that live for one input, on a virtual clock. Nothing leaves the process.
class FuzzBed : FixedSystem, public Testbed {
 public:
  explicit FuzzBed(std::string_view transport)
      : Testbed(transport, 0,
                {{.name = "one", .mtu = IBV_MTU_1024}, {.name = "other", .mtu = IBV_MTU_1024}}) {}

  Worker& Add(WorkerOptions options = {}) {
    options.log = LogLevel::kOff;
    options.peer_timeout = options.connect_timeout = options.close_timeout = 3s;
    return *workers_.emplace_back(&AddWorker(std::move(options)));
  }

  // Until they are quiet, or a while if they never are.
  void Settle() {
    for (int round = 0; round < 50 && Step(); ++round) {
    }
  }
  // In steps that double, because inputs should be quick.
  void RunFor(Duration time, const std::function<bool()>& done) {
    for (Duration step = 100us; !done() && time > 0s;
         time -= step, step = std::min<Duration>(2 * step, 400ms)) {
      Settle();
      Stall(step);
    }
  }

  void ExpectNothingLeft() {
    for (Worker* worker : workers_) {
      worker->Shutdown();
      worker->Progress();
      const WorkerCounters counters = worker->counters();
      EXPECT_EQ(counters.endpoints + counters.pending_operations + counters.held_bytes, 0);
    }
  }

 private:
  std::vector<Worker*> workers_;
};

}  // namespace towline::test
