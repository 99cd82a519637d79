#include "core/endpoint/outage_judge.h"

#include <cerrno>
#include <utility>

#include "core/endpoint/channel.h"

namespace towline::core {
namespace {

// A peer that seems dead has this long to dial us: a firewall may have turned down our own dial.
constexpr Duration kGrace = std::chrono::milliseconds(500);
constexpr unsigned kMostFruitlessPaths = 3;

}  // namespace

OutageJudge::OutageJudge(Runtime& runtime, Channel& channel,
                         absl::AnyInvocable<bool()> awaits_welcome)
    : runtime_(runtime),
      channel_(channel),
      awaits_welcome_(std::move(awaits_welcome)),
      outage_(runtime.timers, *runtime.clock, [this] { OnOutageOver(); }),
      suspicion_(runtime.timers, *runtime.clock, [this] { OnSuspicionOver(); }) {}

void OutageJudge::OnPathAdded() {
  outage_.Stop();
  suspicion_.Stop();
  suspects_ = false;
}

void OutageJudge::OnPathLost(const Path& path, const Status& cause, bool has_peers_contacts) {
  cause_ = cause;
  if (IsHopeless(path)) return outage_.Start(Duration::zero());
  if (channel_.session().has_several_paths()) return;
  const Duration timeout = runtime_.settings.peer_timeout;
  // After ETIMEDOUT the timeout has run already, but the other routes have yet to be tried. And the
  // peer, which may be the only side that can dial, notices an idle link's silence a little later.
  outage_.Start(cause.system_error() == ETIMEDOUT
                    ? timeout / 4
                    : timeout + ConnectLimit(runtime_.settings) + kGrace);
  // Only a peer ends a connection in order, but a firewall may reset one. A dialer whose contacts
  // never came may be starting afresh, which this endpoint would stand in the way of.
  const bool hung_up =
      cause.system_error() == 0 || (cause.system_error() == ECONNRESET && !has_peers_contacts);
  if (cause.code() == Code::kPeerLost && hung_up) Suspect(kGrace);
}

// Whether lanes keep coming up in vain, as on a link that passes only small packets.
bool OutageJudge::IsHopeless(const Path& lost) {
  const Instant now = runtime_.clock->Now();
  const ReplayLog& log = channel_.session().log();
  const bool progressed = std::exchange(acknowledged_, log.acknowledged()) != log.acknowledged();
  if (progressed || fruitless_paths_ == 0) {
    fruitless_paths_ = 1;
    fruitless_since_ = now;
  } else if (lost.opened_at >= fruitless_since_) {  // An older one may only have a busy peer.
    ++fruitless_paths_;
  }
  return fruitless_paths_ > kMostFruitlessPaths &&
         now - fruitless_since_ >= runtime_.settings.peer_timeout;
}

void OutageJudge::OnRefused(bool is_proof) { Suspect(is_proof ? Duration::zero() : kGrace); }

void OutageJudge::Suspect(Duration grace) {
  if (!std::exchange(suspects_, true) || grace == Duration::zero()) suspicion_.Start(grace);
}

void OutageJudge::OnSuspicionOver() {
  suspects_ = false;
  if (!awaits_welcome_()) GiveUp();
}

void OutageJudge::OnOutageOver() {
  if (awaits_welcome_()) return outage_.Start(runtime_.settings.peer_timeout);
  cause_ = {cause_.code(), Formatted("no lane has worked since this: %s", cause_.message()),
            cause_.system_error()};
  GiveUp();
}

void OutageJudge::GiveUp() { channel_.OnLaneFailed(Status(cause_)); }

}  // namespace towline::core
