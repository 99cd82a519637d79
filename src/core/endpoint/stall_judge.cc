#include "core/endpoint/stall_judge.h"

#include <cerrno>

namespace towline::core {

void StallJudge::OnPathLost(const Path& path, const Status& cause) {
  if (!HasLostPathLately()) silences_ = 0;
  // The peer may have been first to notice, and does not say why it gives a path up.
  if (path.link_state == LinkState::kSilent || cause.system_error() == ECONNABORTED) ++silences_;
  lost_at_ = runtime_.clock->Now();
}

void StallJudge::Judge(Paths& paths) {
  const Instant now = runtime_.clock->Now();
  const Duration patience =
      std::min(Doubled(std::chrono::seconds(1), HasLostPathLately() ? silences_ : 0, 3),
               runtime_.settings.peer_timeout / 2);
  Instant next = kNever;
  for (Path& path : paths) {
    const Instant due =
        path.link_state_since + (path.link_state == LinkState::kSilent ? patience : Duration());
    path.stalled = path.link_state != LinkState::kSound && now >= due;
    if (path.link_state != LinkState::kSound && !path.stalled) next = std::min(next, due);
  }
  patience_.StartAt(next);
}

}  // namespace towline::core
