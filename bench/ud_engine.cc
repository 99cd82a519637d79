// UD's engine alone: what it costs to send, receive and acknowledge one small packet.
#include <benchmark/benchmark.h>

#include <array>
#include <chrono>

#include "transport/ib_ud/engine/connection.h"

namespace towline::ud {
namespace {

constexpr int kBuffers = 256;
constexpr std::size_t kPayloadBytes = 16;

struct Side {
  Side(std::uint64_t id, std::uint64_t peer) : connection(context, id) { connection.Open(peer); }

  void Receive(const Packet& packet, core::Instant now) {
    packet.header.Encode(buffer.data());
    std::ranges::copy(packet.payload, buffer.begin() + Header::kBytes);
    const MutableBytes datagram = std::span(buffer).first(Header::kBytes + packet.payload.size());
    Header header;
    if (!Header::Parse(datagram, header)) return;
    connection.Receive(header, datagram.subspan(Header::kBytes), now,
                       [this](Bytes) { ++delivered; });
  }

  core::BlockPool pool;
  core::PacketCounters counters;
  Context context{pool, counters, kBuffers, std::chrono::hours(1)};
  std::array<std::byte, Header::kBytes + kPayloadBytes> buffer{};
  Connection connection;
  std::int64_t delivered = 0;
};

// The argument: one packet in so many is lost, or none.
void UdEngineStream(benchmark::State& state) {
  Side from(1, 2);
  Side to(2, 1);
  Outbound& outbound = from.connection.outbound();
  core::Instant now{};

  std::int64_t until_loss = state.range(0);
  for ([[maybe_unused]] auto round : state) {
    now += std::chrono::microseconds(1);
    if (!outbound.has_packet() && outbound.window_is_open()) outbound.Append(kPayloadBytes);
    if (!outbound.has_packet()) {
      std::ignore = from.connection.OnTimeout(now = from.connection.deadline());
    }
    while (outbound.has_packet()) {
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
