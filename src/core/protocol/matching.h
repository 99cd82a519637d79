// Tag matching: receives that wait for a message, and messages that wait for a receive.
//
// Both queues look at their oldest entry first, which is the match whenever traffic is in order.
// Only a miss builds the hash index, and each entry is indexed once. So the usual case never
// hashes, and the worst costs amortised constant time.
#pragma once

#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/base/intrusive_list.h"
#include "towline/types.h"

namespace towline::core {

struct Filter {
  bool Admits(Tag tag, EndpointId sender) const {
    return ((tag ^ match.tag) & match.mask) == 0 &&
           (source == EndpointId::kNone || source == sender);
  }

  TagMatch match = kAnyTag;
  EndpointId source = EndpointId::kNone;  // kNone: any.
};

struct ByAge;
struct ByKey;
struct ByKeyAndSource;

struct PostedEntry : ListLink<ByAge>, ListLink<ByKey> {
  Filter filter;
  std::uint64_t age = 0;  // Set when indexed.
};

class PostedReceives {
 public:
  void Add(PostedEntry& entry) { recent_.PushBack(entry); }
  void Remove(PostedEntry& entry) {
    Order::Remove(entry);
    if (Bucket::Linked(entry)) Unindex(entry);
  }

  PostedEntry* oldest() const { return indexed_.empty() ? recent_.front() : indexed_.front(); }

  // The oldest that admits the message. A miss costs one look-up for each mask in use.
  PostedEntry* Find(Tag tag, EndpointId source) {
    PostedEntry* first = oldest();
    return first == nullptr || first->filter.Admits(tag, source) ? first : Search(tag, source);
  }

 private:
  using Order = IntrusiveList<PostedEntry, ByAge>;
  using Bucket = IntrusiveList<PostedEntry, ByKey>;
  using Key = std::tuple<Tag, Tag, EndpointId>;  // Mask, masked tag, source.
  using Shape = std::pair<Tag, bool>;            // Mask, and whether it names a source.

  static Key KeyOf(const Filter& filter);
  static Shape ShapeOf(const Filter& filter);
  PostedEntry* Search(Tag tag, EndpointId source);
  void Unindex(PostedEntry& entry);

  Order indexed_;  // All older than recent_.
  Order recent_;
  absl::flat_hash_map<Key, Bucket> buckets_;
  absl::flat_hash_map<Shape, std::size_t> shapes_;
  std::uint64_t next_age_ = 0;
};

struct HeldEntry : ListLink<ByAge>, ListLink<ByKey>, ListLink<ByKeyAndSource> {
  Tag tag = 0;
  EndpointId source = EndpointId::kNone;
  std::uint64_t age = 0;  // Set when indexed.
};

class HeldMessages {
 public:
  void Add(HeldEntry& entry) { recent_.PushBack(entry); }
  void Remove(HeldEntry& entry) {
    Order::Remove(entry);
    if (IntrusiveList<HeldEntry, ByKey>::Linked(entry)) Unindex(entry);
  }

  HeldEntry* oldest() const { return indexed_.empty() ? recent_.front() : indexed_.front(); }

  // The oldest that the filter admits. It scans only if the mask ignores more than a few bits.
  HeldEntry* Find(const Filter& filter) {
    HeldEntry* first = oldest();
    return first == nullptr || filter.Admits(first->tag, first->source) ? first : Search(filter);
  }

 private:
  using Order = IntrusiveList<HeldEntry, ByAge>;

  // Hashes its entries only when it is asked, so a program whose receives all name their source, or
  // all do not, pays for one index of the two.
  template <typename Link>
  class Index {
   public:
    void Add(HeldEntry& entry) { unhashed_.PushBack(entry); }
    void Remove(HeldEntry& entry);
    HeldEntry* Oldest(Tag tag, EndpointId source);

   private:
    using Bucket = IntrusiveList<HeldEntry, Link>;
    using Key = std::pair<Tag, EndpointId>;

    static Key KeyOf(const HeldEntry& entry) {
      return {entry.tag, std::is_same_v<Link, ByKey> ? EndpointId::kNone : entry.source};
    }

    Bucket unhashed_;
    absl::flat_hash_map<Key, Bucket> buckets_;
  };

  HeldEntry* Search(const Filter& filter);
  HeldEntry* Scan(const Filter& filter);
  void Unindex(HeldEntry& entry);

  Order indexed_;  // All older than recent_.
  Order recent_;
  Index<ByKey> by_tag_;
  Index<ByKeyAndSource> by_source_;
  std::uint64_t next_age_ = 0;
};

}  // namespace towline::core
