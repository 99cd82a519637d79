#include "core/endpoint/path_dialer.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <iterator>
#include <utility>

#include "core/base/random.h"
#include "core/endpoint/channel.h"
#include "core/endpoint/path_manager.h"
#include "core/endpoint/rail_set.h"
#include "core/endpoint/stall_judge.h"
#include "towline/units.h"

namespace towline::core {
namespace {

using namespace std::chrono_literals;

// Both sides notice a need at about the same time. The one that accepted the first lane leaves the
// other this long, so that their dials seldom cross.
constexpr Duration kFirstDialersLead = 10ms;
// Rails are looked for this often while bulk data flows, and for this long after it.
constexpr Duration kBulkInterval = 250ms;

}  // namespace

PathDialer::PathDialer(PathManager& manager, OutageJudge& outage)
    : manager_(manager),
      runtime_(manager.runtime_),
      outage_(outage),
      review_(runtime_.timers, [this] { Review(); }) {
  // Behind a forwarded port, it is the only route that works.
  if (manager.dialled_) leads_.emplace_back(*this, *manager.dialled_).is_first = true;
  RenewRoutes();
}

void PathDialer::RenewRoutes() {
  const std::vector<Contact> contacts = manager_.PeersContacts();
  for (Route& route : manager_.Routes(other_ports_)) {
    const auto same = std::ranges::find_if(leads_, [&route](const Lead& lead) {
      return lead.route.transport == route.transport && lead.route.contact == route.contact;
    });
    Lead& lead = same == leads_.end() ? leads_.emplace_back(*this, std::move(route)) : *same;
    lead.is_lasting = true;
    const Transport& transport = *lead.route.transport;
    lead.is_at_first_port =
        transport.name() == manager_.home_ &&
        lead.route.contact == *std::ranges::find(contacts, transport.id(), &Contact::transport);
  }
  ReviewSoon();
}

void PathDialer::OpenOtherPorts() {
  const std::span<Transport* const> ports = manager_.network_.OpenOtherPorts(manager_.home_);
  if (ports.size() == other_ports_.size()) return;
  other_ports_.assign(ports.begin(), ports.end());
  RenewRoutes();
}

// Returns false if the session is busy.
bool PathDialer::AnnounceOtherPorts() {
  if (announced_ports_ == other_ports_.size() || paths().empty()) return true;
  std::vector<Contact> contacts;
  for (Transport* port : std::span(other_ports_).subspan(announced_ports_)) {
    std::ranges::move(manager_.network_.JoinContacts(*port), std::back_inserter(contacts));
  }
  if (!manager_.SendContacts(contacts)) return false;
  announced_ports_ = other_ports_.size();
  return true;
}

bool PathDialer::IsAway() const { return !manager_.IsHome(manager_.channel_.session().lane()); }

bool PathDialer::LacksPeersFirstPort() const {
  if (manager_.channel_.device() == TransportId::kNone) return false;
  bool found = false;
  for (const Path& path : paths()) found |= path.has_device() && path.peer_port == 0;
  return !found;
}

bool PathDialer::HasOtherRouteThan(const Lane& lane) {
  OpenOtherPorts();
  return std::ranges::any_of(leads_, [&lane](const Lead& lead) { return !lead.IsAt(lane); });
}

bool PathDialer::HasOtherTransportThan(const Lane& lane) {
  OpenOtherPorts();
  return std::ranges::any_of(leads_, [&lane](const Lead& lead) { return !lead.IsOn(lane); });
}

std::ptrdiff_t PathDialer::CountHellosBeside(const Lane& lane) const {
  return std::ranges::count_if(leads_, [&lane](const Lead& lead) {
    return lead.awaits_welcome() && lead.link == lane.link() && lead.IsAt(lane);
  });
}

bool PathDialer::HasRouteTo(const Lane& one, const Lane& other) const {
  return std::ranges::any_of(leads_,
                             [&](const Lead& lead) { return lead.IsAt(one) && lead.IsAt(other); });
}

Paths& PathDialer::paths() const { return manager_.channel_.session().paths(); }

PathDialer::Need PathDialer::need() const {
  for (const Path& path : paths()) {
    if (!path.stalled) return Need::kBetterPaths;
  }
  return paths().empty() ? Need::kAnyPath : Need::kSoundPath;
}

void PathDialer::OnPathAdded(const Path& path) {
  const bool ours = std::ranges::count(leads_, path.id, &Lead::id) != 0;
  for (Lead& lead : leads_) {
    const bool needless = lead.IsOn(*path.lane) && lead.link.id == path.lane->link().id;
    // The peer may have welcomed it already. If both sides then gave way, no lane would be left.
    const bool gives_way = !lead.said_hello || ours || !manager_.dialled_;
    if (needless && gives_way) lead.half_open.reset();
  }
  ReviewSoon();
}

void PathDialer::OnPathLost(const Path& path) {
  const Instant now = runtime_.clock->Now();
  for (Lead& lead : leads_) {
    if (!lead.IsAt(*path.lane)) continue;
    lead.proven = true;
    lead.flaps = now - path.opened_at < kLasting ? lead.flaps + 1 : 1;
    lead.failed_at = now;
  }
  ReviewSoon();
}

void PathDialer::OnBulk() {
  bulk_at_ = runtime_.clock->Now();
  if (bulk_at_ - reviewed_at_ >= kBulkInterval || !has_looked_for_rails_) ReviewSoon();
  has_looked_for_rails_ = true;
}

void PathDialer::Cancel(PathId id) {
  for (Lead& lead : leads_) {
    if (lead.half_open && lead.id == id) lead.half_open.reset();
  }
  ReviewSoon();
}

void PathDialer::ReviewSoon() {
  const Instant soon =
      runtime_.clock->Now() + (manager_.dialled_ ? Duration::zero() : kFirstDialersLead);
  if (soon < review_at_) review_.StartAt(review_at_ = soon);
}

// With a sound path there is no hurry, and a link that flaps does more harm than good.
Instant PathDialer::NextTry(const Lead& lead, Need need) const {
  if (need == Need::kBetterPaths) {
    return lead.failed_at +
           std::max(Doubled(100ms, lead.failures, 5), Doubled(100ms, lead.flaps, 8));
  }
  const unsigned in_vain = std::max(outage_.fruitless_paths(), 1U) - 1;
  return lead.failed_at + Doubled(2ms, lead.failures + in_vain, 7);
}

void PathDialer::Review() {
  const Need current = need();
  const bool wants_rails = runtime_.clock->Now() < bulk_at_ + kBulkInterval;
  if (current != Need::kBetterPaths || wants_rails || IsAway() || LacksPeersFirstPort())
    OpenOtherPorts();
  const Instant now = reviewed_at_ = runtime_.clock->Now();
  if (wants_rails) bulk_at_ = std::max(bulk_at_, now - (kBulkInterval / 2));  // That took time.
  review_at_ = kNever;
  Instant next = AnnounceOtherPorts() ? kNever : now + 1ms;
  // Of the leads that compete for a link, each must get its turn.
  leads_.sort([](const Lead& one, const Lead& other) { return one.failures < other.failures; });
  for (Lead& lead : leads_) next = std::min(next, Review(lead, current, now));
  review_.StartAt(review_at_ = std::min(review_at_, next));
}

// Returns when it should be looked at again.
Instant PathDialer::Review(Lead& lead, Need need, Instant now) {
  if (lead.half_open) {
    if (lead.said_hello && need != Need::kBetterPaths) return kNever;
    if (!lead.said_hello && lead.urgent && need == Need::kBetterPaths) lead.half_open.reset();
  }
  if (lead.half_open) {
    const Instant limit = After(lead.dialled_at, lead.said_hello ? runtime_.settings.connect_timeout
                                                                 : ConnectLimit(runtime_.settings));
    if (now < limit) return limit;
    lead.half_open.reset();
    ++lead.failures;
    lead.failed_at = now;
  }
  if (const Instant next = std::max(WantedFrom(lead, need, now), NextTry(lead, need)); now < next) {
    return next;
  }
  const std::optional<Link> link = lead.route.transport->LinkTo(lead.route.contact);
  if (!link && (!lead.is_first || need != Need::kAnyPath)) {
    ++lead.failures;
    lead.failed_at = now;
    return NextTry(lead, need);
  }
  if (need == Need::kBetterPaths && !WantsBeside(lead, link.value_or(Link()))) return kNever;
  lead.urgent = need != Need::kBetterPaths;
  Dial(lead, link.value_or(Link()));
  return now + ConnectLimit(runtime_.settings);
}

// As far as that can be told without knowing its link.
Instant PathDialer::WantedFrom(const Lead& lead, Need need, Instant now) const {
  if (need == Need::kAnyPath) return now;
  if (need == Need::kSoundPath) {
    // A firewall or a switch may have lost just that one flow, but more often the lane comes back
    // by itself, which costs no replay. A device gives up soon enough without our help.
    for (const Path& path : paths()) {
      if (!lead.IsAt(*path.lane)) continue;
      if (path.has_device()) return kNever;
      return path.link_state_since + (runtime_.settings.peer_timeout / 2);
    }
    return now;
  }
  const bool is_home = lead.route.transport->name() == manager_.home_;
  const bool as_rail =
      lead.IsLike(manager_.channel_.session().lane()) && now < bulk_at_ + kBulkInterval;
  const bool wanted = as_rail || (is_home && (IsAway() || LacksPeersFirstPort()));
  return wanted ? now : kNever;
}

// Whether it adds anything to the sound paths, and to those that are being dialled.
bool PathDialer::WantsBeside(const Lead& lead, Link link) const {
  const Session& session = manager_.channel_.session();
  const std::string_view transport = lead.route.transport->name();
  if (!lead.IsLike(session.lane())) {
    return std::ranges::none_of(leads_, [&lead](const Lead& other) {
      return other.half_open && other.route.transport == lead.route.transport;
    });
  }
  if (lead.is_at_first_port && LacksPeersFirstPort()) {
    return std::ranges::none_of(
        leads_, [](const Lead& other) { return other.half_open && other.is_at_first_port; });
  }
  if (runtime_.clock->Now() >= bulk_at_ + kBulkInterval) return false;
  RailSet rails(runtime_.settings, session.lane());
  for (const Path& path : paths()) {
    if (&path != session.primary()) rails.TryAdd(path.lane->transport(), path.lane->link());
  }
  for (const Lead& other : leads_) {
    if (other.half_open) rails.TryAdd(other.route.transport->name(), other.link);
  }
  return lead.route.transport->can_spare_lane() && rails.TryAdd(transport, link);
}

void PathDialer::Dial(Lead& lead, Link link) {
  lead.link = link;
  lead.id = DrawRandom() | 1;
  lead.dialled_at = runtime_.clock->Now();
  lead.said_hello = false;
  Result<LanePtr> lane = lead.route.transport->Dial(lead.route.contact);
  if (!lane.ok()) return OnFailed(lead, lane.status());
  const Addressee addressee{manager_.channel_.peer(), manager_.channel_.peer_incarnation()};
  lead.half_open.emplace(*std::move(lane), Credentials::Of(runtime_, addressee, manager_.key()),
                         lead);
}

void PathDialer::SayHello(Lead& lead) {
  Channel& channel = manager_.channel_;
  Hello hello = manager_.Introduce(FrameType::kHello);
  hello.path = lead.id;
  hello.divertible = !lead.urgent && lead.IsLike(channel.session().lane());
  lead.said_hello = true;
  lead.half_open->Send(hello);
}

void PathDialer::OnReply(Lead& lead, const Hello& reply) {
  Channel& channel = manager_.channel_;
  if (reply.type == FrameType::kWelcome && reply.compatible() &&
      manager_.Suits(lead.half_open->lane())) {
    LanePtr lane = lead.half_open->TakeLane().lane;
    lead.half_open.reset();
    lead.failures = 0;
    return manager_.Adopt(std::move(lane), lead.id, reply);
  }
  const bool refused = reply.type == FrameType::kRefusal && reply.compatible();
  // While there is a path, the peer's last frames may still come by it, and they say more.
  if (refused && paths().empty()) {
    if (reply.refusal == Refusal::kClosed)
      return channel.OnPeerClosedUnheard(Status(outage_.cause()));
    if (reply.refusal == Refusal::kNoSession) return outage_.GiveUp();
  }
  const bool another = !refused || reply.refusal == Refusal::kWrongWorker;
  OnFailed(lead, {Code::kRefused, another ? "what answered is not the peer" : "the peer refused",
                  another ? ECONNREFUSED : 0});
}

void PathDialer::OnFailed(Lead& lead, const Status& cause) {
  manager_.channel_.Log(LogLevel::kDebug, "op=lane attempt failed: %s", cause.ToString());
  lead.half_open.reset();
  ++lead.failures;
  lead.failed_at = runtime_.clock->Now();
  ReviewSoon();
  if (!paths().empty()) return;
  if (cause.system_error() == EMFILE || cause.system_error() == ENFILE) outage_.OnShortage(cause);
  if (cause.system_error() != ECONNREFUSED) return;
  // A worker accepts at its own contacts for as long as it lives, and loopback has no firewall.
  const bool is_proof = lead.is_lasting && lead.route.contact.host_only;
  if (is_proof || lead.proven) outage_.OnRefused(is_proof);
}

bool PathDialer::AwaitsWelcome() const {
  return std::ranges::any_of(leads_, &Lead::awaits_welcome);
}

}  // namespace towline::core
