#include "transport/ib_rc/connector.h"

#include <algorithm>
#include <cerrno>

#include "core/base/text.h"

namespace towline::rc {
namespace {

// Connections that the worker has not taken yet. Further callers are told to wait.
constexpr std::size_t kMaxBacklog = 256;
constexpr int kMaxReadDepth = 16;

std::uint8_t DepthOf(int limit) {
  return static_cast<std::uint8_t>(std::clamp(limit, 1, kMaxReadDepth));
}
std::uint32_t DrawPsn() { return static_cast<std::uint32_t>(ib::DrawRandom()) & kNumberMask; }

core::WireWriter Begin(SetupRequest kind, LinkId ours) {
  core::WireWriter out;
  out.Put(kind);
  out.Put<LinkId>(~ours);
  return out;
}

std::vector<std::byte> Reply(SetupReply verdict, const Terms* terms = nullptr,
                             std::string_view why = {}) {
  core::WireWriter out;
  out.Put(verdict);
  if (terms != nullptr) terms->Encode(out);
  out.PutBytes(core::AsBytes(why));
  return std::move(out).Finish();
}

}  // namespace

Result<std::unique_ptr<Connector>> Connector::Start(const core::Runtime& runtime,
                                                    core::EventLoop& loop,
                                                    const Resources& resources,
                                                    const ib::Services& services,
                                                    const ib::Threading& threading) {
  auto connector =
      std::make_unique<Connector>(runtime, loop, resources, services, threading.launch);
  if (Status status = connector->channel_.Open(); !status.ok()) return status;
  auto sideline = threading.start(*connector);
  if (!sideline.ok()) return sideline.status();
  connector->sideline_ = *std::move(sideline);
  return connector;
}

Connector::Connector(const core::Runtime& runtime, core::EventLoop& loop,
                     const Resources& resources, const ib::Services& services, std::launch launch)
    : peer_timeout_(runtime.settings.peer_timeout),
      loop_(loop),
      resources_(resources),
      services_(services),
      channel_(*resources.device, launch, *runtime.clock, peer_timeout_, *this) {}

void Connector::Dial(LinkId link, const ib::Destination& to) {
  Command([this, link, to] { StartDial(link, to); });
}

void Connector::Renew(LinkId link) {
  Command([this, link] { StartRenewal(link); });
}

void Connector::Forget(LinkId link) {
  Command([this, link] {
    const auto gone = links_.extract(link);
    if (gone.empty()) return;
    channel_.Cancel(gone.mapped().exchange);
    exchanges_.erase(gone.mapped().exchange);
  });
}

void Connector::Command(absl::AnyInvocable<void()> command) {
  if (sideline_ == nullptr) return;
  commands_.Push(std::move(command));
  sideline_->Wake();
}

void Connector::Report(News news) {
  news_.Push(std::move(news));
  loop_.Interrupt();
}

core::Instant Connector::Step() {
  for (auto& command : commands_.TakeAll()) command();
  return channel_.Step();
}

void Connector::StartDial(LinkId id, const ib::Destination& to) {
  Link link{.peer = to.setup};
  if (Status status = CreateQueuePairs(link); !status.ok()) {
    return Report({News::Kind::kDialed, id, std::move(status)});
  }
  core::WireWriter request = Begin(SetupRequest::kConnect, id);
  request.Put(to.service);
  link.ours.Encode(request);
  Ask(id, links_[id] = std::move(link), std::move(request));
}

// Our initiator is gone. The peer rewires its responder to a new one.
void Connector::StartRenewal(LinkId id) {
  Link& link = links_.at(id);
  Result<QueuePair> initiator = CreateQueuePair(resources_, Role::kInitiator);
  if (!initiator.ok()) return Report({News::Kind::kRenewed, id, initiator.status()});
  link.unfinished.initiator = *std::move(initiator);
  link.ours.initiator = link.unfinished.initiator.qp->qp_num;
  link.ours.psn = DrawPsn();

  core::WireWriter request = Begin(SetupRequest::kRenew, id);
  for (const std::uint32_t field : {++link.our_renewals, link.ours.initiator, link.ours.psn}) {
    request.Put(field);
  }
  Ask(id, link, std::move(request));
}

// Each exchange has an id of its own, so a late reply to an earlier one answers nothing.
void Connector::Ask(LinkId id, Link& link, core::WireWriter request) {
  link.exchange = channel_.Ask(link.peer, std::move(request).Finish());
  exchanges_[link.exchange] = id;
}

void Connector::OnOutcome(ib::SetupChannel::Id exchange, const Result<Bytes>& reply) {
  const LinkId id = exchanges_.extract(exchange).mapped();
  Link& link = links_.at(id);
  const Status status = reply.ok() ? Finish(link, *reply) : reply.status();
  Connection connection = std::exchange(link.unfinished, {});
  Report({link.our_renewals == 0 ? News::Kind::kDialed : News::Kind::kRenewed, id,
          status.ok() ? Result<Connection>(std::move(connection)) : Result<Connection>(status)});
}

Status Connector::Finish(Link& link, Bytes reply) {
  core::WireReader in(reply);
  const auto verdict = in.Get<SetupReply>();
  if (verdict == SetupReply::kUnknown) return {Code::kRefused, "cannot connect", ECONNREFUSED};
  if (verdict != SetupReply::kDone) {
    return {Code::kRefused,
            "the peer reports " + core::Quote(core::AsText(in.rest()), in.rest().size())};
  }
  if (link.our_renewals != 0) {
    return WireOne(link, *link.unfinished.initiator.qp, Role::kInitiator, link.theirs.responder);
  }
  const std::optional<Terms> theirs = Terms::Decode(in);
  if (!theirs) return {Code::kProtocol, "the peer's terms for RC are malformed"};
  link.theirs = *theirs;
  return WireAll(link);
}

std::optional<Connector::Body> Connector::OnRequest(const ib::DatagramAddress& from,
                                                    Bytes request) {
  core::WireReader in(request);
  const auto kind = in.Get<SetupRequest>();
  const auto id = in.Get<LinkId>();
  if (kind == SetupRequest::kConnect) return OnConnect(from, id, in);
  return kind == SetupRequest::kRenew ? OnRenew(from, id, in) : Reply(SetupReply::kUnknown);
}

std::optional<Connector::Body> Connector::OnConnect(const ib::DatagramAddress& from, LinkId id,
                                                    core::WireReader in) {
  if (const auto known = links_.find(id); known != links_.end()) {
    const bool repeated = known->second.peer == from;
    return repeated ? Reply(SetupReply::kDone, &known->second.ours) : Reply(SetupReply::kUnknown);
  }
  const auto service = in.Get<ib::Service>();
  const std::optional<Terms> theirs = Terms::Decode(in);
  if (!theirs || !services_.IsOpen(service)) return Reply(SetupReply::kUnknown);
  if (news_.size() >= kMaxBacklog) return std::nullopt;
  Link link{.peer = from, .theirs = *theirs};
  Status status = CreateQueuePairs(link);
  if (status.ok()) status = WireAll(link);
  if (!status.ok()) return Reply(SetupReply::kFailed, nullptr, status.ToString());
  // Before the reply, so that the worker can know the queue pair by the time of its first packet.
  Report({News::Kind::kAccepted, id, std::exchange(link.unfinished, {}), service});
  return Reply(SetupReply::kDone, &(links_[id] = std::move(link)).ours);
}

Connector::Body Connector::OnRenew(const ib::DatagramAddress& from, LinkId id,
                                   core::WireReader in) {
  const auto found = links_.find(id);
  const auto responder = found == links_.end() ? nullptr : found->second.responder.lock();
  const auto renewal = in.Get<std::uint32_t>();
  const std::uint32_t initiator = in.Get<std::uint32_t>() & kNumberMask;
  const std::uint32_t psn = in.Get<std::uint32_t>() & kNumberMask;
  if (responder == nullptr || found->second.peer != from || !in.ok()) {
    return Reply(SetupReply::kUnknown);
  }
  Link& link = found->second;
  // A repeated or late request must not reset a responder that is in use again.
  if (renewal <= link.their_renewals) return Reply(SetupReply::kDone);
  link.theirs.psn = psn;
  if (const Status status = WireOne(link, *responder, Role::kResponder, initiator); !status.ok()) {
    return Reply(SetupReply::kFailed, nullptr, status.ToString());
  }
  link.their_renewals = renewal;
  return Reply(SetupReply::kDone);
}

Status Connector::CreateQueuePairs(Link& link) const {
  Connection& connection = link.unfinished;
  QueuePair responder;
  for (const auto& [role, made] : {std::pair(Role::kMessages, &connection.messages),
                                   std::pair(Role::kInitiator, &connection.initiator),
                                   std::pair(Role::kResponder, &responder)}) {
    Result<QueuePair> created = CreateQueuePair(resources_, role);
    if (!created.ok()) return created.status();
    *made = *std::move(created);
  }
  link.responder = connection.responder = std::move(responder.qp);
  const ib::Device& device = *resources_.device;
  link.ours = {.messages = connection.messages.qp->qp_num,
               .initiator = connection.initiator.qp->qp_num,
               .responder = connection.responder->qp_num,
               .psn = DrawPsn(),
               .max_message = device.port().max_message,
               .mtu = static_cast<std::uint8_t>(device.port().mtu),
               .responder_depth = DepthOf(device.limits().max_qp_rd_atom)};
  return {};
}

Status Connector::WireAll(Link& link) const {
  Connection& connection = link.unfinished;
  connection.peer = link.peer.port;
  connection.max_message = std::min(link.ours.max_message, link.theirs.max_message);
  connection.read_depth = ReadDepth(link);
  Status status = WireOne(link, *connection.messages.qp, Role::kMessages, link.theirs.messages);
  if (status.ok())
    status = WireOne(link, *connection.initiator.qp, Role::kInitiator, link.theirs.responder);
  if (status.ok())
    status = WireOne(link, *connection.responder, Role::kResponder, link.theirs.initiator);
  return status;
}

std::uint8_t Connector::ReadDepth(const Link& link) const {
  return std::min(DepthOf(resources_.device->limits().max_qp_init_rd_atom),
                  link.theirs.responder_depth);
}

Status Connector::WireOne(const Link& link, ibv_qp& qp, Role role, std::uint32_t peer_qp) const {
  const ib::Device& device = *resources_.device;
  return Wire(qp, role,
              {.path = device.port().PathTo(link.peer.port),
               .mtu = static_cast<ibv_mtu>(std::min(link.ours.mtu, link.theirs.mtu)),
               .peer_qp = peer_qp,
               .send_psn = link.ours.psn,
               .receive_psn = link.theirs.psn,
               .initiator_depth = ReadDepth(link),
               .responder_depth = link.ours.responder_depth,
               .peer_timeout = peer_timeout_,
               .atomics = device.limits().atomic_cap != IBV_ATOMIC_NONE});
}

}  // namespace towline::rc
