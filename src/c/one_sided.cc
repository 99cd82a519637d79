// Regions, and the operations on them.
#include "c/messages.h"

using namespace towline;     // NOLINT(*-using-namespace)
using namespace towline::c;  // NOLINT(*-using-namespace)

static_assert(TOWLINE_ATOMIC_XOR == static_cast<int>(AtomicOp::kXor) &&
              TOWLINE_ATOMICS_BY_NIC == static_cast<int>(AtomicsBy::kNic));

namespace {

Rights RightsOf(uint32_t bits) {
  if (bits > (TOWLINE_RIGHT_GET | TOWLINE_RIGHT_PUT | TOWLINE_RIGHT_ATOMIC)) {
    throw InvalidArgument{"the rights have a bit that is no TOWLINE_RIGHT"};
  }
  return {.get = (bits & TOWLINE_RIGHT_GET) != 0,
          .put = (bits & TOWLINE_RIGHT_PUT) != 0,
          .atomic = (bits & TOWLINE_RIGHT_ATOMIC) != 0};
}

RegionOptions RegionOptionsOf(const towline_region_options* theirs) {
  if (theirs == nullptr) return {};
  const towline_region_options options = ReadStruct(theirs);
  return {.rights = RightsOf(options.rights),
          .atomics_by =
              EnumOf(options.atomics_by, AtomicsBy::kNic, "there is no such towline_atomics_by")};
}

AccessOptions AccessOptionsOf(const towline_access_options* theirs) {
  const towline_access_options options = ReadStruct(theirs);
  return {.notify = options.notify ? std::optional(options.notify_tag) : std::nullopt,
          .immediate = options.immediate,
          .memory = MemoryKindOf(options.memory),
          .stream = options.stream};
}

template <typename Piece>
auto PiecesOf(const towline_piece* pieces, size_t count) {
  return ListOf(pieces, count, [](towline_piece piece) {
    return Piece{piece.offset, BytesAt(piece.data, piece.size)};
  });
}

}  // namespace

towline_code towline_worker_register(towline_worker* worker, void* memory, size_t size,
                                     const towline_region_options* options,
                                     towline_region** region) {
  return Create(
      region, [&] { return Of(worker).Register(BytesAt(memory, size), RegionOptionsOf(options)); });
}

towline_code towline_worker_allocate(towline_worker* worker, size_t size,
                                     const towline_region_options* options,
                                     towline_region** region) {
  return Create(region, [&] { return Of(worker).Allocate(size, RegionOptionsOf(options)); });
}

void* towline_region_bytes(const towline_region* region, size_t* size) {
  return DataOf(Of(region).bytes(), size);
}

towline_code towline_region_key(const towline_region* region, towline_key** key) {
  return Create(key, [&]() -> Result<RemoteKey> {
    if (region == nullptr) return Status(Code::kStaleHandle, "the region is NULL");
    return region->value.key();
  });
}

towline_code towline_region_lease(const towline_region* region, size_t offset, size_t size,
                                  uint32_t rights, towline_region** lease) {
  return Create(lease, [&] { return Of(region).Lease(offset, size, RightsOf(rights)); });
}

void towline_region_revoke(towline_region* region) { Of(region).Revoke(); }

void towline_region_free(towline_region* region) { delete region; }

towline_request* towline_endpoint_put(towline_endpoint* endpoint, const towline_key* key,
                                      uint64_t offset, const void* data, size_t size,
                                      const towline_access_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Put(Of(key), offset, BytesAt(data, size), AccessOptionsOf(options));
  });
}

towline_request* towline_endpoint_put_batch(towline_endpoint* endpoint, const towline_key* key,
                                            const towline_piece* pieces, size_t count,
                                            const towline_access_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Put(Of(key), PiecesOf<PutPiece>(pieces, count), AccessOptionsOf(options));
  });
}

towline_request* towline_endpoint_get(towline_endpoint* endpoint, const towline_key* key,
                                      uint64_t offset, void* buffer, size_t size,
                                      const towline_access_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Get(Of(key), offset, BytesAt(buffer, size), AccessOptionsOf(options));
  });
}

towline_request* towline_endpoint_get_batch(towline_endpoint* endpoint, const towline_key* key,
                                            const towline_piece* pieces, size_t count,
                                            const towline_access_options* options) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Get(Of(key), PiecesOf<GetPiece>(pieces, count), AccessOptionsOf(options));
  });
}

towline_request* towline_endpoint_atomic32(towline_endpoint* endpoint, const towline_key* key,
                                           uint64_t offset, towline_atomic_op op,
                                           uint32_t operand) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Atomic32(Of(key), offset,
                       EnumOf(op, AtomicOp::kXor, "there is no such towline_atomic_op"), operand);
  });
}

towline_request* towline_endpoint_atomic64(towline_endpoint* endpoint, const towline_key* key,
                                           uint64_t offset, towline_atomic_op op,
                                           uint64_t operand) {
  return StartOn(endpoint, [&](Endpoint& to) {
    return to.Atomic64(Of(key), offset,
                       EnumOf(op, AtomicOp::kXor, "there is no such towline_atomic_op"), operand);
  });
}

towline_request* towline_endpoint_compare_swap32(towline_endpoint* endpoint, const towline_key* key,
                                                 uint64_t offset, uint32_t expected,
                                                 uint32_t desired) {
  return StartOn(
      endpoint, [&](Endpoint& to) { return to.CompareSwap32(Of(key), offset, expected, desired); });
}

towline_request* towline_endpoint_compare_swap64(towline_endpoint* endpoint, const towline_key* key,
                                                 uint64_t offset, uint64_t expected,
                                                 uint64_t desired) {
  return StartOn(
      endpoint, [&](Endpoint& to) { return to.CompareSwap64(Of(key), offset, expected, desired); });
}

void towline_endpoint_fence(towline_endpoint* endpoint) { Of(endpoint).Fence(); }
