#include "core/worker/endpoint_table.h"

#include <algorithm>

#include "core/endpoint/self_lane.h"

namespace towline::core {
namespace {

constexpr std::size_t kRememberedPairs = 256;
constexpr std::size_t kRememberedSessions = 4096;

void Accumulate(Counters& total, const Counters& part) {
  total.messages_sent += part.messages_sent;
  total.bytes_sent += part.bytes_sent;
  total.messages_received += part.messages_received;
  total.bytes_received += part.bytes_received;
  total.rendezvous_sends += part.rendezvous_sends;
  total.unexpected_messages += part.unexpected_messages;
  total.credit_waits += part.credit_waits;
  total.control_frames += part.control_frames;
  total.failovers += part.failovers;
}

}  // namespace

Ref<EndpointCore> EndpointTable::ConnectToListener(Dialer::Plan plan, std::string name,
                                                   Bytes private_data, Duration timeout) {
  Entry& entry = Add(WorkerId::kNone, std::move(name));
  Ref endpoint(*entry.endpoint);
  Hello hello = endpoint->channel().Introduce(FrameType::kHello);
  hello.data.assign(private_data.begin(), private_data.end());
  Dial(entry, std::move(plan), std::move(hello), timeout);
  return endpoint;
}

Ref<EndpointCore> EndpointTable::ConnectToWorker(const Ticket& ticket, Dialer::Plan plan,
                                                 Duration timeout) {
  const Entry* paired = FindPaired(ticket.worker);
  if (paired != nullptr && paired->endpoint->channel().status().ok()) {
    Ref endpoint(*paired->endpoint);
    if (untaken_.erase(endpoint->channel().id()) == 0) endpoint->AddHandle();
    return endpoint;
  }

  Entry& entry = Add(ticket.worker, "worker " + FormatWorkerId(ticket.worker));
  Pair(entry);
  Ref endpoint(*entry.endpoint);
  Hello hello = endpoint->channel().Introduce(FrameType::kHello);
  plan.ticket = ticket;
  if (paired != nullptr) {
    entry.answered = std::max(paired->answered, paired->endpoint->channel().peer_incarnation());
    hello.answered = entry.answered;
  }
  if (ticket.worker == self_) {
    endpoint->channel().Open({MakeSelfLane(context_)}, hello, Share("the peer is this worker"));
  } else {
    Dial(entry, std::move(plan), std::move(hello), timeout);
  }
  return endpoint;
}

Ref<EndpointCore> EndpointTable::Accept(IncomingConnection& incoming) {
  Entry& entry = Add(incoming.hello().worker, incoming.peer_name());
  Ref endpoint(*entry.endpoint);
  if (incoming.failure().ok()) {
    Open(entry, incoming);
  } else {
    endpoint->channel().Fail(incoming.failure());
  }
  return endpoint;
}

// A late or repeated hello must neither disturb the connection that it helped to make, nor make
// another that nobody wants.
bool EndpointTable::IsRepeated(const Hello& hello, const Entry* paired) const {
  if (paired != nullptr && hello.incarnation == paired->endpoint->channel().peer_incarnation()) {
    return true;
  }
  return std::ranges::count(past_pairs_, std::pair(hello.worker, hello.incarnation)) != 0;
}

// A peer with a higher id may have dropped its dial for any of ours, not only for the latest.
EndpointTable::Entry* EndpointTable::FindDialing(WorkerId peer, Entry* paired) {
  if (paired != nullptr && paired->dialer != nullptr) return paired;
  const auto earlier = earlier_dials_.lower_bound({peer, EndpointId::kNone});
  const bool may_have_won =
      self_ < peer && earlier != earlier_dials_.end() && earlier->first == peer;
  return may_have_won ? &entries_.at(earlier->second) : nullptr;
}

void EndpointTable::Admit(std::unique_ptr<IncomingConnection> incoming) {
  if (!incoming->failure().ok()) return;
  const Hello& hello = incoming->hello();
  if (hello.worker == self_) return incoming->Refuse(Refusal::kWrongWorker);

  Entry* paired = FindPaired(hello.worker);
  if (IsRepeated(hello, paired)) return incoming->Refuse(Refusal::kTryAgain);
  if (Entry* dialing = FindDialing(hello.worker, paired)) {
    // If the peer has welcomed our dial already, the two have not crossed.
    if (hello.worker < self_ && EndpointId{hello.answered} != dialing->endpoint->channel().id()) {
      return Open(*dialing, *incoming);
    }
    if (dialing->crossed == nullptr || !dialing->crossed->failure().ok() ||
        dialing->crossed->hello().incarnation < hello.incarnation) {
      dialing->crossed = std::move(incoming);
    }
    return;
  }

  // The peer has moved on from any earlier endpoint, which ends when its own lane says so. If this
  // hello is the earlier one's, that was closed while it dialled and has messages to deliver.
  Ref endpoint = Accept(*incoming);
  const EndpointId id = endpoint->channel().id();
  if (paired == nullptr || hello.incarnation > paired->endpoint->channel().peer_incarnation()) {
    Pair(entries_.at(id));
  } else {
    if (IsUnseen(*paired)) endpoint->receiver().AdoptSource(paired->endpoint->receiver().source());
    RememberPast(endpoint->channel());
  }
  context_.tasks.PushBack(untaken_.try_emplace(id, *this, std::move(endpoint)).first->second);
}

const Key* EndpointTable::FindSessionKey(EndpointId id) {
  if (EndpointCore* endpoint = Find(id)) {
    const PathManager* paths = endpoint->channel().paths();
    return paths == nullptr ? nullptr : &paths->key();
  }
  const auto closed = std::ranges::find(closed_sessions_, id, &std::pair<EndpointId, Key>::first);
  return closed == closed_sessions_.end() ? nullptr : &closed->second;
}

void EndpointTable::Join(IncomingConnection& incoming) {
  const Hello& hello = incoming.hello();
  const EndpointId id{incoming.addressee().endpoint};
  EndpointCore* endpoint = Find(id);
  if (endpoint == nullptr) {
    return incoming.Refuse(FindSessionKey(id) != nullptr ? Refusal::kClosed : Refusal::kNoSession);
  }
  PathManager& paths = *endpoint->channel().paths();
  if (!paths.Suits(incoming.lane())) return incoming.Refuse(Refusal::kTryAgain);
  if (hello.divertible &&
      (!incoming.transport().can_spare_lane() || paths.IsRedundant(incoming.lane()))) {
    return incoming.Refuse(Refusal::kPeerLimit);
  }
  paths.Adopt(incoming.Welcome(paths.Introduce(FrameType::kWelcome)).lane, hello.path, hello);
}

void EndpointTable::SetEndpointHandler(SharedHandler<EndpointCore&> handler) {
  std::swap(endpoint_handler_, handler);
  for (Task& task : parked_) static_cast<Untaken&>(task).parked = false;
  context_.tasks.Prepend(parked_);
}

void EndpointTable::Announce(Untaken& untaken) {
  const Ref endpoint(*untaken.endpoint);
  const auto handler = endpoint_handler_;
  if (handler == nullptr && !endpoint->channel().ended()) {
    untaken.parked = true;
    return parked_.PushBack(untaken);
  }
  untaken_.erase(endpoint->channel().id());
  if (handler != nullptr) (*handler)(*endpoint);
}

EndpointCore* EndpointTable::Find(EndpointId id) {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &*found->second.endpoint;
}

void EndpointTable::AbortAll(const Status& cause, bool tell_peers) noexcept {
  for (auto& [id, entry] : entries_) entry.crossed.reset();
  untaken_.clear();
  while (!entries_.empty()) {
    const Ref endpoint(*entries_.begin()->second.endpoint);
    endpoint->Terminate(cause, tell_peers);
    entries_.erase(endpoint->channel().id());
  }
}

void EndpointTable::ForEach(absl::FunctionRef<void(EndpointCore&)> visit) const {
  for (const auto& [id, entry] : entries_) visit(*entry.endpoint);
}

Counters EndpointTable::traffic() const {
  Counters total = context_.ended_traffic;
  for (const auto& [id, entry] : entries_) Accumulate(total, entry.endpoint->channel().counters());
  return total;
}

void EndpointTable::OnEndpointEnded(EndpointCore& endpoint) {
  Channel& channel = endpoint.channel();
  Accumulate(context_.ended_traffic, channel.counters());
  const Entry* paired = FindPaired(channel.peer());
  // If it is no longer the pair's, its successor has adopted its messages.
  const bool leaves_unseen =
      paired != nullptr && &*paired->endpoint == &endpoint && IsUnseen(*paired);
  if (const auto untaken = untaken_.find(channel.id());
      untaken != untaken_.end() && untaken->second.parked) {
    untaken_.erase(untaken);
  }
  const auto node = entries_.extract(channel.id());
  if (paired == &node.mapped()) paired_.erase(channel.peer());
  earlier_dials_.erase({channel.peer(), channel.id()});
  if (leaves_unseen) RememberUnseen(endpoint);
  if (!channel.failed()) RememberPast(channel);
  if (!channel.failed() && channel.close().complete() && channel.paths() != nullptr) {
    if (closed_sessions_.size() == kRememberedSessions) closed_sessions_.pop_front();
    closed_sessions_.emplace_back(channel.id(), channel.paths()->key());
  }
  // We have given up our dial, but the peer still wants its own.
  if (node.mapped().crossed != nullptr) Admit(std::move(node.mapped().crossed));
}

EndpointTable::Entry& EndpointTable::Add(WorkerId peer, std::string name) {
  const EndpointId id{++last_id_};
  Ref endpoint(*new EndpointCore(context_, *this, id, peer, std::move(name)));
  endpoint->AddHandle();
  return entries_.emplace(id, Entry{std::move(endpoint)}).first->second;
}

EndpointTable::Entry* EndpointTable::FindPaired(WorkerId peer) {
  const auto found = paired_.find(peer);
  return found == paired_.end() ? nullptr : found->second;
}

void EndpointTable::Pair(Entry& entry) {
  const WorkerId peer = entry.endpoint->channel().peer();
  Receiver& receiver = entry.endpoint->receiver();
  if (const auto unseen = unseen_sources_.extract(peer)) receiver.AdoptSource(unseen.mapped());
  const Entry* earlier = std::exchange(paired_[peer], &entry);
  if (earlier == nullptr) return;
  if (IsUnseen(*earlier)) receiver.AdoptSource(earlier->endpoint->receiver().source());
  const Channel& channel = earlier->endpoint->channel();
  if (earlier->dialer == nullptr) return RememberPast(channel);
  earlier_dials_.emplace(channel.peer(), channel.id());
}

bool EndpointTable::IsUnseen(const Entry& entry) const {
  return endpoint_handler_ == nullptr && untaken_.contains(entry.endpoint->channel().id());
}

void EndpointTable::RememberUnseen(EndpointCore& endpoint) {
  unseen_sources_[endpoint.channel().peer()] = endpoint.receiver().source();
  if (unseen_sources_.size() <= sweep_unseen_at_) return;
  absl::erase_if(unseen_sources_, [this](const auto& unseen) {
    return context_.unexpected.Find({.source = unseen.second}) == nullptr;
  });
  sweep_unseen_at_ = 2 * unseen_sources_.size();
}

void EndpointTable::RememberPast(const Channel& channel) {
  if (past_pairs_.size() == kRememberedPairs) past_pairs_.pop_front();
  past_pairs_.emplace_back(channel.peer(), channel.peer_incarnation());
}

void EndpointTable::Dial(Entry& entry, Dialer::Plan plan, Hello hello, Duration timeout) {
  entry.dialer = std::make_unique<Dialer>(
      context_, std::move(plan), std::move(hello),
      [this, &entry](Result<Dialer::Connected> result) { OnDialed(entry, std::move(result)); });
  entry.dialer->Start(timeout);
}

void EndpointTable::OnDialed(Entry& entry, Result<Dialer::Connected> result) {
  entry.dialer.reset();
  std::unique_ptr<IncomingConnection> crossed = std::move(entry.crossed);
  const Ref endpoint(*entry.endpoint);
  Channel& channel = endpoint->channel();
  const bool replaced = earlier_dials_.erase({channel.peer(), channel.id()}) != 0;
  if (result.ok()) {
    channel.Open(std::move(result->lane), result->welcome, Share(std::move(result->reason)),
                 std::move(result->route));
  } else if (crossed != nullptr && crossed->failure().ok()) {
    Open(entry, *crossed);
  } else {
    return channel.Fail(result.status());
  }
  if (replaced) RememberPast(channel);
  if (result.ok() && crossed != nullptr) Admit(std::move(crossed));
}

void EndpointTable::Open(Entry& entry, IncomingConnection& incoming) {
  entry.dialer.reset();
  Channel& channel = entry.endpoint->channel();
  channel.Open(incoming.Welcome(channel.Introduce(FrameType::kWelcome)), incoming.hello(),
               chosen_by_peer_);
}

// Thousands of endpoints tend to have the same transport reason.
SharedText EndpointTable::Share(std::string reason) {
  if (!last_reason_ || *last_reason_ != reason) {
    last_reason_ = std::make_shared<std::string>(std::move(reason));
  }
  return last_reason_;
}

}  // namespace towline::core
