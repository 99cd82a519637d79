// A simulated process's tagged and active messages.
#include <algorithm>
#include <numeric>

#include "simulation/process.h"

namespace towline::simulation {
namespace {

using Kind = Operation::Kind;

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

void Process::Send() {
  Peer* peer = AnyPeer();
  if (peer == nullptr) return;
  const bool active = random().OneIn(4);
  Operation& send = ledger_.Begin(
      {.kind = Kind::kSend,
       .owner = node_,
       .link = peer->link,
       .size = DrawSize(),
       .match = active ? kActiveTag : random().Between(0, kTags - 1),
       .options = {.mode = random().OneIn(8) ? SendMode::kConfirmed
                                             : test::SynchronousIf(random().OneIn(6))}});
  const auto pieces = Cut<Bytes>(send.buffer);
  Endpoint& endpoint = peer->endpoint;
  if (active)
    return Track(send, endpoint.SendActiveMessage(0, HeaderOf(send.number), pieces, send.options));
  Track(send, pieces.size() == 1 ? endpoint.Send(send.match.tag, pieces[0], send.options)
                                 : endpoint.Send(send.match.tag, pieces, send.options));
}

// Enough to use up credit, and to fill a send queue.
void Process::SendMany() {
  Peer* peer = AnyPeer();
  for (std::uint64_t left = random().Skewed(200); peer != nullptr && left != 0; --left) {
    Operation& send = ledger_.Begin({Kind::kSend, node_, peer->link, random().Skewed(600), 0});
    Track(send, peer->endpoint.Send(0, send.buffer, send.options));
  }
}

void Process::Receive() {
  Peer* from = random().OneIn(2) ? AnyPeer() : nullptr;
  Operation& receive = ledger_.Begin(
      {Kind::kReceive, node_, from == nullptr ? nullptr : from->link,
       random().OneIn(6) ? DrawSize() : world_.scenario().largest + 64, DrawFilter()});
  receive.shut_down = shut_down_;
  const auto pieces = Cut<MutableBytes>(receive.buffer);
  const auto post = [&](auto& source) {
    return pieces.size() == 1 ? source.Receive(receive.match, pieces[0])
                              : source.Receive(receive.match, pieces);
  };
  Track(receive, from == nullptr ? post(worker_) : post(from->endpoint));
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

void Process::ClaimOne() {
  Peer* from = random().OneIn(2) ? AnyPeer() : nullptr;
  const TagMatch match = DrawFilter();
  if (Claim(from, match) || random().OneIn(2)) return;
  Claiming& claim = claims_.emplace_back(Claiming{
      &ledger_.Begin({Kind::kReceive, node_, from == nullptr ? nullptr : from->link, 0, match})});
  claim.request = from == nullptr ? worker_.Claim(match, claim.message)
                                  : from->endpoint.Claim(match, claim.message);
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

void Process::OnActiveMessage(Message message) {
  const auto sizes = message.segment_sizes();
  EXPECT_EQ(std::reduce(sizes.begin(), sizes.end()), message.envelope().length);
  EXPECT_TRUE(test::SameBytes(message.header(), HeaderOf(message.envelope().immediate)));
  Hold(std::move(message), nullptr, kActiveTag);
}

void Process::Hold(Message message, Link* from, TagMatch match) {
  Operation& receive = ledger_.Begin({Kind::kReceive, node_, from, 0, match});
  ledger_.Claimed(receive, message.envelope());
  held_.push_back({&receive, std::move(message)});
  if (random().OneIn(2)) Place();
}

void Process::Place() {
  const auto held = Pick(held_);
  if (held == held_.end()) return;
  Operation& receive = *held->receive;
  if (!ending_ && random().OneIn(8)) {
    held->message.Decline();
    ledger_.Dropped(receive);
  } else if (receive.match.tag == kActiveTag) {
    std::vector<MutableBytes> places;
    MutableBytes rest = receive.buffer;
    for (const std::uint64_t size : held->message.segment_sizes()) {
      places.push_back(rest.first(size));
      rest = rest.subspan(size);
    }
    Track(receive, held->message.Receive(places));
  } else {
    Track(receive, held->message.Receive(Cut<MutableBytes>(receive.buffer)));
  }
  held_.erase(held);
}

}  // namespace towline::simulation
