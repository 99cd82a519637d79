#include "ud/world.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"

namespace towline::test {
namespace {

using Kind = World::Move::Kind;
using Ending = ud::Connection::Ending;

// Every stream wraps at once, and a stale packet has just the PSN that a new connection expects.
constexpr ud::Psn kFirstPsn = UINT32_MAX;

std::size_t HashOf(const Wire& wire) { return absl::HashOf(core::AsText(wire)); }

}  // namespace

World::World(const Scenario& scenario, int faults) : scenario_(scenario), faults_left_(faults) {
  for (const std::size_t side : {0U, 1U}) {
    sides_[side].calls_left = scenario.calls[side];
    Boot(side);
  }
}

void World::Boot(std::size_t side) {
  const auto number = static_cast<std::uint32_t>(hosts_.size());
  sides_[side].host = &hosts_.emplace_back(Host::Spec{number, kFirstPsn, scenario_.callee});
  // What the old host has done is still checked, so its history stays part of the state.
  sides_[side].history = absl::HashOf(sides_[side].history, number);
  AfterInput(side);
}

std::vector<World::Move> World::Moves() const {
  std::vector<Move> moves;
  for (const std::uint8_t side : {std::uint8_t{0}, std::uint8_t{1}}) {
    const bool has_mail = !sides_[side].inbox.empty();
    if (has_mail) moves.push_back({Kind::kDeliver, side});
    if (has_mail && faults_left_ != 0) {
      for (const Kind fault : {Kind::kDrop, Kind::kDuplicate, Kind::kDelay})
        moves.push_back({fault, side});
    }
    if (sides_[side].host->deadline() != core::kNever && (quiet() || faults_left_ != 0))
      moves.push_back({Kind::kTimeOut, side});
  }
  for (std::size_t i = 0; i < strays_.size(); ++i)
    moves.push_back({Kind::kDeliverStray, static_cast<std::uint8_t>(i)});
  if (scenario_.restart && hosts_.size() == 2 && !moves.empty())
    moves.insert(moves.end(), {{Kind::kRestart, 0}, {Kind::kRestart, 1}});
  return moves;
}

std::string World::Describe(Move move) const {
  const auto next = [&] { return test::Describe(sides_[move.index].inbox.front()); };
  switch (move.kind) {
    case Kind::kDeliver: return "deliver " + next();
    case Kind::kDeliverStray: return "deliver late " + test::Describe(strays_[move.index].wire);
    case Kind::kTimeOut: return absl::StrCat("time out on side ", move.index);
    case Kind::kDrop: return "drop " + next();
    case Kind::kDuplicate: return "duplicate " + next();
    case Kind::kDelay: return "delay " + next();
    case Kind::kRestart: return absl::StrCat("restart side ", move.index);
  }
  return {};
}

void World::Make(Move move) {
  if (move.kind == Kind::kDeliverStray) {
    Stray stray = std::move(strays_[move.index]);
    strays_.erase(strays_.begin() + move.index);
    return Deliver(stray.side, std::move(stray.wire));
  }
  Side& side = sides_[move.index];
  if (move.kind == Kind::kRestart) {
    side.calls_left = 1;
    return Boot(move.index);
  }
  if (move.kind == Kind::kTimeOut) {
    if (!quiet()) --faults_left_;
    side.now = std::max(side.now, side.host->deadline());
    side.history = absl::HashOf(side.history);
    side.host->OnTimeout(side.now);
    return AfterInput(move.index);
  }

  if (move.kind != Kind::kDeliver) --faults_left_;
  if (move.kind == Kind::kDuplicate || move.kind == Kind::kDelay)
    strays_.push_back({move.index, side.inbox.front()});
  if (move.kind == Kind::kDuplicate) return;
  Wire wire = std::move(side.inbox.front());
  side.inbox.pop_front();
  if (move.kind == Kind::kDeliver) Deliver(move.index, std::move(wire));
}

void World::Deliver(std::size_t side, Wire wire) {
  sides_[side].history = absl::HashOf(sides_[side].history, HashOf(wire));
  sides_[side].host->Receive(std::move(wire), sides_[side].now);
  AfterInput(side);
}

void World::AfterInput(std::size_t side) {
  Host& host = *sides_[side].host;
  const auto in_call = [](const Host::End& end) { return end.dialled && !end.ended(); };
  if (sides_[side].calls_left != 0 && std::ranges::none_of(host.ends(), in_call)) {
    --sides_[side].calls_left;
    host.Dial(scenario_.caller, sides_[side].now);
  }
  for (Wire& wire : host.TakeOutput()) sides_[1 - side].inbox.push_back(std::move(wire));
}

std::size_t World::Fingerprint() const {
  std::size_t strays = 0;  // A sum, since they have no order.
  for (const Stray& stray : strays_) strays += absl::HashOf(stray.side, HashOf(stray.wire));
  std::size_t hash = absl::HashOf(faults_left_, strays);
  for (const Side& side : sides_) {
    hash = absl::HashOf(hash, side.history, side.inbox.size());
    for (const Wire& wire : side.inbox) hash = absl::HashOf(hash, HashOf(wire));
  }
  return hash;
}

const Host::End* World::Find(ud::Incarnation id) const {
  const std::deque<Host::End>& ends = hosts_.at(Host::NumberOf(id)).ends();
  const auto found = std::ranges::find(ends, id, &Host::End::id);
  return found == ends.end() ? nullptr : &*found;
}

bool World::Survives(ud::Incarnation id) const {
  const Host* host = &hosts_.at(Host::NumberOf(id));
  return host == sides_[0].host || host == sides_[1].host;
}

void World::CheckAtRest() const {
  for (const Host& host : hosts_) {
    for (const Host::End& end : host.ends()) CheckEnd(end);
  }
  for (const Side& side : sides_) {
    Require(side.host->commons().half_open == 0, "a connection stays half open");
    if (side.host->commons().connections.empty()) Require(side.host->held() == 0, "a buffer leaks");
  }
}

void World::CheckEnd(const Host::End& end) const {
  if (!end.opened) {
    Require(end.received == 0, "data on a connection that never opened");
    if (Survives(end.id())) Require(!end.dialled && end.ended(), "a handshake never finishes");
    return;
  }
  const Host::End* peer = Find(end.peer());
  Require(peer != nullptr && peer->peer() == end.id(), "open, but not with its peer's peer");
  if (end.ended_as(Ending::kClosed))
    Require(peer->received == end.script.sends, "closed with data undelivered");
  if (end.ended_as(Ending::kHungUp))
    Require(end.received == peer->script.sends, "the peer's FIN overtook its data");
  if (!Survives(end.id())) return;

  if (Survives(peer->id())) {
    Require(end.received == end.script.expects, "data never arrives");
    Require(end.ended(), "a connection never ends");
  } else {
    // One that only listens cannot know. Finding that out is the sentry's job.
    Require(end.ended() || end.state() == Host::End::State::kOpen, "a close never ends");
  }
}

}  // namespace towline::test
