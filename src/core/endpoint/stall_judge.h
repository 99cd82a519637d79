#pragma once

#include <algorithm>
#include <chrono>

#include "core/base/runtime.h"
#include "core/session/session.h"

namespace towline::core {

// A path that is lost sooner than this has flapped, and a loss counts as recent for this long.
inline constexpr Duration kLasting = std::chrono::seconds(10);

// For backing off: 0, `first`, twice that, and so on up to `most` doublings.
constexpr Duration Doubled(Duration first, unsigned times, unsigned most) {
  return times == 0 ? Duration::zero() : first * (1U << std::min(times - 1, most));
}

// Says when a session stops waiting for a path's link.
//
// Congestion silences lanes too, and then each failover only adds what it replays to the load. So
// after one for silence, the next needs a longer silence.
class StallJudge {
 public:
  // Its owner calls Judge whenever a path has changed.
  StallJudge(Runtime& runtime, Session::Owner& owner)
      : runtime_(runtime), patience_(runtime.timers, [&owner] { owner.OnPathChanged(); }) {}

  bool HasLostPathLately() const { return runtime_.clock->Now() < lost_at_ + kLasting; }

  void OnPathLost(const Path& path, const Status& cause);
  // Sets Path::stalled.
  void Judge(Paths& paths);

 private:
  Runtime& runtime_;
  Instant lost_at_ = Instant::min();
  unsigned silences_ = 0;  // Paths that were dropped for that, with no long rest between.
  Timer patience_;
};

}  // namespace towline::core
