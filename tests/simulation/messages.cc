// A simulated process's tagged and active messages.
#include <algorithm>
#include <numeric>

#include "simulation/process.h"

namespace towline::simulation {
namespace {

using Kind = Operation::Kind;

// Those that receives ask for at random. A higher one is used once, and asked for by Await.
constexpr Tag kTags = 4;

Buffer HeaderOf(std::uint32_t number) { return test::Pattern(number % 50, ~number); }

}  // namespace

// Often just beside a size at which some protocol changes.
std::size_t Process::DrawSize() {
  const std::size_t largest = world_.scenario().largest;
  if (random().OneIn(2)) return random().Skewed(largest);
  const auto threshold =
      OneOf<std::size_t>(random(), {*world_.scenario().workers[node_].eager_limit, 180, 960, 2000,
                                    4096, 8192, 48 << 10, 64 << 10, 256 << 10, 1 << 20, largest});
  const std::size_t size = threshold + random().Skewed(64);
  return size > largest + 64 ? random().Skewed(300) : size - std::min(size, random().Skewed(64));
}

TagMatch Process::DrawFilter() {
  return {random().Between(0, kTags - 1),
          kActiveTag | OneOf<Tag>(random(), {kTagBits, kTagBits, 1, 0})};
}

template <typename Span>
std::vector<Span> Process::Cut(Buffer& buffer) {
  std::vector<Span> pieces;
  MutableBytes rest = buffer;
  while (random().OneIn(3)) {
    pieces.push_back(rest.first(random().Between(0, rest.size())));
    rest = rest.subspan(pieces.back().size());
  }
  pieces.push_back(rest);
  return pieces;
}
template std::vector<MutableBytes> Process::Cut(Buffer&);

Tag Process::DrawTag() {
  return random().OneIn(4) ? kActiveTag + random().Between(0, kHandlers - 1)
                           : random().Between(0, kTags - 1);
}

SendMode Process::DrawMode() {
  return random().OneIn(8) ? SendMode::kConfirmed : test::SynchronousIf(random().OneIn(6));
}

void Process::SendTo(Peer& peer, Tag tag, std::size_t size, SendMode mode) {
  Operation& send = ledger_.Begin({Kind::kSend, node_, peer.link, size, tag, {.mode = mode}});
  const auto pieces = Cut<Bytes>(send.buffer);
  Endpoint& endpoint = peer.endpoint;
  if (tag >= kActiveTag) {
    return Track(send, endpoint.SendActiveMessage(static_cast<HandlerId>(tag - kActiveTag),
                                                  HeaderOf(send.number), pieces, send.options));
  }
  Track(send, pieces.size() == 1 ? endpoint.Send(send.match.tag, pieces[0], send.options)
                                 : endpoint.Send(send.match.tag, pieces, send.options));
}

void Process::SendOne(Peer& peer, Tag tag) {
  const std::size_t size = DrawSize();
  SendTo(peer, tag, size, DrawMode());
}

void Process::Send() {
  if (Peer* peer = AnyPeer()) SendOne(*peer, DrawTag());
}

// Often one follows that is wanted first.
void Process::SendBurst(Peer& peer, std::uint64_t count) {
  const std::size_t largest = std::min<std::size_t>(600, world_.scenario().largest);
  const bool mixed = random().OneIn(2);
  for (Tag tag = DrawTag(); count != 0; --count) {
    if (mixed) tag = DrawTag();
    SendTo(peer, tag, random().Skewed(largest), SendMode::kStandard);
  }
  if (random().OneIn(2)) SendOne(peer, kTags + ledger_.tick());
}

// Enough to use up credit, and to fill a send queue.
void Process::SendMany() {
  if (Peer* peer = AnyPeer()) SendBurst(*peer, random().Skewed(200));
}

void Process::Flood() {
  if (Peer* peer = ConnectTo(0)) {
    SendBurst(*peer, random().Between(0, world_.scenario().flood_length));
  }
}

Operation& Process::BeginReceive(Peer* from, TagMatch match, std::size_t size) {
  ledger_.costs().Sought(node_, match, from != nullptr);
  Operation& receive =
      ledger_.Begin({Kind::kReceive, node_, from == nullptr ? nullptr : from->link, size, match});
  receive.shut_down = shut_down_;
  return receive;
}

void Process::PostReceive(Peer* from, TagMatch match) {
  Operation& receive =
      BeginReceive(from, match, random().OneIn(6) ? DrawSize() : world_.scenario().largest + 64);
  const auto pieces = Cut<MutableBytes>(receive.buffer);
  const auto post = [&](auto& source) {
    return pieces.size() == 1 ? source.Receive(receive.match, pieces[0])
                              : source.Receive(receive.match, pieces);
  };
  Track(receive, from == nullptr ? post(worker_) : post(from->endpoint));
}

void Process::Receive() {
  Peer* from = random().OneIn(2) ? AnyPeer() : nullptr;
  PostReceive(from, DrawFilter());
}

// As a loop does that receives with a short timeout.
void Process::PostPolling(TagMatch match, std::uint64_t reposts) {
  Operation& receive = BeginReceive(nullptr, match, world_.scenario().largest + 64);
  pending_.push_front({.operation = &receive,
                       .request = worker_.Receive(match, receive.buffer),
                       .reposts = reposts});
}

// Those that poll are at the front, so this need not look at the others.
void Process::Repost() {
  if (pending_.empty() || pending_.front().reposts == 0 || random().OneIn(2)) return;
  Pending& polling = pending_.front();
  const TagMatch match = polling.operation->match;
  const std::uint64_t reposts = polling.reposts;
  polling.operation->cancelled = true;
  polling.request.Cancel();
  const bool received = polling.request.Wait().ok();
  Reap();
  if (!received) PostPolling(match, reposts - 1);
}

// Asks for a message that has been sent, mostly for one that has many before it.
void Process::Await() {
  const std::vector<const Operation*> messages = ledger_.Outstanding(node_);
  if (messages.empty()) return;
  const Operation& message = *messages[messages.size() - 1 - random().Skewed(messages.size() - 1)];
  const Tag tag = message.match.tag;
  if (tag >= kActiveTag) return SetHandler(static_cast<HandlerId>(tag - kActiveTag), true);
  if (random().OneIn(4)) return PostPolling(tag, 1 + random().Skewed(7));
  const auto sender = std::ranges::find_if(peers_, [&](const Peer& peer) {
    return peer.link->peer == message.owner && peer.link->live();
  });
  Peer* from = sender != peers_.end() && random().OneIn(2) ? &*sender : nullptr;
  random().OneIn(3) ? PostClaim(from, tag) : PostReceive(from, tag);
}

void Process::AwaitSome() {
  Rest();
  const bool serves = world_.scenario().floods != 0 && node_ == 0;
  for (std::uint64_t left = random().Between(0, serves ? 30 : 3); left != 0; --left) Await();
}

bool Process::Claim(Peer* from, TagMatch match) {
  const Result<Envelope> seen =
      from == nullptr ? worker_.Probe(match) : from->endpoint.Probe(match);
  Message message =
      from == nullptr ? test::ClaimNow(worker_, match) : test::ClaimNow(from->endpoint, match);
  EXPECT_EQ(seen.ok(), static_cast<bool>(message));
  if (!message) return false;
  EXPECT_EQ(seen->immediate, message.envelope().immediate);
  Hold(std::move(message), from == nullptr ? nullptr : from->link, match);
  return true;
}

void Process::PostClaim(Peer* from, TagMatch match) {
  Claiming& claim = claims_.emplace_back(Claiming{&BeginReceive(from, match, 0)});
  claim.request = from == nullptr ? worker_.Claim(match, claim.message)
                                  : from->endpoint.Claim(match, claim.message);
}

void Process::ClaimOne() {
  Peer* from = random().OneIn(2) ? AnyPeer() : nullptr;
  const TagMatch match = DrawFilter();
  if (Claim(from, match)) return;
  ledger_.costs().Sought(node_, match, from != nullptr);
  if (random().OneIn(2)) PostClaim(from, match);
}

void Process::ReapClaims() {
  claims_.remove_if([this](Claiming& claim) {
    if (!claim.request.done()) return false;
    const Completion completion = claim.request.Wait();
    EXPECT_EQ(completion.ok(), static_cast<bool>(claim.message));
    if (completion.ok()) {
      ledger_.Claimed(*claim.receive, completion.envelope);
      held_.push_back({claim.receive, std::move(claim.message)});
    } else {
      claim.receive->shut_down = shut_down_;
      ledger_.Completed(*claim.receive, completion);
    }
    return true;
  });
}

void Process::Discard() {
  Peer* from = random().OneIn(2) ? AnyPeer() : nullptr;
  if (from != nullptr && random().OneIn(3)) {
    return ledger_.Discarded({Kind::kDiscard, node_, from->link}, from->endpoint.Discard());
  }
  const TagMatch match = DrawFilter();
  ledger_.Discarded({Kind::kDiscard, node_, from == nullptr ? nullptr : from->link, 0, match},
                    from == nullptr ? worker_.Discard(match) : from->endpoint.Discard(match));
  EXPECT_FALSE(Claim(from, match)) << "a discard has left a message";
  ledger_.costs().Sought(node_, match, from != nullptr);
}

void Process::SetHandler(HandlerId id, bool set) {
  ledger_.SetHandler(node_, id, set);
  if (!set) return worker_.OnActiveMessage(id, {});
  worker_.OnActiveMessage(id, [this, id](Message message) {
    CalledBack([&] { OnActiveMessage(id, std::move(message)); });
  });
}

void Process::ToggleHandler() {
  const auto id = static_cast<HandlerId>(random().Between(0, kHandlers - 1));
  SetHandler(id, !ledger_.HasHandler(node_, id));
}

void Process::OnActiveMessage(HandlerId id, Message message) {
  EXPECT_TRUE(ledger_.HasHandler(node_, id)) << "a handler ran after it was removed";
  const auto sizes = message.segment_sizes();
  EXPECT_EQ(std::reduce(sizes.begin(), sizes.end()), message.envelope().length);
  EXPECT_TRUE(test::SameBytes(message.header(), HeaderOf(message.envelope().immediate)));
  Hold(std::move(message), nullptr, kActiveTag + id);
}

void Process::Hold(Message message, Link* from, TagMatch match) {
  Operation& receive = ledger_.Begin({Kind::kReceive, node_, from, 0, match});
  ledger_.Claimed(receive, message.envelope());
  held_.push_back({&receive, std::move(message)});
  if (random().OneIn(2)) PlaceOne();
}

// An interrupted receive leaves the message in its handle.
void Process::HoldAgain(Pending& pending) {
  if (!pending.message || !pending.operation->interrupted(world_.now())) return;
  held_.push_back({&ledger_.Reclaimed(*pending.operation), std::move(pending.message)});
}

void Process::Place(std::list<Held>::iterator held) {
  Operation& receive = *held->receive;
  Message message = std::move(held->message);
  held_.erase(held);
  if (!ending_ && random().OneIn(8)) {
    message.Decline();
    return ledger_.Dropped(receive);
  }
  std::vector<MutableBytes> places;
  if (receive.match.tag >= kActiveTag) {
    MutableBytes rest = receive.buffer;
    for (const std::uint64_t size : message.segment_sizes()) {
      places.push_back(rest.first(size));
      rest = rest.subspan(size);
    }
  } else {
    places = Cut<MutableBytes>(receive.buffer);
  }
  world_.Note("n%d #%d is placed", node_, receive.number);
  receive.in_hand = false;
  Request request = message.Receive(places);
  Track(receive, std::move(request), random().OneIn(2) ? std::move(message) : Message());
}

void Process::PlaceOne() {
  if (!held_.empty()) Place(Pick(held_));
}

}  // namespace towline::simulation
