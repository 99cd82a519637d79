#include "transport/ib_common/connector.h"

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "core/base/random.h"
#include "core/base/text.h"
#include "transport/ib_common/transport.h"

namespace towline::ib {
namespace {

constexpr Duration kLongestResetAll = std::chrono::milliseconds(50);

void Report(const Connection& connection, auto event) {
  connection.transport->PostEvent(connection.id, std::move(event));
}

void ReportGone(const Connection& connection, const Status& cause) {
  Report(connection, [cause](Lane& lane) { lane.OnPeerGone(cause); });
}

}  // namespace

ConnectionId Connector::DrawId() { return core::DrawRandom() | (ConnectionId{1} << 63); }

Status Connector::Forgotten() {
  return {Code::kPeerLost, "the peer no longer knows the connection", ENOTCONN};
}

Connector::Connector(Adapter& adapter)
    : adapter_(adapter),
      thread_(adapter.device(), *adapter.runtime().clock, adapter.system(), *this) {}

void Connector::Serve(Transport& transport) {
  thread_.Command([this, &transport] { transports_.push_back(&transport); });
}

void Connector::Connect(Transport& transport, ConnectionId id, const Destination& to,
                        Divertible divertible) {
  thread_.Command([this, &transport, id, to, divertible] {
    Record& record = Add(transport, id, {to.address});
    if (const Status status = transport.control().Prepare(record); !status.ok()) {
      return ReportGone(record, status);
    }
    record.exchange = thread_.channel().Ask(
        to.address,
        Compose(RequestType::kConnect, transport.id(), to.service, id, divertible, record.terms),
        [this, &record](const SetupChannel::Outcome& outcome) {
          if (const Status status = OnConnected(record, outcome); !status.ok()) {
            ReportGone(record, status);
          }
        });
  });
}

void Connector::CheckPeer(ConnectionId id) {
  thread_.Command([this, id] {
    Record& record = records_.at(id);
    record.reports_answer = true;
    if (record.exchange == 0) AskPeer(record);
  });
}

void Connector::Disconnect(ConnectionId id, std::uint64_t offset, std::vector<std::byte> tail) {
  thread_.Command([this, id, offset, tail = std::move(tail)] {
    Record& record = records_.at(id);
    record.disconnect = Compose(RequestType::kDisconnect, record.peer.id, offset, tail);
    AskPeer(record);
  });
}

void Connector::Forget(ConnectionId id) {
  thread_.Command([this, id] {
    const auto found = records_.find(id);
    if (found == records_.end()) return;  // The lane failed before it could connect.
    SendReset(found->second, /*leaving=*/false);
    Erase(found->second);
  });
}

void Connector::ResetAll() {
  const core::Clock& clock = *adapter_.runtime().clock;
  const core::Instant deadline = clock.Now() + kLongestResetAll;
  // Destroying the queue pair would discard what it has yet to send.
  const auto await_sent = [&] {
    while (!thread_.channel().HasSentAll()) {
      if (clock.Now() >= deadline) return false;
      adapter_.system().pause(std::chrono::microseconds(10));
    }
    return true;
  };
  for (const auto& [id, record] : records_) {
    if (!thread_.channel().has_room() && !await_sent()) return;
    SendReset(record, /*leaving=*/true);
  }
  await_sent();
}

void Connector::SendReset(const Record& record, bool leaving) {
  if (record.peer.id == 0 || record.heard_reset) return;
  thread_.channel().Tell(record.peer, Compose(RequestType::kReset, record.peer.id,
                                              static_cast<std::uint8_t>(leaving)));
}

Connector::Record& Connector::Add(Transport& transport, ConnectionId id, const Peer& peer) {
  Record& record = records_[id];
  static_cast<Connection&>(record) = {&transport, id, transport.terms(), peer};
  return record;
}

void Connector::Erase(Record& record) {
  const ConnectionId id = record.id;
  thread_.channel().Cancel(record.exchange);
  record.transport->control().OnForget(id);
  if (record.accepted) by_caller_.erase(record.peer.id);
  records_.erase(id);
}

Status Connector::OnConnected(Record& record, const SetupChannel::Outcome& outcome) {
  record.exchange = 0;
  if (!outcome.ok()) return outcome.status();
  record.peer.path = outcome->path;
  core::WireReader in(outcome->body);
  const auto callee = in.Get<ConnectionId>();
  return Establish(record, callee, in, std::nullopt);
}

SetupChannel::Answer Connector::OnConnect(const SetupChannel::Request& request,
                                          core::WireReader in) {
  const auto transport =
      std::ranges::find(transports_, in.Get<core::TransportId>(), &Transport::id);
  const auto service = in.Get<Service>();
  const auto caller = in.Get<ConnectionId>();
  const bool divertible = in.Get<Divertible>() == Divertible::kYes;
  if (const auto repeated = by_caller_.find(caller); repeated != by_caller_.end()) {
    Record& record = *repeated->second;
    if (record.peer.address != request.from) return SetupChannel::Unknown();
    // Our reply may have been lost because the path was stale.
    if (std::exchange(record.peer.path, request.path) != request.path) {
      Report(record, [path = request.path](Lane& lane) { lane.Reroute(path); });
    }
    return Compose(record.id, record.terms);
  }
  if (transport == transports_.end() || !(*transport)->IsListening(service)) {
    return SetupChannel::Unknown();
  }
  if (divertible && (*transport)->control().IsFull()) return core::PastPeerLimit();
  if ((*transport)->has_too_many_events()) return std::nullopt;

  Record& record = Add(**transport, DrawId(), {request.from, request.path});
  Status status = (*transport)->control().Prepare(record);
  if (status.ok()) status = Establish(record, caller, in, service);
  if (!status.ok()) {
    Erase(record);
    return status;
  }
  record.accepted = true;
  by_caller_[caller] = &record;
  return Compose(record.id, record.terms);
}

// On the accepting side the event precedes our reply, so the worker can know the lane by the time
// that its first packet arrives.
Status Connector::Establish(Record& record, ConnectionId peer, core::WireReader& terms,
                            std::optional<Service> service) {
  std::optional<Terms> theirs = Terms::Decode(terms);
  if (!theirs || peer == 0) return {Code::kProtocol, "the terms of the connection are malformed"};
  theirs->mtu = std::min(theirs->mtu, record.terms.mtu);
  theirs->max_message = std::min(theirs->max_message, record.terms.max_message);
  theirs->read_depth = std::min(theirs->read_depth, adapter_.device().initiator_depth());
  record.peer.id = peer;
  record.peer.terms = *theirs;
  Result<TransportControl::Handover> handover = record.transport->control().Establish(record);
  if (!handover.ok()) return handover.status();
  record.transport->PostEstablished(record, service, *std::move(handover));
  Rest(record);
  return {};
}

SetupChannel::Answer Connector::OnRequest(const SetupChannel::Request& request) {
  core::WireReader in(request.body);
  const auto type = in.Get<RequestType>();
  if (type == RequestType::kConnect) return OnConnect(request, in);
  if (type < RequestType::kConnect) {
    return Status(Code::kProtocol, "the caller speaks protocol 1.0, and this library 2.0");
  }
  const auto found = records_.find(in.Get<ConnectionId>());
  if (found == records_.end() || found->second.peer.address.port != request.from.port) {
    return SetupChannel::Unknown();
  }
  Record& record = found->second;
  // It knows the connection's id, so another number means that its queue pair has been replaced.
  if (record.peer.id != 0 &&
      std::exchange(record.peer.address.qp, request.from.qp) != request.from.qp &&
      record.exchange != 0) {
    AskPeer(record);
  }
  if (type == RequestType::kReset) {
    // Nobody is left to answer a keepalive, and our worker may not take the news for long.
    record.Unlink();
    thread_.channel().Cancel(std::exchange(record.exchange, 0));
    const bool leaving = in.Get<std::uint8_t>() != 0;
    if (!std::exchange(record.heard_reset, true)) {
      ReportGone(record, leaving ? core::HungUp(ESHUTDOWN) : Forgotten());
    }
  } else if (type == RequestType::kDisconnect) {
    const auto offset = in.Get<std::uint64_t>();
    if (!std::exchange(record.heard_disconnect, true)) {
      Report(record, [offset, tail = Compose(in.rest())](Lane& lane) {
        lane.OnPeerDisconnected(offset, tail);
      });
    }
  } else if (type == RequestType::kKeepalive) {
    OnKeepalive(record, in.Get<std::uint32_t>() & kNumberMask);
  } else {
    // The peer may be connected, and ask, before its reply has reached us.
    if (record.peer.id == 0) return std::nullopt;
    return record.transport->control().OnRequest(
        record, type, {request.from, request.path, request.id, in.rest()});
  }
  return SetupChannel::Body();
}

// If the worker has no room for the news, a later keepalive brings it again.
void Connector::OnKeepalive(Record& record, std::uint32_t datagram_qp) {
  if (datagram_qp == 0 || record.peer.id == 0 || datagram_qp == record.peer.terms.qp ||
      record.transport->has_too_many_events()) {
    return;
  }
  record.peer.terms.qp = datagram_qp;
  Report(record, [datagram_qp](Lane& lane) { lane.Renumber(datagram_qp); });
}

core::Instant Connector::OnStep() {
  const core::Instant now = adapter_.runtime().clock->Now();
  const bool peers_need_our_number = thread_.channel().TakeRenumbered();
  while (!resting_.empty() && (resting_.front()->due <= now || peers_need_our_number)) {
    AskPeer(*resting_.front());
  }
  core::Instant due = resting_.empty() ? core::kNever : resting_.front()->due;
  for (Transport* transport : transports_) due = std::min(due, transport->control().OnStep());
  return due;
}

void Connector::OnOutOfMemory() noexcept { adapter_.ReportOutOfMemory(); }

void Connector::Rest(Record& record) {
  record.due = adapter_.runtime().clock->Now() + (adapter_.device().peer_timeout() / 4);
  resting_.PushBack(record);
}

void Connector::AskPeer(Record& record) {
  record.Unlink();
  thread_.channel().Cancel(record.exchange);
  record.exchange = thread_.channel().Ask(
      record.peer.address,
      record.disconnect.empty()
          ? Compose(RequestType::kKeepalive, record.peer.id, record.transport->terms().qp)
          : record.disconnect,
      [this, &record](const auto& outcome) { OnAnswer(record, outcome.status()); });
}

void Connector::OnAnswer(Record& record, const Status& answer) {
  record.exchange = 0;
  if (answer.system_error() == ECONNREFUSED) return ReportGone(record, Forgotten());
  if (!answer.ok()) {
    Status cause(Code::kPeerLost, std::string(answer.message()), answer.system_error());
    if (answer.system_error() == ETIMEDOUT) {
      cause = {Code::kPeerLost,
               "no sign of life within the peer timeout of " +
                   FormatDuration(adapter_.device().peer_timeout()),
               ETIMEDOUT};
    }
    return Report(record, [cause](Lane& lane) { lane.OnPeerSilent(cause); });
  }
  Rest(record);
  if (!std::exchange(record.disconnect, {}).empty()) Report(record, &Lane::OnDisconnectAnswered);
  if (std::exchange(record.reports_answer, false)) {
    Report(record, [](Lane& lane) {
      lane.NoteAnswer();
      lane.OnPeerAlive();
    });
  }
}

}  // namespace towline::ib
