#include "core/protocol/matching.h"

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

PostedReceives::Key PostedReceives::KeyOf(const Filter& filter) {
  return {filter.match.mask, filter.match.tag & filter.match.mask, filter.source};
}

PostedReceives::Shape PostedReceives::ShapeOf(const Filter& filter) {
  return {filter.match.mask, filter.source != EndpointId::kNone};
}

PostedEntry* PostedReceives::Search(Tag tag, EndpointId source) {
  for (PostedEntry& entry : recent_) {
    entry.age = next_age_++;
    indexed_.PushBack(entry);
    buckets_[KeyOf(entry.filter)].PushBack(entry);
    ++shapes_[ShapeOf(entry.filter)];
  }
  PostedEntry* best = nullptr;
  for (const auto& [shape, users] : shapes_) {
    const auto [mask, directed] = shape;
    PostedEntry* candidate =
        OldestIn(buckets_, {mask, tag & mask, directed ? source : EndpointId::kNone});
    if (candidate != nullptr && (best == nullptr || candidate->age < best->age)) best = candidate;
  }
  return best;
}

void PostedReceives::Unindex(PostedEntry& entry) {
  RemoveFrom(buckets_, KeyOf(entry.filter), entry);
  const auto shape = shapes_.find(ShapeOf(entry.filter));
  if (--shape->second == 0) shapes_.erase(shape);
}

template <typename Link>
void HeldMessages::Index<Link>::Remove(HeldEntry& entry) {
  if (buckets_.empty()) return Bucket::Remove(entry);
  RemoveFrom(buckets_, KeyOf(entry), entry);
}

template <typename Link>
HeldEntry* HeldMessages::Index<Link>::Oldest(Tag tag, EndpointId source) {
  for (HeldEntry& entry : unhashed_) buckets_[KeyOf(entry)].PushBack(entry);
  return OldestIn(buckets_, {tag, source});
}

HeldEntry* HeldMessages::Search(const Filter& filter) {
  const Tag ignored = ~filter.match.mask;
  if (std::popcount(ignored) > kMaxIgnoredBits) return Scan(filter);
  for (HeldEntry& entry : recent_) {
    entry.age = next_age_++;
    indexed_.PushBack(entry);
    by_tag_.Add(entry);
    by_source_.Add(entry);
  }
  HeldEntry* best = nullptr;
  // Through every value of the ignored bits.
  for (Tag bits = ignored;; bits = (bits - 1) & ignored) {
    const Tag tag = (filter.match.tag & ~ignored) | bits;
    HeldEntry* candidate = filter.source == EndpointId::kNone
                               ? by_tag_.Oldest(tag, filter.source)
                               : by_source_.Oldest(tag, filter.source);
    if (candidate != nullptr && (best == nullptr || candidate->age < best->age)) best = candidate;
    if (bits == 0) return best;
  }
}

HeldEntry* HeldMessages::Scan(const Filter& filter) {
  for (Order* order : {&indexed_, &recent_}) {
    for (HeldEntry& entry : *order) {
      if (filter.Admits(entry.tag, entry.source)) return &entry;
    }
  }
  return nullptr;
}

void HeldMessages::Unindex(HeldEntry& entry) {
  by_tag_.Remove(entry);
  by_source_.Remove(entry);
}

}  // namespace towline::core
