// The indexed queues agree with a plain scan.
#include "core/protocol/matching.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <list>

#include "support/random.h"

namespace towline::core {
namespace {

class Matching : public testing::Test {
 protected:
  static constexpr int kSteps = 20'000;

  Tag AnyTag() { return random.Between(0, 15); }
  EndpointId AnySource() { return EndpointId{random.Between(1, 3)}; }
  Filter AnyFilter() {
    constexpr std::array<Tag, 7> kMasks = {~Tag{0}, ~Tag{0}, ~Tag{0x2}, ~Tag{0x19}, 0xc, 0x1, 0};
    return {{AnyTag(), kMasks.at(random.Between(0, kMasks.size() - 1))},
            random.OneIn(2) ? EndpointId::kNone : AnySource()};
  }

  // Compares one look-up, and then removes the match or, like a cancel, some other entry.
  template <typename Queue, typename Entry, typename Admits>
  void Check(Queue& queue, std::list<Entry>& model, const Entry* found, Admits admits) {
    auto expected = std::ranges::find_if(model, admits);
    ASSERT_EQ(found, expected == model.end() ? nullptr : &*expected);
    if (!model.empty() && random.OneIn(8)) {
      expected = std::next(model.begin(), static_cast<int>(random.Between(0, model.size() - 1)));
    }
    if (expected == model.end()) return;
    queue.Remove(*expected);
    model.erase(expected);
  }

  test::Random random;
};

TEST_F(Matching, AMessageFindsTheOldestReceiveThatAdmitsIt) {
  PostedQueue posted;
  std::list<PostedEntry> model;
  for (int step = 0; step < kSteps && !HasFailure(); ++step) {
    if (model.size() < 100 && random.OneIn(2)) {
      model.emplace_back().filter = AnyFilter();
      posted.Add(model.back());
      continue;
    }
    const Tag tag = AnyTag();
    const EndpointId source = AnySource();
    Check(posted, model, posted.Find(tag, source),
          [&](const PostedEntry& entry) { return entry.filter.Admits(tag, source); });
  }
}

TEST_F(Matching, AReceiveFindsTheOldestMessageThatItAdmits) {
  UnexpectedQueue held;
  std::list<UnexpectedEntry> model;
  for (int step = 0; step < kSteps && !HasFailure(); ++step) {
    if (model.size() < 100 && random.OneIn(2)) {
      model.emplace_back().tag = AnyTag();
      model.back().source = AnySource();
      model.back().age = static_cast<std::uint64_t>(step);
      // Either way it must take its place by age.
      random.OneIn(4) ? held.Restore(model.back()) : held.Add(model.back());
      continue;
    }
    const Filter filter = AnyFilter();
    Check(held, model, held.Find(filter),
          [&](const UnexpectedEntry& entry) { return filter.Admits(entry.tag, entry.source); });
  }
}

}  // namespace
}  // namespace towline::core
