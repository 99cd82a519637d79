// A simulated process's regions and one-sided operations.
#include <cstring>

#include "simulation/process.h"

namespace towline::simulation {
namespace {

std::uint64_t Apply(AtomicOp op, std::uint64_t word, std::uint64_t operand,
                    std::uint64_t expected) {
  switch (op) {
    case AtomicOp::kAdd: return word + operand;
    case AtomicOp::kSwap: return operand;
    case AtomicOp::kCompareSwap: return word == expected ? operand : word;
    case AtomicOp::kAnd: return word & operand;
    case AtomicOp::kOr: return word | operand;
    case AtomicOp::kXor: return word ^ operand;
  }
  return word;
}

template <typename Piece>
std::vector<Piece> InPlace(const std::vector<MutableBytes>& parts, std::uint64_t offset) {
  std::vector<Piece> pieces;
  pieces.reserve(parts.size());
  for (const MutableBytes part : parts)
    pieces.push_back({std::exchange(offset, offset + part.size()), part});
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
  ledger_.Revoked(*exposed->area);
}

std::optional<Operation> Process::DrawAccess(Peer* peer, Operation::Kind kind, std::size_t size) {
  if (peer == nullptr || peer->endpoint.peer() == WorkerId::kNone) return std::nullopt;
  const std::vector<Area*>& areas = board_.workers.at(peer->endpoint.peer()).areas;
  // No NIC serves a worker's endpoint to itself.
  const bool own_nic = world_.scenario().atomics_by_nic && peer->link->peer == node_;
  if (areas.empty() || (kind == Operation::Kind::kAtomic && own_nic)) return std::nullopt;
  Area& area = *areas[areas.size() - 1 - random().Skewed(areas.size() - 1)];
  Operation access{.kind = kind, .owner = node_, .link = peer->link, .size = size, .area = &area};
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
  access->notifies = random().OneIn(3);
  access->match = 1;
  Operation& put = ledger_.Begin(*std::move(access));
  const AccessOptions options{put.notifies ? std::optional(put.match.tag) : std::nullopt,
                              put.number};
  Track(put,
        peer->endpoint.Put(put.area->key,
                           InPlace<PutPiece>(Cut<MutableBytes>(put.buffer), put.offset), options));
}

void Process::Get() {
  Peer* peer = AnyPeer();
  std::optional<Operation> access = DrawAccess(peer, Operation::Kind::kGet, DrawSize());
  if (!access) return;
  Operation& get = ledger_.Begin(*std::move(access));
  Track(get, peer->endpoint.Get(get.area->key,
                                InPlace<GetPiece>(Cut<MutableBytes>(get.buffer), get.offset)));
}

void Process::Atomic() {
  Peer* peer = AnyPeer();
  const std::size_t size = random().OneIn(2) ? 4 : 8;
  std::optional<Operation> access = DrawAccess(peer, Operation::Kind::kAtomic, size);
  if (!access) return;
  Operation& atomic = ledger_.Begin(*std::move(access));
  std::uint64_t word = 0;
  std::memcpy(&word, &atomic.area->original[atomic.offset], size);
  const auto op = static_cast<AtomicOp>(random().Between(0, 5));
  const std::uint64_t operand = random().Between(0, UINT64_MAX);
  const std::uint64_t expected = word ^ random().Between(0, 1);
  const std::uint64_t result = Apply(op, word, operand, expected);
  atomic.effect.resize(size);
  std::memcpy(atomic.effect.data(), &result, size);
  const RemoteKey& key = atomic.area->key;
  Track(atomic, size == 8 ? peer->endpoint.Atomic64(key, atomic.offset, op, operand, expected)
                          : peer->endpoint.Atomic32(key, atomic.offset, op,
                                                    static_cast<std::uint32_t>(operand),
                                                    static_cast<std::uint32_t>(expected)));
}

}  // namespace towline::simulation
