#include "ud/host.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace towline::test {
namespace {

constexpr std::size_t kSegmentBytes = sizeof(std::uint64_t) + sizeof(std::uint32_t);

}  // namespace

Wire ToWire(const ud::Packet& packet) {
  Wire wire(ud::Header::kBytes + packet.payload.size());
  packet.header.Encode(wire.data());
  std::ranges::copy(packet.payload, wire.begin() + ud::Header::kBytes);
  return wire;
}

ud::Header HeaderOf(const Wire& wire) {
  ud::Header header;
  Require(ud::Header::Parse(wire, header), "a malformed packet");
  return header;
}

std::string Describe(const Wire& wire) {
  const ud::Header header = HeaderOf(wire);
  return absl::StrFormat("%s %x>%x psn=%d ack=%d sack=%x",
                         header.type == ud::PacketType::kAck ? "ACK" : "DATA", header.from,
                         header.to, header.psn, header.ack, header.sack);
}

Host::Host(const Spec& spec)
    : spec_(spec), context_(pool_, counters_, spec.buffers, std::chrono::hours(1)) {}

Host::End& Host::AddEnd(Script script) {
  const std::uint64_t id =
      (std::uint64_t{spec_.number} << 48) | (++ends_made_ << 32) | spec_.first_psn;
  return ends_.emplace_back(context_, id, script);
}

void Host::Connect(Host& one, Script ones, Host& other, Script others, core::Instant now) {
  End& first = one.AddEnd(ones);
  End& second = other.AddEnd(others);
  first.Open(first.peer = second.id);
  second.Open(second.peer = first.id);
  one.Service(first, now);
  other.Service(second, now);
}

void Host::Receive(Wire wire, core::Instant now) {
  ud::Header header;
  const bool parsed = ud::Header::Parse(wire, header);
  const auto end = std::ranges::find(ends_, header.to, &End::id);
  const auto deliver = [&end](Bytes piece) {
    core::WireReader segment(piece);
    Require(segment.Get<std::uint64_t>() == end->peer, "data of another connection");
    Require(segment.Get<std::uint32_t>() == end->received++, "data out of order, or twice");
  };
  if (!parsed || end == ends_.end()) {
    ++counters_.dropped;
    return;
  }
  if (!end->Receive(header, std::span(wire).subspan(ud::Header::kBytes), now, deliver)) {
    ++counters_.dropped;
  }
  Service(*end, now);
}

core::Instant Host::deadline() const {
  core::Instant earliest = core::kNever;
  for (const End& end : ends_) earliest = std::min(earliest, end.deadline());
  return earliest;
}

void Host::OnTimeout(core::Instant now) {
  for (End& end : ends_) {
    Require(end.OnTimeout(now), "the path was taken for broken");
    Service(end, now);
  }
}

void Host::Service(End& end, core::Instant now) {
  while (true) {
    while (end.outbound().has_packet()) output_.push_back(ToWire(end.TakePacket(now)));
    if (!end.outbound().window_is_open() || end.sent == end.script.sends) break;
    const MutableBytes segment = end.outbound().Append(kSegmentBytes);
    core::Store(segment.data(), end.id);
    core::Store(&segment[sizeof end.id], end.sent++);
  }
  if (end.has_ack()) output_.push_back(ToWire(end.TakeAck()));
}

}  // namespace towline::test
