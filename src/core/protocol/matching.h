// Tag matching: receives that wait for a message, and messages that wait for a receive.
//
// Both queues look at their oldest entry first, which is the match whenever traffic is in order.
// Only a miss builds the hash index, and each entry is indexed once. So the usual case never
// hashes, and the worst costs amortised constant time.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/hash_table.h"
#include "core/base/intrusive_list.h"
#include "towline/types.h"

namespace towline::core {

// The messages that a receive or probe asks for.
struct Filter {
  bool Admits(Tag tag, EndpointId sender) const {
    return ((tag ^ match.tag) & match.mask) == 0 &&
           (source == EndpointId::kNone || source == sender);
  }

  TagMatch match = kAnyTag;
  EndpointId source = EndpointId::kNone;  // kNone: any.
};

// The roles of an entry's links.
struct ByAge;
struct ByKey;
struct ByKeyAndSource;
struct BySource;

// What a PostedQueue knows of a receive.
struct PostedEntry : ListLink<ByAge>, ListLink<ByKey> {
  PostedEntry() = default;
  // Field by field: a copy of the whole would stall on the stores that have just filled it.
  explicit PostedEntry(const Filter& wanted)
      : filter{{wanted.match.tag, wanted.match.mask}, wanted.source} {}

  Filter filter;
  std::uint64_t age = 0;  // Set when indexed.
};

// Receives that wait for a message.
class PostedQueue {
 public:
  void Add(PostedEntry& entry) { order_.PushBack(entry); }
  void Remove(PostedEntry& entry) {
    Order::Remove(entry);
    if (Bucket::Linked(entry)) Unindex(entry);
  }

  PostedEntry* oldest() const { return order_.front(); }

  // The oldest that admits the message. A miss costs one look-up for each mask in use.
  [[gnu::always_inline]] PostedEntry* Find(Tag tag, EndpointId source) {
    PostedEntry* first = oldest();
    return first == nullptr || first->filter.Admits(tag, source) ? first : Search(tag, source);
  }
  // Visits the oldest entry of each filter that admits the message.
  void ForEachAdmitting(Tag tag, EndpointId source, absl::FunctionRef<void(PostedEntry&)> visit);
  // Oldest first.
  void ForEach(absl::FunctionRef<void(PostedEntry&)> visit);

 private:
  using Order = IntrusiveList<PostedEntry, ByAge>;
  using Bucket = IntrusiveList<PostedEntry, ByKey>;
  using Key = std::tuple<Tag, Tag, EndpointId>;  // Mask, masked tag, source.
  using Shape = std::pair<Tag, bool>;            // Mask, and whether it names a source.
  using Shapes = std::vector<std::pair<Shape, std::size_t>>;  // With the entries that have each.

  static Key KeyOf(const Filter& filter);
  static Shape ShapeOf(const Filter& filter);
  Shapes::iterator FindShape(const Filter& filter);
  PostedEntry* Search(Tag tag, EndpointId source);
  void Unindex(PostedEntry& entry);

  Order order_;  // Those that are in a bucket come before all that are not.
  FlatMap<Key, Bucket> buckets_;
  Shapes shapes_;
  std::uint64_t next_age_ = 0;
};

// What an UnexpectedQueue knows of a message.
struct UnexpectedEntry : ListLink<ByAge>,
                         ListLink<ByKey>,
                         ListLink<ByKeyAndSource>,
                         ListLink<BySource> {
  Tag tag = 0;
  EndpointId source = EndpointId::kNone;
  std::uint64_t age = 0;  // The older of two has the lower.
};

// Unexpected messages in order of age, whatever order they are added in. It is slower than
// UnexpectedQueue's own list.
class SortedMessages {
 public:
  bool empty() const { return by_age_.empty(); }
  void Add(UnexpectedEntry& entry);
  // Does nothing if it is not here.
  void Remove(UnexpectedEntry& entry);
  UnexpectedEntry* WithAge(std::uint64_t age) const;
  // The oldest that the filter admits. It scans unless the mask is full.
  UnexpectedEntry* Find(Filter filter) const;
  // Oldest first.
  std::vector<UnexpectedEntry*> FindAll(const Filter& filter, std::size_t limit = SIZE_MAX) const;

