// Every run of the real engine with up to so many faults, from the first packet until all is quiet.
#include <gtest/gtest.h>

#include <iostream>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "ud/world.h"

namespace towline::test {
namespace {

// A depth-first search. A world cannot be copied, so going back means replaying the path.
class Explorer {
 public:
  Explorer(const Scenario& scenario, int faults) : scenario_(scenario), faults_(faults) {}

  void Run() {
    try {
      Visit(Replay());
    } catch (const std::logic_error& broken) {
      FAIL() << broken.what() << ", after:\n" << Trace();
    }
    EXPECT_GT(runs_, 0);
    std::cout << faults_ << " faults: " << seen_.size() << " states, " << runs_ << " at rest\n";
  }

 private:
  static constexpr std::size_t kLongestRun = 150;

  std::unique_ptr<World> Replay() const {
    auto world = std::make_unique<World>(scenario_, faults_);
    for (const World::Move move : path_) world->Make(move);
    return world;
  }

  void Visit(std::unique_ptr<World> world) {  // NOLINT(*-no-recursion)
    if (!seen_.insert(world->Fingerprint()).second) return;
    Require(path_.size() < kLongestRun, "it does not come to rest");
    const std::vector<World::Move> moves = world->Moves();
    if (moves.empty()) {
      world->CheckAtRest();
      ++runs_;
    }
    for (const World::Move move : moves) {
      if (world == nullptr) world = Replay();
      path_.push_back(move);
      world->Make(move);
      Visit(std::exchange(world, nullptr));
      path_.pop_back();
    }
  }

  std::string Trace() const {
    std::string trace;
    World world(scenario_, faults_);
    for (const World::Move& move : path_) {
      trace += world.Describe(move) + "\n";
      if (&move != &path_.back()) world.Make(move);  // That one may throw again.
    }
    return trace;
  }

  const Scenario scenario_;
  const int faults_;
  std::vector<World::Move> path_;
  absl::flat_hash_set<std::size_t> seen_;
  std::size_t runs_ = 0;
};

// The parameter is the number of faults.
class Explore : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Explore, testing::Values(1, 2, 3),
                         [](const auto& run) { return "faults_" + std::to_string(run.param); });

TEST_P(Explore, DataBothWays) { Explorer({.caller = {2, 1}, .callee = {1, 2}}, GetParam()).Run(); }

TEST_P(Explore, MoreThanTheFirstWindow) {
  Explorer({.caller = {4, 0}, .callee = {0, 4}}, GetParam()).Run();
}

TEST_P(Explore, CrossedConnections) {
  Explorer({.caller = {1, 0}, .callee = {0, 1}, .connections = 2}, GetParam()).Run();
}

TEST_P(Explore, ReconnectAtAnyMoment) {
  Explorer({.caller = {1, 1}, .callee = {1, 1}, .reconnects = true}, GetParam()).Run();
}

}  // namespace
}  // namespace towline::test
