#include "ud/host.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"

namespace towline::test {
namespace {

constexpr std::size_t kSegmentBytes = sizeof(ud::Incarnation) + sizeof(std::uint32_t);

}  // namespace

Wire ToWire(const ud::Packet& packet) {
  Wire wire(ud::Header::kBytes + packet.payload.size());
  packet.header.Encode(wire.data());
  std::ranges::copy(packet.payload, wire.begin() + ud::Header::kBytes);
  return wire;
}

ud::Header HeaderOf(const Wire& wire) { return ud::Header::Decode(wire.data()); }

std::string Describe(const Wire& wire) {
  constexpr std::array kNames{"?", "CREQ", "CREP", "ACK", "DATA", "FIN", "RESET"};
  const ud::Header header = HeaderOf(wire);
  return absl::StrFormat(
      "%s %x>%x psn=%d ack=%d sack=%x", kNames.at(static_cast<std::size_t>(header.type)),
      static_cast<std::uint64_t>(header.from), static_cast<std::uint64_t>(header.to), header.psn,
      header.ack, header.sack);
}

Host::Host(const Spec& spec)
    : spec_(spec), commons_(pool_, counters_, spec.buffers, std::chrono::hours(1)) {}

Host::End& Host::AddEnd(Script script, bool dialled) {
  const ud::Incarnation id{(std::uint64_t{spec_.number} << 32) + ends_.size() + 1};
  return ends_.emplace_back(commons_, id, spec_.first_psn, script, dialled);
}

void Host::Dial(Script script, core::Instant now) {
  End& end = AddEnd(script, true);
  end.Dial({.packet_bytes = ud::Call::kMinPacketBytes});
  Service(end, now);
}

void Host::Receive(Wire wire, core::Instant now) {
  if (free_.empty()) free_.push_back(&arrivals_.emplace_back());
  Arrival& arrival = *free_.back();
  free_.pop_back();
  arrival.wire = std::move(wire);
  arrival.bytes = arrival.wire;
  arrival.held = true;

  const ud::Dispatched outcome = ud::Dispatch(commons_, arrival, now, [this](const ud::Call&) {
    return &AddEnd(spec_.when_called, false);
  });
  if (outcome.reset) output_.push_back(ToWire({*outcome.reset}));
  if (auto* end = static_cast<End*>(outcome.connection)) {
    while (ud::Datagram* next = commons_.in_order.front()) {
      commons_.spent.PushBack(*next);
      core::WireReader segment(next->payload());
      Require(segment.Get<ud::Incarnation>() == end->peer(), "data of another connection");
      Require(segment.Get<std::uint32_t>() == end->received++, "data out of order, or twice");
    }
    Service(*end, now);
  }
  Require(commons_.in_order.empty(), "data for no connection");
  ReleaseSpent();
}

core::Instant Host::deadline() const {
  core::Instant earliest = core::kNever;
  for (const End& end : ends_) earliest = std::min(earliest, end.deadline());
  return earliest;
}

void Host::OnTimeout(core::Instant now) {
  for (End& end : ends_) {
    end.OnTimeout(now);
    Service(end, now);
  }
  ReleaseSpent();
}

void Host::Service(End& end, core::Instant now) {
  end.opened |= end.state() == End::State::kOpen || end.ended_as(End::Ending::kHungUp);
  while (true) {
    while (end.has_packet()) output_.push_back(ToWire(end.TakePacket(now)));
    if (!end.has_room()) break;
    if (end.sent < end.script.sends) {
      const MutableBytes segment = end.Append(kSegmentBytes);
      core::Store(segment.data(), end.id());
      core::Store(&segment[sizeof(ud::Incarnation)], end.sent++);
    } else if (end.script.hangs_up && end.received == end.script.expects) {
      end.HangUp();
    } else {
      break;
    }
  }
  if (end.has_ack()) output_.push_back(ToWire(end.TakeAck()));
}

void Host::ReleaseSpent() {
  while (auto* arrival = static_cast<Arrival*>(commons_.spent.PopFront())) {
    Require(std::exchange(arrival->held, false), "a buffer came back twice");
    free_.push_back(arrival);
  }
}

int Host::held() const { return static_cast<int>(arrivals_.size() - free_.size()); }

}  // namespace towline::test
