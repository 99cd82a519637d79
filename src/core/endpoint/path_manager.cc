#include "core/endpoint/path_manager.h"

#include <algorithm>
#include <cerrno>
#include <functional>
#include <tuple>
#include <utility>

#include "core/endpoint/channel.h"
#include "core/endpoint/path_dialer.h"
#include "core/endpoint/rail_set.h"
#include "core/endpoint/stall_judge.h"

namespace towline::core {

struct PathManager::Recovery {
  explicit Recovery(PathManager& manager)
      : stalls(manager.runtime_, manager),
        outage(manager.runtime_, manager.channel_, [this] { return dialer.AwaitsWelcome(); }),
        dialer(manager, outage),
        first_port_wait(manager.runtime_.timers, [&manager] { manager.OnChanged(); }) {}

  StallJudge stalls;
  OutageJudge outage;
  PathDialer dialer;
  Timer first_port_wait;
  bool has_sought_first_port = false;  // Since a path last led there.
};

PathManager::PathManager(Runtime& runtime, LocalNetwork& network, Channel& channel,
                         HostId peer_host, const Key& key, std::string_view home,
                         std::optional<Route> dialled)
    : runtime_(runtime),
      network_(network),
      channel_(channel),
      home_(home),
      key_(key),
      peer_host_(peer_host),
      dialled_(std::move(dialled)) {}

PathManager::~PathManager() = default;

void PathManager::Start() {
  // A lane that has carried only its handshake is busy only if it is about to fail.
  SendContacts(network_.JoinContacts(home_, peer_host_ == network_.here()));
}

// Returns false if the session is busy.
bool PathManager::SendContacts(std::span<const Contact> contacts) {
  WireWriter out;
  PutContacts(out, contacts);
  return channel_.session().SendControl(Control{.type = FrameType::kContacts}, out.bytes());
}

bool PathManager::is_unsteady() const {
  return recovery_ != nullptr && recovery_->stalls.HasLostPathLately();
}

void PathManager::Stop() { recovery_.reset(); }

void PathManager::OnContacts(Bytes encoded) {
  std::vector<Contact> contacts = PeersContacts();
  WireReader in(encoded);
  for (Contact& contact : GetContacts(in)) {
    if (std::ranges::count(contacts, contact) == 0) contacts.push_back(std::move(contact));
  }
  contacts.resize(std::min(contacts.size(), kMaxContacts));
  WireWriter out;
  PutContacts(out, contacts);
  contact_count_ = static_cast<std::uint32_t>(contacts.size());
  const bool first = contacts_.empty();
  contacts_.assign(out.bytes().begin(), out.bytes().end());
  if (recovery_ != nullptr) recovery_->dialer.RenewRoutes();
  // The peer has opened its other ports, and so has a use for ours.
  if (!first) dialer().OnBulk();
  for (const Path& path : channel_.session().paths()) WatchIfWorthIt(path);
}

void PathManager::WatchIfWorthIt(const Path& path) const {
  if (has_other_ways()) path.lane->WatchForStalls();
}

std::vector<Contact> PathManager::PeersContacts() const {
  WireReader in(contacts_);
  return GetContacts(in);
}

// Each port of ours with each of the peer's, the likeliest pairs first.
std::vector<Route> PathManager::Routes(std::span<Transport* const> other_ports) const {
  const std::vector<Contact> contacts = PeersContacts();
  std::vector<Route> routes =
      TransportSelector(network_.candidates(), network_).RoutesTo(peer_host_, contacts);
  for (Transport* port : other_ports) {
    for (const Contact& contact : contacts) {
      if (contact.transport == port->id()) routes.push_back({port, contact});
    }
  }
  std::ranges::stable_sort(routes, std::greater(), [](const Route& route) {
    return route.transport->AffinityTo(route.contact);
  });
  return routes;
}

PathManager::Recovery& PathManager::recovery() {
  if (recovery_ == nullptr) recovery_ = std::make_unique<Recovery>(*this);
  return *recovery_;
}

PathDialer& PathManager::dialer() { return recovery().dialer; }

// Only the home transport may bring a device, so that all devices take the same keys.
bool PathManager::Suits(Lane& lane) const {
  return lane.can_fail() && (IsHome(lane) || lane.device().access == nullptr);
}

// When two dials cross, that of the side which dialled first stands.
bool PathManager::IsRedundant(const Lane& lane) const {
  const Link link = lane.link();
  const PathDialer* dialer = recovery_ != nullptr ? &recovery_->dialer : nullptr;
  std::ptrdiff_t lanes = dialled_ && dialer != nullptr ? dialer->CountHellosBeside(lane) : 0;
  for (const Path& path : channel_.session().paths()) {
    // Where routing pairs the ends, two of the peer's links may lead to one of ours.
    const bool same_far_end =
        link.far_end != 0 || (dialer != nullptr && dialer->HasRouteTo(lane, *path.lane));
    lanes += path.lane->link() == link && same_far_end ? 1 : 0;
  }
  return lanes >= runtime_.settings.lanes_per_link;
}

Hello PathManager::Introduce(FrameType type) const {
  return {.type = type, .worker = network_.self()};
}

bool PathManager::SeekFirstPort() {
  Recovery& state = recovery();
  if (!std::exchange(state.has_sought_first_port, true)) {
    // Its first choice of a pair of ports may be wrong.
    state.first_port_wait.Start(2 * ConnectLimit(runtime_.settings));
    state.dialer.ReviewSoon();
  }
  return state.first_port_wait.running();
}

void PathManager::Adopt(LanePtr lane, PathId id, const Hello& peer) {
  Session& session = channel_.session();
  Path& path = session.AddPath(std::move(lane), id);
  path.peer_port = peer.port;
  channel_.Log(LogLevel::kInfo, "op=lane open to %s over %s", path.lane->peer_name(),
               path.lane->transport());
  WatchIfWorthIt(path);
  session.SendAck(path);  // So that the peer replays no more than it must.
  recovery().outage.OnPathAdded();
  if (path.has_device() && path.peer_port == 0) recovery().has_sought_first_port = false;
  dialer().OnPathAdded(path);
  // A peer that has lost so many lanes has also lost those that we have had longest.
  std::size_t count = 0;
  for ([[maybe_unused]] const Path& other : session.paths()) ++count;
  if (count > kMaxPaths) {
    Drop(*session.paths().front(), {Code::kLimit, "the endpoint has too many lanes"}, false);
  }
  OnChanged();
}

void PathManager::OnPathFailed(Path& path, const Status& cause) {
  if (IsFinal(path, cause)) return channel_.OnLaneFailed(cause);
  Drop(path, cause, /*peer_knows=*/false);
  OnChanged();
}

bool PathManager::IsFinal(Path& path, const Status& cause) {
  // Another lane would not mend a bad frame or a bad buffer.
  if (cause.code() != Code::kPeerLost && cause.code() != Code::kDevice) return true;
  if (channel_.session().has_several_paths()) return false;
  if (cause.system_error() == ESHUTDOWN) return true;
  if (cause.code() == Code::kDevice) return !dialer().HasOtherTransportThan(*path.lane);
  if (cause.system_error() == ETIMEDOUT) return !dialer().HasOtherRouteThan(*path.lane);
  // A dialer that hangs up before it has sent its contacts has taken another of its attempts. And
  // after a complete close, only an acknowledgement was missing, unless the peer has not left but
  // only given up a dial.
  return cause.system_error() == 0 &&
         (contacts_.empty() || (channel_.close().complete() && path.confirmed));
}

void PathManager::OnPathChanged() {
  dialer().ReviewSoon();
  OnChanged();
}

void PathManager::OnBulk() {
  if (runtime_.settings.lanes_per_link > 1 || (has_other_ways() && runtime_.settings.rails > 1)) {
    dialer().OnBulk();
  }
}

void PathManager::Drop(Path& path, const Status& cause, bool peer_knows) {
  Session& session = channel_.session();
  const PathId id = path.id;
  const Status attributed = cause.WithPeer(path.lane->peer_name(), path.lane->transport());
  channel_.Log(LogLevel::kInfo, "op=lane dropped: %s", attributed.ToString());
  // A rail that the peer never took up was one of two dials that crossed, and has not failed.
  if (failover_cause_.ok() && (&path == session.primary() || (path.is_rail && path.confirmed))) {
    failover_cause_ = attributed;
  }
  dialer().OnPathLost(path);
  recovery().stalls.OnPathLost(path, cause);
  recovery().outage.OnPathLost(path, cause, !contacts_.empty());
  if (path.has_device()) channel_.OnDeviceLost(path);
  session.DropPath(path);
  if (!peer_knows) {
    channel_.SendControl({.type = FrameType::kRetire, .id = ++last_retire_, .value = id});
  }
}

bool PathManager::OnControl(const Control& control) {
  if (control.type == FrameType::kRetire) {
    OnRetire(control.value);
    channel_.SendControl({.type = FrameType::kRetired, .id = control.id});
  } else if (control.id == 0 || control.id > last_retire_) {
    return false;
  }
  // Either frame follows a replay, whose senders wait to hear that it has arrived.
  channel_.session().Acknowledge();
  CountFailover();
  OnChanged();
  return true;
}

void PathManager::OnRetire(PathId id) {
  if (recovery_ != nullptr) recovery_->dialer.Cancel(id);
  if (Path* path = channel_.session().FindPath(id)) {
    Drop(*path, {Code::kPeerLost, "the peer has given it up", ECONNABORTED}, /*peer_knows=*/true);
  }
}

// Only now, because a peer that dies or leaves ends its lanes one by one, which is no failover.
void PathManager::CountFailover() {
  if (failover_cause_.ok()) return;
  ++channel_.counters().failovers;
  const Status cause = std::exchange(failover_cause_, {});
  const bool warn = network_.failover_warnings.Admit(runtime_.clock->Now());
  channel_.Log(warn ? LogLevel::kWarning : LogLevel::kInfo,
               "op=failover goes on without the lane to %s over %s: %s", cause.peer_name(),
               cause.transport(), cause.message());
}

// The channel may end here.
void PathManager::OnChanged() {
  if (!channel_.open()) return;
  recovery().stalls.Judge(channel_.session().paths());
  DropStalledIfAnyIsSound();
  if (!channel_.open()) return;
  Arrange();
  channel_.session().Resume();
}

void PathManager::DropStalledIfAnyIsSound() {
  Paths& paths = channel_.session().paths();
  const auto find = [&paths](bool stalled) -> Path* {
    for (Path& path : paths) {
      if (path.stalled == stalled) return &path;
    }
    return nullptr;
  };
  if (find(false) == nullptr) return;
  while (Path* stalled = find(true)) {
    const bool down = stalled->link_state == LinkState::kDown;
    Drop(*stalled, {Code::kPeerLost, down ? "its link is down" : "it has fallen silent"}, false);
  }
}

void PathManager::Arrange() {
  Session& session = channel_.session();
  const auto merits = [&](const Path& path) {
    // A path that has a device stays the primary for as long as it lasts.
    const bool current = &path == session.primary();
    return std::tuple(IsHome(*path.lane), current && path.has_device(), !path.lagging,
                      path.lane->link().megabits, current);
  };
  Path* primary = nullptr;
  for (Path& path : session.paths()) {
    path.is_rail = false;
    if (primary == nullptr || merits(path) > merits(*primary)) primary = &path;
  }
  if (primary != nullptr) AssignRails(*primary);
  session.Arrange(primary);
  channel_.OnPrimaryChosen();
}

void PathManager::AssignRails(const Path& primary) {
  RailSet rails(runtime_.settings, *primary.lane);
  Paths& paths = channel_.session().paths();
  for (Path& path : paths) {
    path.is_rail = &path == &primary || rails.TryAdd(path.lane->transport(), path.lane->link());
  }
  if (rails.size() > 1) return;
  for (Path& path : paths) path.is_rail = false;
}

}  // namespace towline::core
