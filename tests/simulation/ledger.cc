#include "simulation/ledger.h"

#include <algorithm>

#include "support/checks.h"

namespace towline::simulation {
namespace {

using Kind = Operation::Kind;
using test::Pattern;
using test::Poison;
using test::SameBytes;

constexpr std::array kKindNames{"send", "receive", "put", "get", "atomic", "flush", "close"};

bool Admits(const Operation& receive, const Operation& message) {
  return ((receive.match.tag ^ message.match.tag) & receive.match.mask) == 0 &&
         receive.owner == message.link->peer &&
         (receive.link == nullptr || receive.link->peer == message.owner);
}

bool Succeeded(const Operation& operation) { return operation.outcome && operation.outcome->ok(); }
bool FailedWith(const Operation& operation, Code code) {
  return operation.outcome && operation.outcome->status.code() == code;
}
bool NotDelivered(const Operation& operation) {
  return operation.outcome && operation.outcome->status.delivery() == Delivery::kNotDelivered;
}

Bytes SlotOf(const Operation& access) {
  const Area& area = *access.area;
  return (area.when_revoked ? Bytes(*area.when_revoked) : area.memory)
      .subspan(access.offset, access.size);
}
Bytes OriginalOf(const Operation& access) {
  return Bytes(access.area->original).subspan(access.offset, access.size);
}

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

Ledger::Ledger(World& world) : world_(world), relations_(world.nodes() * world.nodes()) {}

void Ledger::Closing(Node one, Node other) {
  Between(one, other).closing = Between(other, one).closing =
      Between(one, other).closing.value_or(tick_);
}

void Ledger::Disturbed(Node one, Node other) {
  Between(one, other).disturbed = Between(other, one).disturbed = true;
}

void Ledger::Rejected(Node caller, Node listener) { Between(caller, listener).rejected = true; }

void Ledger::Discarded(Node receiver, Node sender) {
  Disturbed(receiver, sender);
  Between(receiver, sender).last_discard = ++tick_;
}

bool Ledger::MayEndWith(Node one, Node other, Code code) {
  switch (code) {
    case Code::kClosed:
    case Code::kPeerClosed: return Between(one, other).closing.has_value();
    case Code::kRejected: return Between(one, other).rejected;
    case Code::kCancelled: return Between(one, other).last_discard != 0;  // Of a close.
    case Code::kDeadline:
    case Code::kAborted:
    case Code::kPeerAborted:
    case Code::kPeerLost:
    case Code::kRefused:
    case Code::kDevice:
    case Code::kUnavailable: return Between(one, other).disturbed;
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
  world_.Note("n%d #%d %s on endpoint %d, %d bytes, tag %x%s%s", begun.owner, begun.number,
              kKindNames[static_cast<std::size_t>(begun.kind)],
              begun.link == nullptr ? EndpointId::kNone : begun.link->id, begun.size,
              begun.match.tag, begun.synchronous() ? ", synchronous" : "",
              begun.options.mode == SendMode::kConfirmed ? ", confirmed" : "");
  return begun;
}

// From now on a read of the buffer shows at the peer, and a write in the audit.
void Ledger::Retire(Operation& operation) {
  EXPECT_EQ(operation.ended, 0) << "G1: #" << operation.number << " completed twice";
  operation.ended = ++tick_;
  test::FillWithPoison(operation.buffer);
}

void Ledger::Dropped(Operation& operation) {
  world_.Note("n%d #%d is dropped", operation.owner, operation.number);
  operation.cancelled = true;
  Retire(operation);
}

void Ledger::Claimed(Operation& receive, const Envelope& envelope) {
  world_.Note("n%d #%d claims #%d", receive.owner, receive.number, envelope.immediate);
  receive.claimed = true;
  receive.size = envelope.length;
  receive.buffer = Poison(receive.size);
  Take(receive, envelope);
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
  EXPECT_TRUE(Admits(receive, message)) << "G3: it does not match";
  EXPECT_EQ(envelope.tag, message.match.tag & ~kActiveTag);
  EXPECT_EQ(envelope.length, message.notifies ? 0 : message.size);
  EXPECT_EQ(envelope.sender, message.link->worker);
  if (receive.link != nullptr) EXPECT_EQ(envelope.source, receive.link->id);
  if (message.kind == Kind::kPut) {
    EXPECT_TRUE(SameBytes(SlotOf(message), message.effect)) << "G1: a notice came before its data";
  }
  return &message;
}

void Ledger::CheckReceive(Operation& receive, const Completion& completion) {
  if (completion.envelope.source == EndpointId::kNone) {
    EXPECT_FALSE(completion.ok()) << "G1: it succeeded with no message";
    return;
  }
  const Operation* message = Take(receive, completion.envelope);
  if (message == nullptr || (!completion.ok() && completion.status.code() != Code::kTruncated))
    return;
  const std::size_t length = completion.envelope.length;
  EXPECT_EQ(completion.ok(), length <= receive.size) << "G1: truncation is an error";
  Buffer expected = Pattern(std::min(length, receive.size), message->number);
  expected.resize(receive.size, Poison(1)[0]);
  EXPECT_TRUE(SameBytes(receive.buffer, expected)) << "G1: of message #" << message->number;
}

void Ledger::CheckAccess(const Operation& access, const Completion& completion) {
  if (!completion.ok()) return;
  if (access.kind == Kind::kGet) {
    EXPECT_TRUE(SameBytes(access.buffer, OriginalOf(access))) << "G1";
    return;
  }
  EXPECT_TRUE(SameBytes(SlotOf(access), access.effect)) << "G1: it is not visible";
  if (access.kind != Kind::kAtomic) return;
  EXPECT_TRUE(SameBytes(std::as_bytes(std::span(&completion.fetched, 1)).first(access.size),
                        OriginalOf(access)))
      << "G1: what it fetched";
}

bool Ledger::MayFailWith(const Operation& operation, const Completion& completion) {
  const Code code = completion.status.code();
  if (operation.must_succeed) return false;
  if (code == Code::kCancelled && ExplainsCancel(operation)) return true;
  if (code == Code::kDeadline && world_.now() >= operation.deadline) return true;
  if (code == Code::kAborted && operation.shut_down) return true;
  const Operation* message = nullptr;
  if (operation.kind == Kind::kReceive) {
    const auto taken = std::ranges::find(operations_, &operation, &Operation::taker);
    if (taken != operations_.end()) message = &*taken;
  }
  if (code == Code::kTruncated) return message != nullptr || operation.synchronous();
  if (code == Code::kDeclined) return operation.kind == Kind::kSend;
  if (code == Code::kWithdrawn) return message != nullptr && message->interrupted(world_.now());
  if (operation.link == nullptr) {
    return message != nullptr && MayEndWith(operation.owner, message->owner, code);
  }
  const Link& link = *operation.link;
  if (code == Code::kRemoteAccess) {
    return operation.area != nullptr &&
           (operation.area->when_revoked || Between(link.owner, link.peer).disturbed);
  }
  if (code == Code::kInterrupted)
    return (operation.kind == Kind::kPut || operation.kind == Kind::kAtomic) &&
           (world_.scenario().Has("rc") || world_.scenario().Has("dc"));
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
    // It went on taking messages while it closed, and they die with it.
    if (operation.kind == Kind::kClose && !operation.link->has_handle) {
      Discarded(operation.owner, operation.link->peer);
    }
  }
  Retire(operation);
}

// Whether its receiver may have used it up without our seeing.
bool Ledger::MayBeGone(const Operation& message) {
  std::set<const Operation*> tried;
  return Between(message.link->peer, message.owner).last_discard > message.began ||
         BlameDroppedReceive(message, tried);
}

// Each can have taken one message. So one that is blamed already is free only if another will do.
bool Ledger::BlameDroppedReceive(const Operation& message, std::set<const Operation*>& tried) {
  for (Operation& receive : operations_) {
    if (receive.kind != Kind::kReceive || receive.outcome || receive.claimed ||
        receive.ended < message.began || !Admits(receive, message) ||
        !tried.insert(&receive).second) {
      continue;
    }
    if (receive.blamed_for == nullptr || BlameDroppedReceive(*receive.blamed_for, tried)) {
      receive.blamed_for = &message;
      return true;
    }
  }
  return false;
}

// What its sender was told, against what its receiver saw.
void Ledger::AuditOutcome(const Operation& message) {
  const Operation* taker = message.taker;
  const bool received = taker != nullptr && Succeeded(*taker);
  EXPECT_FALSE(received && NotDelivered(message)) << "G1: it was said not to be delivered";
  if (Succeeded(message) && message.synchronous() && taker != nullptr && taker->outcome) {
    EXPECT_TRUE(received) << "G1: a synchronous send succeeded, but not its receive";
  }
  if (FailedWith(message, Code::kDeclined)) {
    EXPECT_TRUE(taker == nullptr ? MayBeGone(message) : taker->interrupted(world_.now()))
        << "G1: nobody declined it";
  }
}

bool Ledger::Confirms(const Operation& later, const Operation& message) {
  // A notice may lie behind a later offer, and so behind the gap that a failure leaves.
  const bool cut_off = message.notifies && Between(message.owner, message.link->peer).disturbed;
  return Succeeded(later) &&
         (later.kind == Kind::kClose || (later.kind == Kind::kFlush && !cut_off));
}

// Even a send that fails leaves no gap, unless one side has taken it out of the order.
bool Ledger::MustPrecede(const Operation& message, const Operation& receive) {
  return Succeeded(message) ||
         (!message.interrupted(world_.now()) && !FailedWith(message, Code::kDeclined) &&
          receive.ended <= Between(message.owner, message.link->peer).closing.value_or(tick_));
}

void Ledger::AuditOrder(const Operation& message, std::span<Operation* const> later_ones) {
  const bool refused = message.kind == Kind::kSend && FailedWith(message, Code::kPeerClosed) &&
                       NotDelivered(message);
  bool owed = Succeeded(message) && message.synchronous();
  for (const Operation* later : later_ones) {
    if (Confirms(*later, message)) {
      EXPECT_FALSE(refused) << "G4: it was refused, and #" << later->number << " confirms it";
      owed = owed || Succeeded(message) || message.dropped_pending;
    }
    // A notice takes its place in the order only once the data is there.
    if (message.notifies || later->taker == nullptr || !Admits(*later->taker, message)) continue;
    owed = owed || MustPrecede(message, *later->taker);
    EXPECT_FALSE(message.taker != nullptr && message.taker->began > later->taker->began)
        << "G3: #" << later->number << " overtook it";
  }
  if (owed && message.taker == nullptr) {
    EXPECT_TRUE(MayBeGone(message)) << "G3, G4: it was confirmed or passed, but never came";
  }
}

void Ledger::AuditSlot(const Operation& access) {
  SCOPED_TRACE(absl::StrFormat("access #%d", access.number));
  const Bytes slot = SlotOf(access);
  const Bytes original = OriginalOf(access);
  if (NotDelivered(access)) EXPECT_TRUE(SameBytes(slot, original)) << "G1: it had an effect";
  if (Succeeded(access)) EXPECT_TRUE(SameBytes(slot, access.effect)) << "G1: it was undone";
  if (access.outcome && (NotDelivered(access) || Succeeded(access))) return;
  for (std::size_t i = 0; i < slot.size(); ++i) {
    ASSERT_TRUE(slot[i] == original[i] || slot[i] == access.effect[i])
        << "G2: byte " << i << " was read after the completion";
  }
}

void Ledger::AuditMessages() {
  for (const Link& link : links_) {
    for (std::span rest(link.operations); !rest.empty(); rest = rest.subspan(1)) {
      const Operation& message = *rest.front();
      if (message.area != nullptr && message.dropped_pending && !message.notifies) {
        for (const Operation* later : rest) {
          EXPECT_FALSE(Confirms(*later, message))
              << "G4: #" << later->number << " confirms the dropped #" << message.number;
        }
      }
      if (!message.is_message()) continue;
      SCOPED_TRACE(absl::StrFormat("message #%d", message.number));
      AuditOutcome(message);
      AuditOrder(message, rest.subspan(1));
    }
  }
}

void Ledger::AuditMemory() {
  for (const Operation& operation : operations_) {
    EXPECT_NE(operation.ended, 0) << "G1: #" << operation.number << " never completed";
    EXPECT_TRUE(SameBytes(operation.buffer, Poison(operation.size)))
        << "G2: the buffer of #" << operation.number << " was written after its completion";
    if (operation.kind == Kind::kPut || operation.kind == Kind::kAtomic) AuditSlot(operation);
  }
  for (const Area& area : areas_) {
    const Bytes last(area.when_revoked.value());
    EXPECT_TRUE(SameBytes(area.memory, Poison(last.size()))) << "G9: a revoked region was written";
    EXPECT_TRUE(SameBytes(last.first(area.readable), Bytes(area.original).first(area.readable)));
    EXPECT_TRUE(
        SameBytes(last.subspan(area.next_slot), Bytes(area.original).subspan(area.next_slot)));
  }
}

}  // namespace towline::simulation
