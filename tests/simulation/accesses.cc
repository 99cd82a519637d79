// A simulated process's regions and one-sided operations.
#include <cstring>

#include "simulation/process.h"
#include "support/atomics.h"

namespace towline::simulation {
namespace {

template <typename Word>
Request StartAtomic(Random& random, Endpoint& endpoint, Operation& access) {
  Word old = 0;
  std::memcpy(&old, &access.area->original[access.offset], sizeof old);
  const test::RandomAtomic<Word> atomic(random, old);
  access.effect.resize(sizeof old);
  std::memcpy(access.effect.data(), &atomic.result, sizeof old);
  return atomic.Start(endpoint, access.area->key, access.offset);
}

AccessOptions OptionsOf(const Operation& access) {
  return {access.notifies ? std::optional(access.match.tag) : std::nullopt, access.number};
}

template <typename Piece>
std::vector<Piece> InPlace(const std::vector<MutableBytes>& parts, std::uint64_t offset) {
  std::vector<Piece> pieces;
  pieces.reserve(parts.size());
  for (const MutableBytes part : parts) {
    pieces.push_back({std::exchange(offset, offset + part.size()), part});
  }
  return pieces;
}

}  // namespace

void Process::Expose() {
  const std::size_t size = (world_.scenario().largest + 1024) / 8 * 32;
  const bool by_nic = world_.scenario().atomics_by_nic;
  const RegionOptions options{.atomics_by = by_nic ? AtomicsBy::kNic : AtomicsBy::kCpu};
  Result<Region> region = random().OneIn(2)
                              ? worker_.Allocate(size, options)
                              : worker_.Register(memories_.emplace_back(size), options);
  if (!region.ok()) return;
  Area& area = ledger_.Expose(node_, region->bytes());
  area.key = region->key();
  board_.workers.at(worker_.id()).areas.push_back(&area);
  regions_.push_back({&area, *std::move(region)});
}

void Process::Revoke() {
  const auto exposed = Pick(regions_);
  if (exposed == regions_.end()) return;
  world_.Note("n%d revokes a region", node_);
  exposed->region.Revoke();
  Ledger::Revoked(*exposed->area);
}

std::optional<Operation> Process::DrawAccess(Peer* peer, Operation::Kind kind, std::size_t size) {
  if (peer == nullptr || peer->endpoint.peer() == WorkerId::kNone) return std::nullopt;
  const std::vector<Area*>& areas = board_.workers.at(peer->endpoint.peer()).areas;
  // No NIC serves a worker's endpoint to itself.
  const bool own_nic = world_.scenario().atomics_by_nic && peer->link->peer == node_;
  if (areas.empty() || (kind == Operation::Kind::kAtomic && own_nic)) return std::nullopt;
  Area& area = *areas[areas.size() - 1 - random().Skewed(areas.size() - 1)];
  Operation access{.kind = kind, .owner = node_, .link = peer->link, .size = size, .area = &area};
  access.notifies = kind != Operation::Kind::kAtomic && random().OneIn(3);
  access.match = 1;
  if (kind == Operation::Kind::kGet) {
    access.offset = random().Between(0, area.readable - size);
    return access;
  }
  access.offset =
      kind == Operation::Kind::kAtomic ? (area.next_slot + size - 1) / size * size : area.next_slot;
  if (access.offset + size > area.memory.size()) return std::nullopt;
  area.next_slot = access.offset + size;
  return access;
}

void Process::Put() {
  Peer* peer = AnyPeer();
  std::optional<Operation> access = DrawAccess(peer, Operation::Kind::kPut, DrawSize());
  if (!access) return;
  Operation& put = ledger_.Begin(*std::move(access));
  Track(put, peer->endpoint.Put(put.area->key,
                                InPlace<PutPiece>(Cut<MutableBytes>(put.buffer), put.offset),
                                OptionsOf(put)));
}

void Process::Get() {
  Peer* peer = AnyPeer();
  std::optional<Operation> access = DrawAccess(peer, Operation::Kind::kGet, DrawSize());
  if (!access) return;
  Operation& get = ledger_.Begin(*std::move(access));
  Track(get, peer->endpoint.Get(get.area->key,
                                InPlace<GetPiece>(Cut<MutableBytes>(get.buffer), get.offset),
                                OptionsOf(get)));
}

void Process::Atomic() {
  Peer* peer = AnyPeer();
  const std::size_t size = random().OneIn(2) ? 4 : 8;
  std::optional<Operation> access = DrawAccess(peer, Operation::Kind::kAtomic, size);
  if (!access) return;
  Operation& atomic = ledger_.Begin(*std::move(access));
  Track(atomic, size == 8 ? StartAtomic<std::uint64_t>(random(), peer->endpoint, atomic)
                          : StartAtomic<std::uint32_t>(random(), peer->endpoint, atomic));
}

}  // namespace towline::simulation
