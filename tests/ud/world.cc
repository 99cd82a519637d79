#include "ud/world.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"

namespace towline::test {
namespace {

using Kind = World::Move::Kind;

// Every stream wraps at once, and a stale packet has just the PSN that a new connection expects.
constexpr ud::Psn kFirstPsn = UINT32_MAX;

std::size_t HashOf(const Wire& wire) { return absl::HashOf(core::AsText(wire)); }

}  // namespace

World::World(const Scenario& scenario, int faults)
    : scenario_(scenario),
      faults_left_(faults),
      may_reconnect_(scenario.reconnects),
      sides_{{{Host({0, kFirstPsn})}, {Host({1, kFirstPsn})}}} {
  Connect();
}

void World::Connect() {
  for (Side& side : sides_) side.host.ForgetConnections();
  sides_[0].now = sides_[1].now = std::max(sides_[0].now, sides_[1].now);
  for (int i = 0; i < scenario_.connections; ++i) {
    const auto caller = static_cast<std::size_t>(i % 2);
    Host::Connect(sides_[caller].host, scenario_.caller, sides_[1 - caller].host, scenario_.callee,
                  sides_[0].now);
  }
  for (const std::size_t side : {0U, 1U}) {
    sides_[side].history =
        absl::HashOf(sides_[side].now.time_since_epoch().count(), may_reconnect_);
    AfterInput(side);
  }
}

std::vector<World::Move> World::Moves() const {
  std::vector<Move> moves;
  for (const std::uint8_t side : {std::uint8_t{0}, std::uint8_t{1}}) {
    const bool has_mail = !sides_[side].inbox.empty();
    if (has_mail) moves.push_back({Kind::kDeliver, side});
    if (has_mail && faults_left_ != 0) {
      for (const Kind fault : {Kind::kDrop, Kind::kDuplicate, Kind::kDelay}) {
        moves.push_back({fault, side});
      }
    }
    if (sides_[side].host.deadline() != core::kNever && (quiet() || faults_left_ != 0)) {
      moves.push_back({Kind::kTimeOut, side});
    }
  }
  for (std::size_t i = 0; i < strays_.size(); ++i) {
    moves.push_back({Kind::kDeliverStray, static_cast<std::uint8_t>(i)});
  }
  if (may_reconnect_ && !moves.empty()) moves.push_back({Kind::kReconnect, 0});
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
    case Kind::kReconnect: return "reconnect";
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
  if (move.kind == Kind::kReconnect) {
    may_reconnect_ = false;
    return Connect();
  }
  if (move.kind == Kind::kTimeOut) {
    if (!quiet()) --faults_left_;
    side.now = std::max(side.now, side.host.deadline());
    side.history = absl::HashOf(side.history);
    side.host.OnTimeout(side.now);
    return AfterInput(move.index);
  }

  if (move.kind != Kind::kDeliver) --faults_left_;
  if (move.kind == Kind::kDuplicate || move.kind == Kind::kDelay) {
    strays_.push_back({move.index, side.inbox.front()});
  }
  if (move.kind == Kind::kDuplicate) return;
  Wire wire = std::move(side.inbox.front());
  side.inbox.pop_front();
  if (move.kind == Kind::kDeliver) Deliver(move.index, std::move(wire));
}

void World::Deliver(std::size_t side, Wire wire) {
  sides_[side].history = absl::HashOf(sides_[side].history, HashOf(wire));
  sides_[side].host.Receive(std::move(wire), sides_[side].now);
  AfterInput(side);
}

void World::AfterInput(std::size_t side) {
  for (Wire& wire : sides_[side].host.TakeOutput()) {
    sides_[1 - side].inbox.push_back(std::move(wire));
  }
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

void World::CheckAtRest() const {
  for (const Side& side : sides_) {
    Require(std::ranges::all_of(side.host.ends(), &Host::End::finished), "data never arrives");
    Require(side.host.held() == 0, "a packet stays held");
  }
}

}  // namespace towline::test
