#include "transport/ib_common/setup_channel.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "core/base/text.h"

namespace towline::ib {
namespace {

constexpr std::uint32_t kSetupMagic = 'T' | ('W' << 8) | ('S' << 16) | (1 << 24);
constexpr Duration kFirstInterval = std::chrono::milliseconds(20);
constexpr Duration kLongestInterval = std::chrono::milliseconds(320);

}  // namespace

void SetupChannel::Ask(Id id, const DatagramAddress& peer, Body request) {
  asking_[id] = {.peer = peer, .request = std::move(request)};
  next_due_ = {};
}

core::Instant SetupChannel::Step() {
  socket_.Receive([this](Bytes packet, std::uint32_t qp) { OnPacket(packet, qp); });
  const core::Instant now = clock_.Now();
  if (now < next_due_) return next_due_;

  next_due_ = core::kNever;
  std::vector<std::pair<Id, Status>> failed;
  for (auto& [id, exchange] : asking_) {
    if (exchange.due <= now) {
      if (Status status = Repeat(id, exchange); !status.ok()) failed.emplace_back(id, status);
    }
    next_due_ = std::min(next_due_, exchange.due);
  }
  for (const auto& [id, cause] : failed) {
    asking_.erase(id);
    client_.OnOutcome(id, cause);
  }
  return next_due_;
}

Status SetupChannel::Repeat(Id id, Exchange& exchange) {
  exchange.silence += exchange.interval;
  exchange.interval = std::clamp(2 * exchange.interval, kFirstInterval, kLongestInterval);
  if (exchange.silence + exchange.interval > patience_) {
    return {Code::kRefused,
            "no answer within the peer timeout of " + core::FormatDuration(patience_), ETIMEDOUT};
  }
  const Result<bool> resolved = socket_.Resolve(exchange.peer.port);
  if (!resolved.ok()) return resolved.status();
  Send(exchange.peer, Type::kRequest, id, exchange.request);
  exchange.due = clock_.Now() + exchange.interval;
  return {};
}

void SetupChannel::OnPacket(Bytes packet, std::uint32_t sender_qp) {
  core::WireReader in(packet);
  const auto magic = in.Get<std::uint32_t>();
  const auto type = in.Get<Type>();
  const DatagramAddress from{PortAddress::Decode(in), sender_qp};
  const auto id = in.Get<Id>();
  if (!in.ok() || magic != kSetupMagic || !socket_.address().port.CanReach(from.port)) return;

  if (type == Type::kRequest) {
    if (!*socket_.Resolve(from.port)) return;
    const std::optional<Body> reply = client_.OnRequest(from, in.rest());
    return Send(from, reply ? Type::kReply : Type::kWait, id, reply.value_or(Body()));
  }
  const auto exchange = asking_.find(id);
  if (exchange == asking_.end() || exchange->second.peer != from) return;
  if (type == Type::kWait) exchange->second.silence = {};
  if (type != Type::kReply) return;
  asking_.erase(exchange);
  client_.OnOutcome(id, in.rest());
}

void SetupChannel::Send(const DatagramAddress& to, Type type, Id id, Bytes body) {
  core::WireWriter out;
  out.Put(kSetupMagic);
  out.Put(type);
  socket_.address().port.Encode(out);
  out.Put(id);
  out.PutBytes(body.first(std::min(body.size(), kMaxBody)));
  socket_.Send(to, out.bytes());
}

}  // namespace towline::ib
