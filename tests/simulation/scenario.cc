#include "simulation/scenario.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"

namespace towline::simulation {

using namespace std::chrono_literals;  // NOLINT(*-using-namespace)

namespace {

constexpr std::size_t kMostOutsideCrowd = 6;

void DrawTraffic(Random& random, Scenario& scenario) {
  if (scenario.crowd) {
    scenario.transports = OneOf(random, {"memory", "memory", "shm"});
    scenario.largest = OneOf<std::size_t>(random, {300, 5000});
    scenario.steps = static_cast<int>(random.Between(100, 400));
    return;
  }
  scenario.transports =
      OneOf(random, {"memory", "memory", "shm", "shm", "rc", "rc", "ud", "ud", "dc", "dc", "dc",
                     "shm,rc,ud,memory", "rc,memory", "dc,memory"});
  scenario.links = static_cast<std::uint8_t>(random.Between(1, 3));
  scenario.largest = OneOf<std::size_t>(random, {300, 5000, 5000, 70'000, 70'000, 300'000});
  if (random.OneIn(100)) scenario.largest = 1'200'000;
  scenario.steps = static_cast<int>(random.Between(20, scenario.largest > 5000 ? 300 : 900));
}

void DrawFloods(Random& random, Scenario& scenario) {
  if (!scenario.crowd && !random.OneIn(5)) return;
  scenario.floods = scenario.crowd ? scenario.workers.size() - 1 : random.Between(2, 12);
  scenario.flood_length = scenario.crowd ? 12 : 80;
  scenario.workers.front().unexpected_budget = 64 << 10;
}

}  // namespace

Scenario Scenario::Draw(Random& random, bool crowd) {
  Scenario scenario;
  scenario.crowd = crowd;
  DrawTraffic(random, scenario);
  scenario.atomics_by_nic =
      (scenario.transports == "rc" || scenario.transports == "dc") && random.OneIn(2);
  scenario.weather = OneOf(random, {0, 0, 2, 10});
  scenario.gentle = random.OneIn(3);

  const bool infiniband = random.OneIn(4);
  const bool mlx5 = random.OneIn(2);
  const bool soft = !mlx5 && random.OneIn(3);
  const std::size_t most = random.OneIn(4) ? kMostOutsideCrowd : 3;
  const std::size_t nodes = crowd ? random.Between(100, 300) : random.Between(2, most);
  if (scenario.Has("shm")) scenario.nodes_per_host = scenario.has_rdma() ? 2 : nodes;
  for (std::size_t node = 0; node < nodes; ++node) {
    const std::string device = absl::StrFormat("model%d", node);
    scenario.devices.push_back({.name = device,
                                .infiniband = infiniband,
                                .mtu = !mlx5 && random.OneIn(3) ? IBV_MTU_2048 : IBV_MTU_1024,
                                .responder_depth = OneOf(random, {1, 16}),
                                .max_message = OneOf(random, {1U << 16, 1U << 30}),
                                .soft = soft,
                                .dc = mlx5 ? model::Dc::kWorks : model::Dc::kNone});
    scenario.workers.push_back(
        {.transports = scenario.transports,
         .devices = scenario.has_rdma() ? "lo," + device : "lo",
         .log = LogLevel::kInfo,
         .unexpected_budget = OneOf<std::uint64_t>(random, {64 << 10, 1 << 20, 64 << 20}),
         .eager_limit = OneOf<std::uint64_t>(random, {0, 200, 4096, 256 << 10}),
         .peer_timeout = scenario.gentle ? 20s : 3s,
         .rc_peers = OneOf(random, {1, 64}),
         .dc_initiators = OneOf(random, {1, 2, 8}),
         .dc_back_end = mlx5 ? DcBackEnd::kMlx5 : DcBackEnd::kRc});
  }
  DrawFloods(random, scenario);
  return scenario;
}

std::string Scenario::ToString() const {
  std::string text =
      absl::StrFormat("%d nodes, %s%s, %d steps, up to %d bytes, weather %d%%", workers.size(),
                      transports, gentle ? ", gentle" : "", steps, largest, weather);
  for (const WorkerOptions& worker :
       std::span(workers).first(std::min(workers.size(), kMostOutsideCrowd))) {
    absl::StrAppendFormat(&text, "; budget %d, eager %d, %d initiators", *worker.unexpected_budget,
                          *worker.eager_limit, *worker.dc_initiators);
  }
  return text;
}

Dice::Dice(Random& random, std::vector<unsigned> weights) : sums_(std::move(weights)) {
  for (unsigned& weight : sums_) weight *= OneOf(random, {0U, 1U, 1U, 1U, 4U});
  sums_.front() += 1;
  std::partial_sum(sums_.begin(), sums_.end(), sums_.begin());
}

std::size_t Dice::Roll(Random& random) const {
  const auto drawn = std::ranges::lower_bound(sums_, random.Between(1, sums_.back()));
  return static_cast<std::size_t>(drawn - sums_.begin());
}

}  // namespace towline::simulation
