#pragma once

#include <algorithm>
#include <chrono>

#include "absl/functional/any_invocable.h"
#include "core/base/runtime.h"
#include "core/session/path.h"

namespace towline::core {

class Channel;

// For one dial. A new one finds a link that has come back sooner than an old one, which backs off.
inline Duration ConnectLimit(const Settings& settings) {
  return std::max<Duration>(std::chrono::seconds(1), settings.peer_timeout / 10);
}

// Says when dialling is in vain, and then fails the channel, which destroys this object.
//
// With no path, the peer is lost after peer_timeout, or much sooner if it seems to have died.
// Either verdict waits while a lane is up and only lacks its welcome: that peer is alive, and
// computes.
class OutageJudge {
 public:
  OutageJudge(Runtime& runtime, Channel& channel, absl::AnyInvocable<bool()> awaits_welcome);

  // Of the latest loss.
  const Status& cause() const { return cause_; }
  // Those that were lost since the peer last acknowledged anything.
  unsigned fruitless_paths() const { return fruitless_paths_; }

  void OnPathAdded();
  // Before it is dropped.
  void OnPathLost(const Path& path, const Status& cause, bool has_peers_contacts);
  // With no path. An address that was the peer's has refused a dial, as that of a dead one would.
  void OnRefused(bool is_proof);
  // Likewise, we have no descriptor to dial with.
  void OnShortage(const Status& cause) { cause_ = cause; }
  void GiveUp();

 private:
  bool IsHopeless(const Path& lost);
  void Suspect(Duration grace);
  void OnSuspicionOver();
  void OnOutageOver();

  Runtime& runtime_;
  Channel& channel_;
  absl::AnyInvocable<bool()> awaits_welcome_;
  Status cause_;
  PeerTimeout outage_;
  PeerTimeout suspicion_;
  bool suspects_ = false;
  unsigned fruitless_paths_ = 0;
  Instant fruitless_since_{};
  FrameNumber acknowledged_ = 0;
};

}  // namespace towline::core
