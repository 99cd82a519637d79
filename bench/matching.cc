// Matching one exact tag, among a few or many others that wait. Target: within 3x of each other.
#include "core/protocol/matching.h"

#include <benchmark/benchmark.h>

#include <vector>

namespace towline::core {
namespace {

constexpr EndpointId kSource{1};

// The next of `count` tags in an order that is neither the queue's nor the cache's.
Tag Scrambled(Tag tag, std::size_t count) { return (tag + 7919) % count; }
Tag InOrder(Tag tag, std::size_t count) { return tag + 1 == count ? 0 : tag + 1; }
// One tag again and again, behind all the others.
Tag Newest(Tag, std::size_t count) { return count - 1; }

template <Tag (*kNext)(Tag, std::size_t)>
void MatchPostedReceive(benchmark::State& state) {
  PostedReceives posted;
  std::vector<PostedEntry> entries(static_cast<std::size_t>(state.range(0)));
  for (Tag tag = 0; tag < entries.size(); ++tag) {
    entries[tag].filter = {.match = tag};
    posted.Add(entries[tag]);
  }
  Tag tag = entries.size() - 1;
  for ([[maybe_unused]] auto round : state) {
    tag = kNext(tag, entries.size());
    PostedEntry& match = *posted.Find(tag, kSource);
    posted.Remove(match);
    posted.Add(match);
  }
  for (PostedEntry& entry : entries) posted.Remove(entry);
}
BENCHMARK(MatchPostedReceive<InOrder>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchPostedReceive<Newest>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchPostedReceive<Scrambled>)->Arg(10)->Arg(100'000);

template <Tag (*kNext)(Tag, std::size_t)>
void MatchHeldMessage(benchmark::State& state) {
  HeldMessages held;
  std::vector<HeldEntry> entries(static_cast<std::size_t>(state.range(0)));
  for (Tag tag = 0; tag < entries.size(); ++tag) {
    entries[tag].tag = tag;
    entries[tag].source = kSource;
    held.Add(entries[tag]);
  }
  Tag tag = entries.size() - 1;
  for ([[maybe_unused]] auto round : state) {
    tag = kNext(tag, entries.size());
    HeldEntry& match = *held.Find({.match = tag});
    held.Remove(match);
    held.Add(match);
  }
  for (HeldEntry& entry : entries) held.Remove(entry);
}
BENCHMARK(MatchHeldMessage<InOrder>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchHeldMessage<Newest>)->Arg(10)->Arg(100'000);
BENCHMARK(MatchHeldMessage<Scrambled>)->Arg(10)->Arg(100'000);

}  // namespace
}  // namespace towline::core
