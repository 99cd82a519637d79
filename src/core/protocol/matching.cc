#include "core/protocol/matching.h"

#include <algorithm>
#include <bit>

namespace towline::core {
namespace {

// An MPI library keeps a few flags in each tag, and ignores them in every receive.
constexpr int kMaxIgnoredBits = 4;

template <typename Map>
auto* OldestIn(Map& buckets, const typename Map::key_type& key) {
  const auto bucket = buckets.find(key);
  return bucket == buckets.end() ? nullptr : bucket->second.front();
}

template <typename Map, typename Entry>
void RemoveFrom(Map& buckets, const typename Map::key_type& key, Entry& entry) {
  Map::mapped_type::Remove(entry);
  const auto bucket = buckets.find(key);
  if (bucket != buckets.end() && bucket->second.empty()) buckets.erase(bucket);
}

}  // namespace

PostedQueue::Key PostedQueue::KeyOf(const Filter& filter) {
  return {filter.match.mask, filter.match.tag & filter.match.mask, filter.source};
}

PostedQueue::Shape PostedQueue::ShapeOf(const Filter& filter) {
  return {filter.match.mask, filter.source != EndpointId::kNone};
}

auto PostedQueue::FindShape(const Filter& filter) -> Shapes::iterator {
  return std::ranges::find(shapes_, ShapeOf(filter), &Shapes::value_type::first);
}

PostedEntry* PostedQueue::Search(Tag tag, EndpointId source) {
  PostedEntry* best = nullptr;
  ForEachAdmitting(tag, source, [&best](PostedEntry& candidate) {
    if (best == nullptr || candidate.age < best->age) best = &candidate;
  });
  return best;
}

void PostedQueue::ForEachAdmitting(Tag tag, EndpointId source,
                                   absl::FunctionRef<void(PostedEntry&)> visit) {
  for (auto at = order_.FirstOfTailNotIn<ByKey>(); at != order_.end(); ++at) {
    PostedEntry& entry = *at;
    // What may run out of memory comes first.
    auto shape = FindShape(entry.filter);
    if (shape == shapes_.end()) shape = shapes_.emplace(shape, ShapeOf(entry.filter), 0);
    buckets_[KeyOf(entry.filter)].PushBack(entry);
    ++shape->second;
    entry.age = next_age_++;
  }
  for (const auto& [shape, users] : shapes_) {
    const auto [mask, directed] = shape;
    PostedEntry* candidate =
        OldestIn(buckets_, {mask, tag & mask, directed ? source : EndpointId::kNone});
    if (candidate != nullptr) visit(*candidate);
  }
}

void PostedQueue::ForEach(absl::FunctionRef<void(PostedEntry&)> visit) {
  for (PostedEntry& entry : order_) visit(entry);
}

void PostedQueue::Unindex(PostedEntry& entry) {
  RemoveFrom(buckets_, KeyOf(entry.filter), entry);
  const auto shape = FindShape(entry.filter);
  if (--shape->second == 0) shapes_.erase(shape);
}

void SortedMessages::Add(UnexpectedEntry& entry) {
  by_age_.emplace(entry.age, &entry);
  by_tag_.emplace(std::pair(entry.tag, entry.age), &entry);
}

void SortedMessages::Remove(UnexpectedEntry& entry) {
  const auto found = by_age_.find(entry.age);
  if (found == by_age_.end() || found->second != &entry) return;
  by_age_.erase(found);
  by_tag_.erase({entry.tag, entry.age});
}

UnexpectedEntry* SortedMessages::WithAge(std::uint64_t age) const {
  const auto found = by_age_.find(age);
  return found == by_age_.end() ? nullptr : found->second;
}

UnexpectedEntry* SortedMessages::Find(Filter filter) const {
  if (filter.match.mask != ~Tag{0}) {
    for (const auto& [age, entry] : by_age_) {
      if (filter.Admits(entry->tag, entry->source)) return entry;
    }
    return nullptr;
  }
  const Tag tag = filter.match.tag;
  for (auto at = by_tag_.lower_bound({tag, 0}); at != by_tag_.end() && at->first.first == tag;
       ++at) {
    if (filter.Admits(tag, at->second->source)) return at->second;
  }
  return nullptr;
}

std::vector<UnexpectedEntry*> SortedMessages::FindAll(const Filter& filter,
                                                      std::size_t limit) const {
  std::vector<UnexpectedEntry*> found;
  for (const auto& [age, entry] : by_age_) {
    if (found.size() == limit) break;
    if (filter.Admits(entry->tag, entry->source)) found.push_back(entry);
  }
  return found;
}

template <typename Link>
void UnexpectedQueue::Index<Link>::Remove(UnexpectedEntry& entry) {
  if (buckets_.empty()) return Bucket::Remove(entry);
  RemoveFrom(buckets_, KeyOf(entry.tag, entry.source), entry);
}

template <typename Link>
auto UnexpectedQueue::Index<Link>::Find(Tag tag, EndpointId source) -> Bucket* {
  for (UnexpectedEntry& entry : unhashed_) buckets_[KeyOf(entry.tag, entry.source)].PushBack(entry);
  const auto bucket = buckets_.find(KeyOf(tag, source));
  return bucket == buckets_.end() ? nullptr : &bucket->second;
}

template <typename Visit>
void UnexpectedQueue::ForEachList(const Filter& filter, Visit visit) {
  for (auto at = order_.FirstOfTailNotIn<ByKey>(); at != order_.end(); ++at) {
    by_tag_.Add(*at);
    by_tag_and_source_.Add(*at);
    by_source_.Add(*at);
  }
  const auto visit_in = [&](auto& index, Tag tag) {
    if (auto* bucket = index.Find(tag, filter.source)) visit(*bucket);
  };
  const bool any_source = filter.source == EndpointId::kNone;
  const Tag ignored = ~filter.match.mask;
  if (std::popcount(ignored) > kMaxIgnoredBits) {
    return any_source ? visit(order_) : visit_in(by_source_, 0);
  }
  // Through every value of the ignored bits.
  for (Tag bits = ignored;; bits = (bits - 1) & ignored) {
    const Tag tag = (filter.match.tag & ~ignored) | bits;
    any_source ? visit_in(by_tag_, tag) : visit_in(by_tag_and_source_, tag);
    if (bits == 0) return;
  }
}

UnexpectedEntry* UnexpectedQueue::Search(TagMatch match, EndpointId source) {
  const Filter filter{match, source};
  UnexpectedEntry* best = nullptr;
  ForEachList(filter, [&](auto& list) {
    for (UnexpectedEntry& entry : list) {
      if (!filter.Admits(entry.tag, entry.source)) continue;
      best = Older(best, &entry);
      return;
    }
  });
  return best;
}

std::vector<UnexpectedEntry*> UnexpectedQueue::Oldest(std::size_t count) {
  std::vector<UnexpectedEntry*> found = restored_.FindAll({}, count);
  const std::size_t enough = found.size() + count;
  for (auto at = order_.begin(); at != order_.end() && found.size() < enough; ++at) {
    found.push_back(&*at);
  }
  std::ranges::sort(found, {}, &UnexpectedEntry::age);
  found.resize(std::min(found.size(), count));
  return found;
}

std::vector<UnexpectedEntry*> UnexpectedQueue::FindAll(const Filter& filter) {
  std::vector<UnexpectedEntry*> found = restored_.FindAll(filter);
  ForEachList(filter, [&](auto& list) {
    for (UnexpectedEntry& entry : list) {
      if (filter.Admits(entry.tag, entry.source)) found.push_back(&entry);
    }
  });
  return found;
}

void UnexpectedQueue::Unindex(UnexpectedEntry& entry) {
  by_tag_.Remove(entry);
  by_tag_and_source_.Remove(entry);
  by_source_.Remove(entry);
}

}  // namespace towline::core