 private:
  std::map<std::uint64_t, UnexpectedEntry*> by_age_;
  std::map<std::pair<Tag, std::uint64_t>, UnexpectedEntry*> by_tag_;
};

// Messages that wait for a receive.
class UnexpectedQueue {
 public:
  // It must be the youngest.
  void Add(UnexpectedEntry& entry) { order_.PushBack(entry); }
  // Puts one back in the place that its age gives it.
  void Restore(UnexpectedEntry& entry) { restored_.Add(entry); }
  // Does nothing if it is not here.
  void Remove(UnexpectedEntry& entry) {
    Order::Remove(entry);
    if (IntrusiveList<UnexpectedEntry, ByKey>::Linked(entry)) Unindex(entry);
    if (!restored_.empty()) restored_.Remove(entry);
  }

  // The oldest that the filter admits. If the mask ignores more than a few bits it scans the
  // messages, but only those of the source that the filter names.
  [[gnu::always_inline]] UnexpectedEntry* Find(const Filter& filter) {
    if (!restored_.empty()) [[unlikely]] {
      return FindAnywhere(filter.match, filter.source);
    }
    return FindListed(filter);
  }
  // The oldest few, oldest first.
  std::vector<UnexpectedEntry*> Oldest(std::size_t count);
  // In no particular order, and in time that is linear whatever the mask.
  std::vector<UnexpectedEntry*> FindAll(const Filter& filter);

 private:
  using Order = IntrusiveList<UnexpectedEntry, ByAge>;

  // Hashes its entries only on demand, so a program pays only for the indexes that it uses.
  template <typename Link>
  class Index {
   public:
    using Bucket = IntrusiveList<UnexpectedEntry, Link>;

    void Add(UnexpectedEntry& entry) { unhashed_.PushBack(entry); }
    void Remove(UnexpectedEntry& entry);
    // Null if there are none.
    Bucket* Find(Tag tag, EndpointId source);

   private:
    using Key = std::pair<Tag, EndpointId>;

    static Key KeyOf(Tag tag, EndpointId source) {
      return {std::is_same_v<Link, BySource> ? 0 : tag,
              std::is_same_v<Link, ByKey> ? EndpointId::kNone : source};
    }

    Bucket unhashed_;
    FlatMap<Key, Bucket> buckets_;
  };

  static UnexpectedEntry* Older(UnexpectedEntry* one, UnexpectedEntry* other) {
    return one == nullptr || (other != nullptr && other->age < one->age) ? other : one;
  }
  UnexpectedEntry* FindListed(const Filter& filter) {
    UnexpectedEntry* first = order_.front();
    return first == nullptr || filter.Admits(first->tag, first->source)
               ? first
               : Search(filter.match, filter.source);
  }
  // These take a filter in its parts, which fit in registers. So a receive need not store it.
  UnexpectedEntry* Search(TagMatch match, EndpointId source);
  [[gnu::noinline]] UnexpectedEntry* FindAnywhere(TagMatch match, EndpointId source) {
    return Older(restored_.Find({match, source}), FindListed({match, source}));
  }
  // Calls `visit` with lists, each oldest first, that between them have every match.
  template <typename Visit>
  void ForEachList(const Filter& filter, Visit visit);
  void Unindex(UnexpectedEntry& entry);

  Order order_;  // Those that the indexes have come before all that they lack.
  Index<ByKey> by_tag_;
  Index<ByKeyAndSource> by_tag_and_source_;
  Index<BySource> by_source_;
  SortedMessages restored_;
};

}  // namespace towline::core
