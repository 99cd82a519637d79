// UD's engine alone: what it costs to send, receive and acknowledge one small packet.
#include <benchmark/benchmark.h>

#include <array>
#include <chrono>

#include "transport/ib_ud/engine/dispatch.h"

namespace towline::ud {
namespace {

constexpr int kBuffers = 256;
constexpr std::size_t kPayloadBytes = 16;

struct Side {
  explicit Side(Incarnation id) : connection(commons, id, 0) {
    for (Slot& slot : slots) commons.spent.PushBack(slot);
  }

  void Receive(const Packet& packet, core::Instant now) {
    auto& slot = static_cast<Slot&>(*commons.spent.PopFront());
    packet.header.Encode(slot.storage.data());
    std::ranges::copy(packet.payload, slot.storage.begin() + Header::kBytes);
    slot.bytes = std::span(slot.storage).first(Header::kBytes + packet.payload.size());
    Dispatch(commons, slot, now, [this](const Call&) { return &connection; });
    for (; !commons.in_order.empty(); ++delivered)
      commons.spent.PushBack(*commons.in_order.front());
  }

  struct Slot : Datagram {
    std::array<std::byte, Header::kBytes + kPayloadBytes> storage{};
  };

  core::BlockPool pool;
  core::PacketCounters counters;
  Commons commons{pool, counters, kBuffers, std::chrono::hours(1)};
  std::array<Slot, kBuffers> slots;
  Connection connection;
  std::int64_t delivered = 0;
};

// The argument: one packet in so many is lost, or none.
void UdEngineStream(benchmark::State& state) {
  Side from(Incarnation{1});
  Side to(Incarnation{2});
  core::Instant now{};
  from.connection.Dial({.packet_bytes = 4096});
  to.Receive(from.connection.TakePacket(now), now);
  from.Receive(to.connection.TakePacket(now), now);

  std::int64_t until_loss = state.range(0);
  for ([[maybe_unused]] auto round : state) {
    now += std::chrono::microseconds(1);
    if (from.connection.has_room()) from.connection.Append(kPayloadBytes);
    if (!from.connection.has_packet()) from.connection.OnTimeout(now = from.connection.deadline());
    while (from.connection.has_packet()) {
      const Packet packet = from.connection.TakePacket(now);
      if (--until_loss != 0) {
        to.Receive(packet, now);
      } else {
        until_loss = state.range(0);
      }
    }
    if (to.connection.has_ack()) from.Receive(to.connection.TakeAck(), now);
  }
  state.SetItemsProcessed(to.delivered);
}
BENCHMARK(UdEngineStream)->Arg(0)->Arg(100)->Arg(20);

}  // namespace
}  // namespace towline::ud
