#include "core/protocol/lookahead.h"

#include <algorithm>
#include <chrono>

#include "core/protocol/receiver.h"

namespace towline::core {
namespace {

// Starting costs a frame for each posted filter, so it goes on this long after the last shortage.
constexpr Duration kLookaheadLinger = std::chrono::seconds(1);
// Filters that nobody waits on any more pile up, each perhaps with an RTS. Once they outnumber
// the live ones by this much, both sides forget them all.
constexpr std::uint32_t kStaleFilters = 4096;

}  // namespace

Lookahead::Lookahead(Receiver& receiver, Channel& channel)
    : receiver_(receiver),
      channel_(channel),
      context_(receiver.context()),
      registration_(context_.lookaheads.emplace(receiver.source(), this)),
      tick_(context_.timers, [this] { OnTick(); }),
      resolve_soon_(context_.timers, [this] { Resolve(); }) {
  tick_.Start(kLookaheadLinger);
}

Lookahead::~Lookahead() { context_.lookaheads.erase(registration_); }

void Lookahead::OnStarved() {
  starved_lately_ = true;
  if (!active_ && !forgetting_) Begin();
  RenewPermit();
}

void Lookahead::Begin() {
  active_ = true;
  told_ = 0;
  max_told_ = kMaxQueries;
  context_.posted.ForEach([this](const PostedEntry& receive) {
    const EndpointId source = receive.filter.source;
    if (source == EndpointId::kNone || source == receiver_.source()) Seek(receive.filter.match);
  });
  for (const auto& [id, handler] : context_.active_messages.handlers()) TellHandler(id, true);
  max_told_ = std::min((2 * told_) + kStaleFilters, kMaxQueries);
  RenewPermit();
}

// Counts one more filter or handler, unless the sender is not to hear of it now.
bool Lookahead::MayTell() {
  if (!active_ || told_ == kMaxQueries) return false;
  if (told_++ < max_told_) return true;
  if (2 * CountLive() > told_) {
    max_told_ = std::min(2 * told_, kMaxQueries);
    return true;
  }
  Forget();
  return false;
}

// The posted receives and handlers, as a bound on those told that are still in use.
std::uint32_t Lookahead::CountLive() {
  std::size_t live = context_.active_messages.handlers().size();
  context_.posted.ForEach([&live](const PostedEntry&) { ++live; });
  return static_cast<std::uint32_t>(std::min<std::size_t>(live, kMaxQueries));
}

void Lookahead::Forget() {
  active_ = false;
  forgetting_ = true;
  undecided_.clear();
  for (UnexpectedEntry* rts : early_.FindAll({})) {
    channel_.SendControl({.type = FrameType::kRecall, .id = rts->age});
  }
  channel_.SendControl({.type = FrameType::kForget});
}

bool Lookahead::OnForgotten() {
  if (!std::exchange(forgetting_, false)) return false;
  queries_.clear();
  numbers_.clear();
  unanswered_ = 0;
  permit_open_ = false;
  if (starved_lately_ || channel_.window().starved()) Begin();
  return true;
}

void Lookahead::OnTick() {
  if (finished()) return receiver_.EndLookahead();
  tick_.Start(kLookaheadLinger);
  const bool needed = std::exchange(starved_lately_, false) || channel_.window().starved();
  if (!forgetting_ && (!needed || told_ == kMaxQueries)) Forget();
}

void Lookahead::OnHandler(HandlerId id, bool set) {
  handler_removed_ = handler_removed_ || !set;
  TellHandler(id, set);
  RenewPermit();
}

void Lookahead::TellHandler(HandlerId id, bool set) {
  if (!MayTell()) return;
  channel_.SendControl({.type = FrameType::kHandler, .detail = set ? 1U : 0U, .id = id});
}

// A handler that keeps its messages must be able to slow their sender down. But what other peers
// have made the worker hold never stops this one's first.
void Lookahead::RenewPermit() {
  if (!active_ || permit_open_ || context_.active_messages.handlers().empty()) return;
  if (receiver_.active_out_of_turn() != 0 && !context_.budget.HasRoomFor(kMessageOverhead)) return;
  permit_open_ = true;
  if (told_ != kMaxQueries) {
    handler_removed_ = false;  // The sender hears of that before this permit.
  }
  channel_.SendControl({.type = FrameType::kPermit});
}

void Lookahead::OnPermitUsed() {
  permit_open_ = false;
  RenewPermit();
}

bool Lookahead::Expects(const MessageHeader& out_of_turn) const {
  if (out_of_turn.active()) {
    // A message with no handler holds back no permit, so a peer must not be free to send those.
    const auto id = static_cast<HandlerId>(out_of_turn.tag);
    return permit_open_ && (out_of_turn.rendezvous() || out_of_turn.length == 0) &&
           (handler_removed_ || context_.active_messages.handlers().contains(id));
  }
  return out_of_turn.rendezvous() && out_of_turn.query < queries_.size() &&
         queries_[out_of_turn.query].state != Query::State::kIdle;
}

bool Lookahead::OnNoMatch(std::uint32_t number) {
  if (number >= queries_.size() || queries_[number].state != Query::State::kAsked) return false;
  --unanswered_;
  queries_[number] = {.horizon = UINT64_MAX, .state = Query::State::kStanding};
  OnAnswer(number);
  Resolve();
  return true;
}

void Lookahead::OnRts(UnexpectedMessage& rts) {
  Query& query = queries_[rts.header.query];
  if (query.state == Query::State::kAsked) --unanswered_;
  query = {.horizon = rts.header.id};
  OnAnswer(rts.header.query);
  Restore(rts);
}

void Lookahead::Restore(UnexpectedMessage& rts) {
  rts.place = UnexpectedMessage::Place::kLookahead;
  rts.age = rts.header.id;
  early_.Add(rts);
  unresolved_.insert(rts.age);
  Resolve();
}

void Lookahead::Remove(UnexpectedMessage& rts) {
  early_.Remove(rts);
  // Each filter that admits it now has another first match.
  context_.posted.ForEachAdmitting(
      rts.tag, rts.source, [this](const PostedEntry& receive) { Seek(receive.filter.match); });
  // Not now: delivering destroys messages, and our caller may be walking through them.
  if (!unresolved_.empty() && !resolve_soon_.running()) resolve_soon_.Start(Duration::zero());
}

void Lookahead::OnPosted(TagMatch match) {
  Seek(match);
  Resolve();
}

UnexpectedMessage* Lookahead::Probe(TagMatch match) {
  UnexpectedMessage* rts = FindOrAsk(match);
  const bool spoken_for = rts != nullptr && context_.posted.Find(rts->tag, rts->source) != nullptr;
  return spoken_for ? nullptr : rts;
}

// Returns the sender's first unreceived match, if that is here and known to be the first. Otherwise
// an answer of the sender's will follow when there is one.
UnexpectedMessage* Lookahead::FindOrAsk(TagMatch match) {
  if (!active_) return nullptr;
  const std::pair key(match.mask, match.tag & match.mask);
  auto number = numbers_.find(key);
  if (number == numbers_.end()) {
    if (!MayTell()) return nullptr;
    number = numbers_.emplace(key, queries_.size()).first;
    queries_.emplace_back();
  }
  Query& query = queries_[number->second];
  UnexpectedEntry* first = early_.Find({match});
  if (first != nullptr && first->age <= query.horizon) {
    return static_cast<UnexpectedMessage*>(first);
  }
  if (query.state == Query::State::kIdle) {
    query.state = Query::State::kAsked;
    ++unanswered_;
    channel_.SendControl({.type = FrameType::kQuery,
                          .detail = number->second,
                          .id = match.tag,
                          .value = match.mask});
  }
  return nullptr;
}

// For the filter of a posted receive.
void Lookahead::Seek(TagMatch match) {
  FindOrAsk(match);
  if (const UnexpectedEntry* first = early_.Find({match})) unresolved_.insert(first->age);
}

void Lookahead::OnAnswer(std::uint32_t number) {
  for (const std::uint32_t key : {number, kAnyQuery}) {
    auto waiting = undecided_.lower_bound({key, 0});
    for (; waiting != undecided_.end() && waiting->first == key;
         waiting = undecided_.erase(waiting)) {
      unresolved_.insert(waiting->second);
    }
  }
}

// A filter with no query pending has its first match here, waiting for another filter's answer.
std::uint32_t Lookahead::PendingQueryFor(TagMatch match) const {
  const auto number = numbers_.find(std::pair(match.mask, match.tag & match.mask));
  const bool asked =
      number != numbers_.end() && queries_[number->second].state == Query::State::kAsked;
  return asked ? number->second : kAnyQuery;
}

// Gives each RTS, oldest first, to the oldest receive that admits it, once that is known to have
// no earlier match.
void Lookahead::Resolve() {
  while (active_ && !unresolved_.empty()) {
    const std::uint64_t id = unresolved_.extract(unresolved_.begin()).value();
    auto* rts = static_cast<UnexpectedMessage*>(early_.WithAge(id));
    if (rts == nullptr) continue;
    auto* receive = static_cast<ReceiveOperation*>(context_.posted.Find(rts->tag, rts->source));
    if (receive == nullptr) continue;
    if (FindOrAsk(receive->filter.match) == rts) {
      receive->Unpost();
      receiver_.Deliver(*rts, *receive);
    } else {
      undecided_.emplace(PendingQueryFor(receive->filter.match), id);
    }
  }
  unresolved_.clear();  // Begin looks at every posted receive anew.
  resolve_soon_.Stop();
}

}  // namespace towline::core
