// Several workers of one transport, driven by one thread.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "support/buffers.h"
#include "support/checks.h"
#include "support/memory_network.h"
#include "towline/towline.h"

namespace towline::test {

using namespace std::chrono_literals;  // NOLINT(*-using-namespace)

// A transport joins the conformance and regression suites by being named here.
inline const std::vector<std::string_view> kProcessTransports = {"tcp"};  // Between processes too.
inline const std::vector<std::string_view> kTransports = {"tcp", "memory"};

// Sizes, for the default settings.
inline constexpr std::size_t kEagerSize = 100;
inline constexpr std::size_t kRendezvousSize = 600 * kKiB;
// More than any transport buffers, so it cannot leave while its receiver stands still.
inline constexpr std::size_t kHugeSize = 48 * kMiB;

class Testbed {
 public:
  // The two ends of one connection.
  struct Link {
    Endpoint client;
    Endpoint server;
  };

  explicit Testbed(std::string_view transport, std::uint64_t random_stream = 0);

  // Stays on loopback, and logs warnings to log(). Lives until the test resets it or ends.
  Worker& AddWorker(WorkerOptions options = {});
  // Where to listen, on a port that is free.
  std::string any_port() const;
  // Through a listener that lasts only for this call. Both ends are open.
  Link Connect(Worker& client, Worker& server);

  // A paused worker makes no progress, like a process that computes.
  void Pause(Worker& worker) { paused_.insert(&worker); }
  void Resume(Worker& worker) { paused_.erase(&worker); }

  // Drives the workers until `done`. If that never comes, throws, which fails the test.
  void RunUntil(const std::function<bool()>& done,
                std::source_location caller = std::source_location::current());
  Completion Await(Request& request, std::source_location caller = std::source_location::current());
  Completion Await(Request&& request,  // NOLINT(*-not-moved)
                   std::source_location caller = std::source_location::current()) {
    return Await(request, caller);
  }
  void RunFor(Duration time);
  // Until nothing has happened for a moment. For showing that something does not happen; never for
  // waiting until something has.
  void RunUntilQuiet();
  // Lets time pass with no worker running.
  void Stall(Duration time);

  // On the workers' clock, which is virtual for the memory transport.
  Duration now() const;
  const std::string& log() const { return log_; }
  // Only for the memory transport.
  MemoryNetwork& network() { return network_.value(); }

 private:
  // Returns whether anything happened.
  bool Step();

  std::string transport_;
  std::optional<MemoryNetwork> network_;
  std::string log_;
  std::deque<Worker> workers_;
  std::set<const Worker*> paused_;
  Duration idle_since_{};
};

// Runs once for each transport.
class TransportTest : public testing::TestWithParam<std::string_view>, public Testbed {
 protected:
  TransportTest() : Testbed(GetParam()) {}
};

// The same, starting with two connected workers.
class PairTest : public TransportTest {
 protected:
  Worker& alice = AddWorker({.name = "alice"});
  Worker& bob = AddWorker({.name = "bob"});
  Link link = Connect(alice, bob);
  Endpoint& to_bob = link.client;
  Endpoint& to_alice = link.server;
};

}  // namespace towline::test

#define TOWLINE_RUN_ON(transports, Suite)                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(transports), \
                           [](const auto& run) { return std::string(run.param); })
