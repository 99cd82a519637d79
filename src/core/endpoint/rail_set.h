#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/settings.h"
#include "core/lane/lane.h"
#include "core/session/striping.h"

namespace towline::core {

// Says which lanes may share the bulk data with a primary.
class RailSet {
 public:
  RailSet(const Settings& settings, Lane& primary)
      : settings_(settings),
        transport_(primary.transport()),
        megabits_(primary.link().megabits),
        // Its bulk data does not travel in frames.
        closed_(primary.device().access != nullptr),
        links_{primary.link().id} {}

  std::size_t size() const { return links_.size(); }

  // Returns false, and adds nothing, if such a lane should only stand by.
  bool TryAdd(std::string_view transport, Link link) {
    const bool much_slower = link.megabits != 0 && link.megabits < megabits_ / kStandbyRatio;
    const auto on_link = std::ranges::count(links_, link.id);
    if (closed_ || transport != transport_ || much_slower || on_link >= settings_.lanes_per_link ||
        (on_link == 0 && distinct_ >= settings_.rails)) {
      return false;
    }
    links_.push_back(link.id);
    distinct_ += on_link == 0 ? 1 : 0;
    return true;
  }

 private:
  const Settings& settings_;
  const std::string_view transport_;
  const std::uint32_t megabits_;
  const bool closed_;
  std::vector<std::uint32_t> links_;  // One entry for each lane.
  int distinct_ = 1;
};

}  // namespace towline::core
