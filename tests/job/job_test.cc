// Joining a job with no launcher.
#include "support/ranks.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

TEST(Job, OfOneReachesItselfAndNoOther) {
  EXPECT_OK(Ranks()
                .Start(0, 1, kForever,
                       [](Job& job) {
                         EXPECT_FAILS(job.Connect(1), Code::kInvalidArgument);
                         EXPECT_FALSE(job.host(0).empty());
                         EXPECT_TRUE(job.host(1).empty());
                         return Ranks::PassRound(job);
                       })
                .get());
}

TEST(Job, AnEmptyOneFailsEachCall) {
  EXPECT_FAILS(Job().Connect(0), Code::kStaleHandle);
  EXPECT_FAILS(Job().Leave(), Code::kStaleHandle);
}

TEST(Job, ConnectsToNobodyUntilAsked) {
  const Ranks ranks;
  const auto body = [](Job& job) {
    EXPECT_EQ(job.worker().counters().endpoints, 0);
    const EndpointId first = Must(job.Connect(job.rank())).id();
    EXPECT_EQ(Must(job.Connect(job.rank())).id(), first);
    return job.Leave();
  };
  auto other = ranks.Start(1, 2, 2min, body);
  EXPECT_OK(ranks.Start(0, 2, 2min, body).get());
  EXPECT_OK(other.get());
}

TEST(Job, KeepsWhatARankSentBeforeItLeft) {
  const Ranks ranks;
  auto sender = ranks.Start(1, 2, 2min, [](Job& job) {
    EXPECT_OK(Must(job.Connect(0)).Send(5).Wait());
    return job.Leave();
  });
  const auto receive_late = [](Job& job) {
    while (!job.worker().Probe(5).ok() || job.worker().counters().endpoints != 0) {
      job.worker().Wait();
    }
    Endpoint gone = Must(job.Connect(1));
    EXPECT_OK(gone.Receive(5).Wait());
    EXPECT_FAILS(gone.Receive(5).Wait(), Code::kPeerClosed);
    return job.Leave();
  };
  EXPECT_OK(ranks.Start(0, 2, 2min, receive_late).get());
  EXPECT_OK(sender.get());
}

void ExpectAllTold(const std::vector<std::pair<std::size_t, std::size_t>>& claims, Code code,
                   std::string_view what) {
  const Ranks ranks;
  std::vector<std::future<Status>> outcomes;
  outcomes.reserve(claims.size());
  for (const auto& [rank, size] : claims) outcomes.push_back(ranks.Start(rank, size, 4s));
  for (auto& outcome : outcomes) {
    const Status status = outcome.get();
    EXPECT_FAILS(status, code);
    EXPECT_CONTAINS(status.message(), what);
  }
}

TEST(Job, NamesTwoRanksWithOneNumber) {
  ExpectAllTold({{0, 4}, {2, 4}, {1, 4}, {2, 4}}, Code::kInvalidArgument,
                "two processes are rank 2");
  ExpectAllTold({{0, 3}, {0, 3}, {1, 3}}, Code::kInvalidArgument, "two processes are rank 0");
}

TEST(Job, NamesARankWithAnotherSize) {
  ExpectAllTold({{0, 3}, {1, 3}, {2, 5}}, Code::kInvalidArgument,
                "has a job of 5 ranks, and rank 0 of 3");
}

TEST(Job, NamesMissingRanksInRanges) {
  ExpectAllTold({{0, 900}, {2, 900}, {6, 900}}, Code::kDeadline,
                "ranks 1, 3-5, 7-899 did not join");
}

TEST(Job, ARankThatComesAfterAContradictionIsToldOfIt) {
  const Ranks ranks;
  auto root = ranks.Start(0, 2, 4s);
  for (const std::size_t rank : {2U, 1U, 3U}) {
    EXPECT_CONTAINS(ranks.Start(rank, 4).get().message(), "rank 2, on");
  }
  EXPECT_FAILS(root.get(), Code::kInvalidArgument);
}

TEST(Job, BadOptionsAreNamedAtOnce) {
  const auto message = [](const JobOptions& options) {
    return std::string(Job::Join(options).status().message());
  };
  EXPECT_CONTAINS(message({}), "in no job");
  EXPECT_CONTAINS(message({.rank = 0}), "TOWLINE_SIZE and TOWLINE_ROOT: not set");
  EXPECT_CONTAINS(message({4, 4, "127.0.0.1:1"}), "TOWLINE_RANK: 4 is not from 0 to 3");
  EXPECT_CONTAINS(message({0, 4097, "127.0.0.1:1"}), "from 1 to 4096");
  EXPECT_CONTAINS(message({0, 2, "127.0.0.1:1", 0s}), "TOWLINE_JOIN_TIMEOUT");
  for (const std::size_t rank : {0U, 1U}) {
    for (const std::string root : {"localhost", "localhost:0"}) {
      EXPECT_CONTAINS(message({rank, 2, root, 1min, {.devices = "lo"}}),
                      "TOWLINE_ROOT: \"" + root + "\" has no port");
    }
    EXPECT_CONTAINS(message({rank, 2, "rc://localhost:1", 1min, {.devices = "lo"}}),
                    "ranks meet over TCP");
    EXPECT_CONTAINS(message({rank, 2, "*:1", 1min, {.devices = "lo"}}), "names no host");
  }
}

}  // namespace
}  // namespace towline::test
