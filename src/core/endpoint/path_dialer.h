#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "core/base/timer.h"
#include "core/endpoint/half_open_lane.h"
#include "core/endpoint/outage_judge.h"
#include "core/endpoint/transport_selector.h"
#include "core/session/path.h"

namespace towline::core {

class PathManager;

// Dials the lanes that a session lacks.
//
//   The session has               It dials
//   no path                       every route, again and again
//   only stalled paths            the routes that lead elsewhere, and after a while the others
//   only a fallback transport     the home transport, now and then
//   no path to the peer's first   that port, now and then: only there do its keys work as they are,
//   RDMA port                     and its NIC's atomics at all
//   bulk data                     the links that it could use as rails
class PathDialer {
 public:
  PathDialer(PathManager& manager, OutageJudge& outage);

  // The peer's contacts have changed.
  void RenewRoutes();
  bool HasOtherRouteThan(const Lane& lane);
  // Another port counts as another transport.
  bool HasOtherTransportThan(const Lane& lane);
  bool AwaitsWelcome() const;
  // Our dials that await their welcome, and join the same two ends as this lane.
  std::ptrdiff_t CountHellosBeside(const Lane& lane) const;
  // Whether one of the peer's contacts is at the address of both.
  bool HasRouteTo(const Lane& one, const Lane& other) const;

  // None of these calls the manager.
  void OnPathAdded(const Path& path);
  // Before it is dropped.
  void OnPathLost(const Path& path);
  void OnBulk();
  void ReviewSoon();
  // The peer has retired that path, whose welcome we have yet to read.
  void Cancel(PathId id);

 private:
  // One route, and our attempt on it, if any.
  struct Lead final : HalfOpenLane::Observer {
    Lead(PathDialer& dialer, Route route) : dialer(dialer), route(std::move(route)) {}

    void OnLaneUp() override { dialer.SayHello(*this); }
    void OnHello(Hello hello) override { dialer.OnReply(*this, hello); }
    void OnHandshakeFailed(const Status& cause) override { dialer.OnFailed(*this, cause); }

    bool IsLike(const Lane& lane) const { return route.transport->name() == lane.transport(); }
    bool IsOn(const Lane& lane) const { return route.transport->Carries(lane); }
    bool IsAt(const Lane& lane) const { return IsOn(lane) && lane.LeadsTo(route.contact); }
    bool awaits_welcome() const { return half_open && said_hello; }

    PathDialer& dialer;
    const Route route;
    bool is_first = false;    // The endpoint's first lane was dialled here, perhaps at a listener.
    bool is_lasting = false;  // It is one of the peer's own contacts.
    bool is_at_first_port = false;  // Of the peer, and on the home transport.
    // A lane to its address has worked. Any other may belong to another host, or to a firewall.
    bool proven = false;
    unsigned failures = 0;  // Since its last welcome.
    unsigned flaps = 0;     // Paths in a row that have not lasted.
    Instant failed_at{};

    std::optional<HalfOpenLane> half_open;
    PathId id = 0;
    Link link;
    Instant dialled_at{};
    bool urgent = false;  // It was dialled for want of a sound path, and is needless beside one.
    bool said_hello = false;
  };

  enum class Need : std::uint8_t { kAnyPath, kSoundPath, kBetterPaths };

  Paths& paths() const;
  Need need() const;
  Instant NextTry(const Lead& lead, Need need) const;
  void OpenOtherPorts();
  bool AnnounceOtherPorts();
  bool IsAway() const;
  bool LacksPeersFirstPort() const;
  void Review();
  Instant Review(Lead& lead, Need need, Instant now);
  Instant WantedFrom(const Lead& lead, Need need, Instant now) const;
  bool WantsBeside(const Lead& lead, Link link) const;
  void Dial(Lead& lead, Link link);
  void SayHello(Lead& lead);
  void OnReply(Lead& lead, const Hello& reply);
  void OnFailed(Lead& lead, const Status& cause);

  PathManager& manager_;
  Runtime& runtime_;
  OutageJudge& outage_;
  std::list<Lead> leads_;
  std::vector<Transport*> other_ports_;  // Of ours, that the leads cover.
  std::size_t announced_ports_ = 0;      // The first of those, of which the peer has been told.
  Timer review_;
  Instant bulk_at_ = Instant::min();
  Instant review_at_ = kNever;
  Instant reviewed_at_{};
  bool has_looked_for_rails_ = false;
};

}  // namespace towline::core
