// The frames of one-sided operations in software, and of a rendezvous by read windows.
#pragma once

#include <cstdint>
#include <optional>

#include "core/endpoint/frames.h"
#include "core/lane/execution.h"
#include "core/memory/ipc_guard.h"

namespace towline::core {

// Requests that may await their responses. This bounds what the target queues for them to 2 MiB
// (G7). Fewer would leave a long link idle during a batch of small pieces.
inline constexpr std::size_t kMaxOpenRequests = 16384;
inline constexpr std::size_t kMaxAccessChunk = std::size_t{512} << 10;

// Asks the peer's software to execute one Work, with a put's data as its payload. Each gets a
// kAccessResponse, in order: a Control whose `detail` is an AccessResult and `value` what an atomic
// fetched, with a get's data. A success with no data also answers the next `id` requests.
struct AccessRequest {
  static constexpr std::size_t encoded_size() { return 48; }
  void EncodeTo(std::byte* to) const {
    StoreAll(to, FrameType::kAccessRequest, work.kind, work.op,
             static_cast<std::uint8_t>(work.by_reference), static_cast<std::uint32_t>(work.size),
             work.region[0], work.region[1], work.offset, work.operand, work.expected);
  }
  static std::size_t LargestOf(const Work& work) {
    return work.by_reference ? IpcReference::kMaxReferencedBytes : kMaxAccessChunk;
  }
  // What travels with a put, or with the response to a get.
  static std::size_t PayloadOf(const Work& work) {
    return work.by_reference ? IpcReference::kBytes : work.size;
  }

  static std::optional<AccessRequest> Decode(Bytes header, std::size_t payload_size) {
    if (header.size() != encoded_size()) return std::nullopt;
    const Work work{.kind = Load<Work::Kind>(&header[1]),
                    .op = Load<AtomicKind>(&header[2]),
                    .by_reference = header[3] != std::byte{0},
                    .region = {Load<std::uint64_t>(&header[8]), Load<std::uint64_t>(&header[16])},
                    .offset = Load<std::uint64_t>(&header[24]),
                    .size = Load<std::uint32_t>(&header[4]),
                    .operand = Load<std::uint64_t>(&header[32]),
                    .expected = Load<std::uint64_t>(&header[40])};
    const bool size_ok = work.kind == Work::Kind::kAtomic
                             ? work.size == 4 || work.size == 8
                             : work.size != 0 && work.size <= LargestOf(work);
    const bool ok = size_ok && work.kind <= Work::Kind::kFetchKey && work.op <= AtomicKind::kXor &&
                    (!work.by_reference || work.kind <= Work::Kind::kGet) &&
                    payload_size == (work.kind == Work::Kind::kPut ? PayloadOf(work) : 0);
    return ok ? std::optional(AccessRequest{work}) : std::nullopt;
  }

  Work work;
};

// Takes the place of a kChunk on a lane with a Lane::Device: it names registered bytes of the
// message, which the receiver reads by itself and then answers with kReadDone.
struct ReadWindow {
  // Below this, copying costs less than registering. It also bounds the answers that a peer can
  // make us queue by the size of our own buffers.
  static constexpr std::size_t kMinBytes = std::size_t{64} << 10;
  // So a sender pins at most 16 MiB for each rail of an endpoint.
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 20;
  static constexpr std::size_t kMaxOpen = Registrar::kMaxWindows * kMaxPorts;

  static constexpr std::size_t encoded_size() { return 36; }
  void EncodeTo(std::byte* to) const {
    StoreAll(to, FrameType::kReadWindow, key.port, std::uint16_t{0}, size, id, offset, key.address,
             key.key);
  }
  static std::optional<ReadWindow> Decode(Bytes header) {
    if (header.size() != encoded_size() || Load<std::uint32_t>(&header[4]) < kMinBytes) {
      return std::nullopt;
    }
    return ReadWindow{.id = Load<std::uint64_t>(&header[8]),
                      .offset = Load<std::uint64_t>(&header[16]),
                      .size = Load<std::uint32_t>(&header[4]),
                      .key = {Load<std::uint64_t>(&header[24]), Load<std::uint32_t>(&header[32]),
                              Load<std::uint8_t>(&header[1])}};
  }

  std::uint64_t id = 0;
  std::uint64_t offset = 0;
  std::uint32_t size = 0;
  DeviceKey key;
};

}  // namespace towline::core
