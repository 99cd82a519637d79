#include "simulation/ledger.h"

#include <algorithm>

#include "support/checks.h"

namespace towline::simulation {
namespace {

using Kind = Operation::Kind;
using test::Pattern;
using test::Poison;
using test::SameBytes;

constexpr std::array kKindNames{"send", "receive", "discard", "put",
                                "get",  "atomic",  "flush",   "close"};

// It was cancelled itself, or it confirms a send or access that was dropped.
bool ExplainsCancel(const Operation& operation) {
  if (operation.cancelled) return true;
  return operation.confirms() &&
         std::ranges::any_of(operation.link->operations, [&](const Operation* other) {
           return other->began < operation.began && other->dropped_pending &&
                  (other->kind == Kind::kSend || other->area != nullptr);
         });
}

}  // namespace

Ledger::Ledger(World& world)
    : world_(world),
      costs_(world.scenario()),
      relations_(world.nodes() * world.nodes()),
      handlers_(world.nodes()) {}

Link& Ledger::Open(Link link) {
  Link& opened = links_.emplace_back(std::move(link));
  world_.Note("n%d endpoint %d leads to n%d", opened.owner, opened.id, opened.peer);
  if (opened.dialed) costs_.Dialed(opened.owner, opened.peer);
  if (opened.by_address()) {
    links_by_address_[{opened.worker, opened.peer_worker}].push_back(&opened);
  }
  return opened;
}

void Ledger::Accepted(std::size_t caller, Link& callee) {
  callee.other_end = &links_.at(caller);
  links_.at(caller).other_end = &callee;
}

std::span<const Link* const> Ledger::OppositeOf(const Link& link) const {
  const auto found = links_by_address_.find({link.peer_worker, link.worker});
  if (found == links_by_address_.end()) return {};
  return found->second;
}

void Ledger::SetHandler(Node node, HandlerId id, bool set) {
  world_.Note("n%d %s handler %d", node, set ? "sets" : "removes", id);
  if (handlers_[node][id] && !set) costs_.HandlerRemoved(node);
  handlers_[node][id] = set;
  costs_.Sought(node, kActiveTag + id, /*directed=*/false);
}

void Ledger::Closing(Link& link) {
  link.sending_ended = link.sending_ended.value_or(tick_);
  const Node one = link.owner;
  const Node other = link.peer;
  Between(one, other).closing = Between(other, one).closing =
      Between(one, other).closing.value_or(tick_);
  for (const Node node : {one, other}) costs_.EndpointMayEnd(node);
}

void Ledger::Disturbed(Node one, Node other) {
  Between(one, other).disturbed = Between(other, one).disturbed = true;
  for (const Node node : {one, other}) costs_.EndpointMayEnd(node);
}

void Ledger::CloseCancelled(Node one, Node other) {
  Disturbed(one, other);
  Between(one, other).close_cancelled = true;
}

void Ledger::Rejected(Node caller, Node listener) { Between(caller, listener).rejected = true; }

void Ledger::Aborted(Node receiver, Node sender) {
  Disturbed(receiver, sender);
  Between(receiver, sender).last_abort = ++tick_;
}

void Ledger::Discarded(Operation filter, std::uint64_t count) {
  Operation& discard = Begin(std::move(filter));
  world_.Note("n%d #%d has dropped %d messages", discard.owner, discard.number, count);
  discard.outcome.emplace();
  Retire(discard);
  if (count != 0) discards_.push_back({&discard, count});
}

bool Ledger::MayEndWith(Node one, Node other, Code code) const {
  const Relation& relation = Between(one, other);
  switch (code) {
    case Code::kClosed:
    case Code::kPeerClosed: return relation.closing.has_value();
    case Code::kRejected: return relation.rejected;
    case Code::kCancelled: return relation.close_cancelled;
    case Code::kPeerAborted:
      return relation.disturbed || (relation.closing && Between(other, one).dropped_request);
    case Code::kDeadline:
    case Code::kAborted:
    case Code::kPeerLost:
    case Code::kRefused:
    case Code::kDevice:
    case Code::kUnavailable: return relation.disturbed;
    default: return false;
  }
}

void Ledger::Ended(Link& link, const Status& status) {
  ++tick_;
  world_.Note("n%d endpoint %d ends: %s", link.owner, link.id, status.ToString());
  EXPECT_FALSE(link.end) << "G5: an endpoint ended twice";
  link.end = status;
  EXPECT_TRUE(MayEndWith(link.owner, link.peer, status.code()))
      << "G6: it had no cause: " << status;
}

Area& Ledger::Expose(Node owner, MutableBytes memory) {
  Area& area = areas_.emplace_back(Area{owner, {}, memory, Pattern(memory.size(), ~areas_.size())});
  area.next_slot = area.readable = memory.size() / 32 * 8;
  std::ranges::copy(area.original, memory.begin());
  return area;
}

void Ledger::Revoked(Area& area) {
  if (area.when_revoked) return;
  area.when_revoked.emplace(area.memory.begin(), area.memory.end());
  test::FillWithPoison(area.memory);
}

Operation& Ledger::Begin(Operation operation) {
  Operation& begun = operations_.emplace_back(std::move(operation));
  begun.options.immediate = begun.number = static_cast<std::uint32_t>(operations_.size() - 1);
  begun.began = ++tick_;
  const bool outbound = begun.kind == Kind::kSend || begun.kind == Kind::kPut;
  begun.buffer = outbound ? Pattern(begun.size, begun.number) : Poison(begun.size);
  if (begun.kind == Kind::kPut) begun.effect = begun.buffer;
  if (begun.link != nullptr) begun.link->operations.push_back(&begun);
  costs_.Began(begun);
  world_.Note("n%d #%d %s on endpoint %d, %d bytes, tag %x/%x%s%s", begun.owner, begun.number,
              kKindNames[static_cast<std::size_t>(begun.kind)],
              begun.link == nullptr ? EndpointId::kNone : begun.link->id, begun.size,
              begun.match.tag, begun.match.mask & kTagBits,
              begun.synchronous() ? ", synchronous" : "",
              begun.options.mode == SendMode::kConfirmed ? ", confirmed" : "");
  return begun;
}

// From now on a read of the buffer shows at the peer, and a write in the audit.
void Ledger::Retire(Operation& operation) {
  EXPECT_EQ(operation.ended, 0) << "G1: #" << operation.number << " completed twice";
  operation.ended = ++tick_;
  test::FillWithPoison(operation.buffer);
  if (operation.kind == Kind::kReceive && operation.interrupted(world_.now()) &&
      !operation.succeeded() && !operation.in_hand) {
    cancelled_receives_.push_back(&operation);
    costs_.ReceiveCancelled(operation.owner);
  }
}

void Ledger::Dropped(Operation& operation) {
  world_.Note("n%d #%d is dropped", operation.owner, operation.number);
  operation.cancelled = true;
  if (operation.dropped_pending && (operation.kind == Kind::kSend || operation.area != nullptr)) {
    Between(operation.owner, operation.link->peer).dropped_request = true;
  }
  Retire(operation);
}

void Ledger::Claimed(Operation& receive, const Envelope& envelope) {
  world_.Note("n%d #%d claims #%d", receive.owner, receive.number, envelope.immediate);
  receive.claimed = receive.in_hand = true;
  receive.size = envelope.length;
  receive.buffer = Poison(receive.size);
  Take(receive, envelope);
}

Operation& Ledger::Reclaimed(const Operation& receive) {
  Operation& again =
      Begin({Kind::kReceive, receive.owner, receive.link, receive.size, receive.match});
  world_.Note("n%d #%d goes on from #%d", again.owner, again.number, receive.number);
  again.claimed = again.in_hand = true;
  again.began = receive.began;  // Which is its place in the order.
  again.taken = receive.taken;
  if (again.taken != nullptr) again.taken->taker = &again;
  return again;
}

Operation* Ledger::Take(Operation& receive, const Envelope& envelope) {
  if (envelope.immediate >= operations_.size() || !operations_[envelope.immediate].is_message()) {
    ADD_FAILURE() << "G1: #" << receive.number << " took a message that nobody sent";
    return nullptr;
  }
  Operation& message = operations_[envelope.immediate];
  SCOPED_TRACE(absl::StrFormat("#%d takes #%d", receive.number, message.number));
  EXPECT_TRUE(message.taker == nullptr || message.taker == &receive) << "G3: it came twice";
  message.taker = &receive;
  receive.taken = &message;
  EXPECT_TRUE(receive.Admits(message)) << "G3: it does not match";
  EXPECT_EQ(envelope.tag, message.match.tag & ~kActiveTag);
  EXPECT_EQ(envelope.length, message.notifies ? 0 : message.size);
  EXPECT_EQ(envelope.sender, message.link->worker);
  if (receive.link != nullptr && receive.link->by_address()) {
    // It also takes what an earlier endpoint from that worker has left.
    EXPECT_LE(envelope.source, receive.link->id);
    EXPECT_EQ(envelope.sender, receive.link->peer_worker);
  } else if (receive.link != nullptr) {
    EXPECT_EQ(envelope.source, receive.link->id);
  }
  if (message.kind == Kind::kPut) {
    EXPECT_TRUE(SameBytes(message.slot(), message.effect)) << "G1: a notice came before its data";
  }
  return &message;
}

void Ledger::CheckReceive(Operation& receive, const Completion& completion) {
  if (completion.envelope.source == EndpointId::kNone) {
    EXPECT_FALSE(completion.ok()) << "G1: it succeeded with no message";
    return;
  }
  const Operation* message = Take(receive, completion.envelope);
  if (message == nullptr || (!completion.ok() && completion.status.code() != Code::kTruncated)) {
    return;
  }
  const std::size_t length = completion.envelope.length;
  EXPECT_EQ(completion.ok(), length <= receive.size) << "G1: truncation is an error";
  Buffer expected = Pattern(std::min(length, receive.size), message->number);
  expected.resize(receive.size, Poison(1)[0]);
  EXPECT_TRUE(SameBytes(receive.buffer, expected)) << "G1: of message #" << message->number;
}

void Ledger::CheckAccess(const Operation& access, const Completion& completion) {
  if (!completion.ok()) return;
  if (access.kind == Kind::kGet) {
    EXPECT_TRUE(SameBytes(access.buffer, access.original())) << "G1";
    return;
  }
  EXPECT_TRUE(SameBytes(access.slot(), access.effect)) << "G1: it is not visible";
  if (access.kind != Kind::kAtomic) return;
  EXPECT_TRUE(SameBytes(std::as_bytes(std::span(&completion.fetched, 1)).first(access.size),
                        access.original()))
      << "G1: what it fetched";
}

// Notes the state of all that it confirms, for the audit.
void Ledger::Flushed(const Operation& flush) {
  Link& link = *flush.link;
  for (; link.operations[link.flushed]->number < flush.number; ++link.flushed) {
    Operation& earlier = *link.operations[link.flushed];
    earlier.flushed_by = &flush;
    if (earlier.writes() && !earlier.succeeded()) {
      const Bytes slot = earlier.slot();
      earlier.when_flushed.emplace(slot.begin(), slot.end());
    }
  }
}

bool Ledger::MayFailWith(const Operation& operation, const Completion& completion) const {
  const Code code = completion.status.code();
  if (operation.must_succeed) return false;
  // A receive that is cancelled or times out uses up no message.
  if (completion.envelope.source == EndpointId::kNone) {
    if (code == Code::kCancelled && ExplainsCancel(operation)) return true;
    if (code == Code::kDeadline && world_.now() >= operation.deadline) return true;
  }
  if (code == Code::kAborted && operation.shut_down) return true;
  const Operation* message = operation.taken;
  if (code == Code::kTruncated) return message != nullptr || operation.synchronous();
  if (code == Code::kDeclined) return operation.is_message();
  if (code == Code::kWithdrawn) return message != nullptr && message->interrupted(world_.now());
  if (operation.link == nullptr) {
    return message != nullptr && MayEndWith(operation.owner, message->owner, code);
  }
  const Link& link = *operation.link;
  if (code == Code::kRemoteAccess) {
    return operation.area != nullptr &&
           (operation.area->when_revoked || Between(link.owner, link.peer).disturbed);
  }
  if (code == Code::kInterrupted) {
    return operation.kind == Kind::kAtomic &&
           (world_.scenario().Has("rc") || world_.scenario().Has("dc"));
  }
  return MayEndWith(link.owner, link.peer, code);
}

void Ledger::Completed(Operation& operation, const Completion& completion) {
  const Status& status = completion.status;
  world_.Note("n%d #%d completes%s: %s", operation.owner, operation.number,
              completion.envelope.source == EndpointId::kNone
                  ? ""
                  : absl::StrFormat(" with #%d", completion.envelope.immediate),
              status.ToString());
  SCOPED_TRACE(operation.number);
  operation.outcome = completion;
  if (operation.kind == Kind::kReceive) CheckReceive(operation, completion);
  if (operation.area != nullptr) CheckAccess(operation, completion);
  if (!status.ok()) {
    EXPECT_TRUE(MayFailWith(operation, completion)) << "G1: that is not a true cause: " << status;
    if (operation.kind != Kind::kReceive && operation.kind != Kind::kGet) {
      EXPECT_NE(status.delivery(), Delivery::kNotApplicable) << "G1: " << status;
    }
  } else if (operation.confirms()) {
    Flushed(operation);
  }
  Retire(operation);
}

}  // namespace towline::simulation
