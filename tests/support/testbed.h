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
#include "support/placed_buffer.h"
#include "towline/towline.h"
#include "verbs_model/fabric.h"

namespace towline::test {

using namespace std::chrono_literals;  // NOLINT(*-using-namespace)

// The RDMA devices in TOWLINE_TEST_DEVICES. Workers take them in turn.
std::vector<std::string> RdmaDevices();

// A transport joins the conformance and regression suites by being named in these. RDMA runs on
// RdmaDevices(), if there are any. After the transport, a name may have these words:
//   model   It runs on tests/verbs_model.
//   rough   With a RoughNetwork, between ports of different MTUs.
//   soft    The model has soft-RoCE's oddities.
//   mlx5    DC has that back end.
//   lean    DC has one initiator, and each worker a peer that never polls.
//   tight   Each worker may lock 8 MiB, as Linux allows by default.
//   striped RC has three queue pairs for RDMA work.
//   shared  Each worker is shared.
//   thread  Each worker has a progress thread. It runs only within Await, so that a test still
//           finds things as it left them, and there it does nearly all of the work.
//   cuda    Each placed::Buffer is on a GPU. With `varied`, each is somewhere else. The RDMA model
//           reaches that memory only with `peermem` or `dmabuf`.
//   mixed   Workers choose by themselves, among all transports. The first two are placed so that
//           they take the named one, and the rest so that they take the others.
// A name may also have one of model::Profiles().
std::vector<std::string_view> ProcessTransports();  // Between processes too.
std::vector<std::string_view> Transports();
std::vector<std::string_view> ProfileTransports();  // These are among Transports().
std::vector<std::string_view> TransportsOf(std::string_view kind);
std::vector<std::string_view> Named(const auto*... names) { return {names...}; }

// Of every twenty datagrams it loses one, doubles one and delays one.
std::function<model::Fate(Bytes)> RoughNetwork(std::uint64_t random_stream = 0);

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

  // The model has two ordinary devices, unless it is given others.
  explicit Testbed(std::string_view transport, std::uint64_t random_stream = 0,
                   std::vector<model::DeviceSpec> model_devices = {{"model0"}, {"model1"}});

  Testbed(const Testbed&) = delete;
  Testbed& operator=(const Testbed&) = delete;
  ~Testbed() { placed::SetPlacement(placed::Placement::kHost); }

  // As Endpoint::transport has it.
  std::string_view transport() const;
  bool Has(std::string_view word) const { return transport_.find(word) != std::string::npos; }
  // Real or modelled; none for other transports.
  const std::vector<std::string>& rdma_devices() const { return rdma_devices_; }
  // Of a send of kHugeSize that ends in mid-flight. By CUDA IPC its receiver may have all at once.
  Delivery delivery_in_mid_flight() const {
    return uses_ipc() ? Delivery::kUnknown : Delivery::kNotDelivered;
  }
  bool uses_ipc() const { return transport() == "shm" && Has("cuda") && !Has("varied"); }
  bool uses_real_ipc() const;
  // Whether the network between RdmaDevices() drops packets: TOWLINE_TEST_LOSSY is set.
  static bool lossy();

  // Stays on loopback, and logs warnings to log(). Lives until the test resets it or ends.
  Worker& AddWorker(WorkerOptions options = {}, std::optional<core::HostId> host = {});
  Result<Worker> TryWorker(WorkerOptions options = {}, std::optional<core::HostId> host = {});
  // Where to listen, on a port that is free.
  std::string any_port() const;
  // Through a listener that lasts only for this call. Both ends are open.
  Link Connect(Worker& client, Worker& server);

  // Sends one message, and checks that it arrives whole.
  void ExpectTraffic(Endpoint& from, Endpoint& to, std::size_t size = kEagerSize);

  // A paused worker makes no progress, like a process that computes.
  void Pause(Worker& worker) { paused_.insert(&worker); }
  void Resume(Worker& worker) { paused_.erase(&worker); }

  // For a worker that has a progress thread. The model and the virtual clock are for one thread at
  // a time, so with those a test must have the threads take turns.
  static void StopProgressThread(const Worker& worker);
  static void StartProgressThread(const Worker& worker);

  // It is called before each Progress, for workers that live in different network namespaces.
  void OnTurn(std::function<void(const Worker&)> enter) { on_turn_ = std::move(enter); }

  // One Progress of each. Returns whether anything happened.
  bool Step();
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
  // Until all that `to` has credit for has reached `receiver`, and no more credit is on its way.
  void RunUntilOutOfCredit(Endpoint& to, Worker& receiver);
  // Lets time pass with no worker running.
  void Stall(Duration time);

  // On the workers' clock, which is virtual for the memory transport and the model.
  Duration now() const;
  bool has_virtual_clock() const { return network_.has_value(); }
  const std::string& log() const { return log_; }
  // The log is then no longer printed.
  void Quieten() { quiet_ = true; }
  // Only for the memory transport.
  MemoryNetwork& network() { return network_.value(); }
  model::Fabric& fabric() { return fabric_.value(); }

 private:
  void BuildFabric(std::vector<model::DeviceSpec> model_devices, std::uint64_t random_stream);
  void AwaitBesideThreads(const Request& request, std::source_location caller);
  void ApplyWords(WorkerOptions& options) const;
  void PlaceInMixture(WorkerOptions& options, core::Platform& platform) const;

  std::string transport_;
  std::optional<MemoryNetwork> network_;
  std::optional<model::Fabric> fabric_;
  std::vector<std::string> rdma_devices_;
  std::string log_;
  bool quiet_ = false;
  std::deque<Worker> workers_;
  std::set<const Worker*> paused_;
  std::function<void(const Worker&)> on_turn_;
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

#define TOWLINE_NEEDS_MID_FLIGHT() \
  if (uses_real_ipc()) GTEST_SKIP() << "A real GPU ends this copy before a test can interrupt it."

#define TOWLINE_RUN_ON(transports, Suite)                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(transports), \
                           [](const auto& run) { return std::string(run.param); })
