// Matching one exact tag, among a few or many others that wait. Target: within 3x of each other.
#include "core/protocol/matching.h"

#include <benchmark/benchmark.h>

#include <vector>

#include "absl/hash/hash.h"

namespace towline::core {
namespace {

constexpr EndpointId kSource{1};

// Each of these picks the tag of a round, below `count`.
Tag InOrder(Tag round, std::size_t count) { return round % count; }
Tag Scrambled(Tag round, std::size_t count) { return absl::HashOf(round) % count; }
// One tag again and again, behind all the others.
Tag Newest(Tag, std::size_t count) { return count - 1; }

template <Tag (*kPick)(Tag, std::size_t)>
void MatchPostedReceive(benchmark::State& state) {
  PostedQueue posted;
  std::vector<PostedEntry> entries(static_cast<std::size_t>(state.range(0)));
  for (Tag tag = 0; tag < entries.size(); ++tag) {
    entries[tag].filter = {.match = tag};
    posted.Add(entries[tag]);
  }
  for (Tag round = 0; state.KeepRunning(); ++round) {
    const Tag tag = kPick(round, entries.size());
    PostedEntry& match = *posted.Find(tag, kSource);
    posted.Remove(match);
    posted.Add(match);
  }
  for (PostedEntry& entry : entries) posted.Remove(entry);
}
BENCHMARK(MatchPostedReceive<InOrder>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchPostedReceive<Newest>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchPostedReceive<Scrambled>)->Arg(10)->Arg(100'000);

template <Tag (*kPick)(Tag, std::size_t), Tag kMask = ~Tag{0}>
void MatchHeldMessage(benchmark::State& state) {
  UnexpectedQueue held;
  std::vector<UnexpectedEntry> entries(static_cast<std::size_t>(state.range(0)));
  for (Tag tag = 0; tag < entries.size(); ++tag) {
    entries[tag].tag = tag;
    entries[tag].source = kSource;
    entries[tag].age = tag;
    held.Add(entries[tag]);
  }
  for (Tag round = 0; state.KeepRunning(); ++round) {
    const Tag tag = kPick(round, entries.size());
    UnexpectedEntry& match = *held.Find({.match = {tag, kMask}});
    held.Remove(match);
    match.age = entries.size() + round;
    held.Add(match);
  }
  for (UnexpectedEntry& entry : entries) held.Remove(entry);
}
BENCHMARK(MatchHeldMessage<InOrder>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchHeldMessage<Newest>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchHeldMessage<Scrambled>)->Arg(10)->Arg(100'000);
// As under MPI, with two flags in the tag.
BENCHMARK(MatchHeldMessage<Newest, ~Tag{0} / 4>)->Arg(10)->Arg(100'000);

}  // namespace
}  // namespace towline::core
