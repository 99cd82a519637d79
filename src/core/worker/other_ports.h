#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "core/lane/transport.h"

namespace towline::core {

// One transport on a worker's ports beside its first, which are opened once an endpoint needs them.
class OtherPorts {
 public:
  explicit OtherPorts(Transport& first) : first_(&first) {}

  std::string_view name() const { return first_->name(); }

  // Returns all that are open. `owner` takes the new ones.
  std::span<Transport* const> Open(Instant now, std::vector<std::unique_ptr<Transport>>& owner) {
    if (now < next_look_) return open_;
    // A port that was down may have come up. But many are never cabled, and a look is not cheap.
    next_look_ = now + interval_;
    interval_ = std::min<Duration>(2 * interval_, std::chrono::minutes(5));
    for (std::unique_ptr<Transport>& port : first_->OpenOtherPorts()) {
      open_.push_back(owner.emplace_back(std::move(port)).get());
    }
    return open_;
  }

 private:
  Transport* first_;
  std::vector<Transport*> open_;
  Instant next_look_ = Instant::min();
  Duration interval_ = std::chrono::seconds(2);
};

}  // namespace towline::core
