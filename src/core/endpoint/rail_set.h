#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "core/base/settings.h"
#include "core/lane/lane.h"
#include "core/session/striping.h"

namespace towline::core {

// Says which lanes may share the bulk data with a primary.
class RailSet {
 public:
  RailSet(const Settings& settings, const Lane& primary)
      : settings_(settings), transport_(primary.transport()), links_{primary.link()} {}

  std::size_t size() const { return size_; }

  // Returns false, and adds nothing, if such a lane should only stand by.
  bool TryAdd(std::string_view transport, Link link) {
    const std::span<const Link> taken(links_.data(), size_);
    const bool much_slower =
        link.megabits != 0 && link.megabits < taken[0].megabits / kStandbyRatio;
    const auto on_link = std::ranges::count(taken, link.id, &Link::id);
    // Two lanes that meet at a port, ours or the peer's, are no faster than one.
    const bool shares_one_end = std::ranges::any_of(taken, [link](const Link& other) {
      return link.far_end != 0 && (other.id == link.id) != (other.far_end == link.far_end);
    });
    if (transport != transport_ || much_slower || shares_one_end ||
        on_link >= settings_.lanes_per_link || (on_link == 0 && distinct_ >= settings_.rails)) {
      return false;
    }
    links_[size_++] = link;
    distinct_ += on_link == 0 ? 1 : 0;
    return true;
  }

 private:
  const Settings& settings_;
  const std::string_view transport_;
  std::array<Link, std::size_t{kMaxRails} * kMaxLanesPerLink> links_;  // One for each lane.
  std::size_t size_ = 1;
  int distinct_ = 1;
};

}  // namespace towline::core
