// The checker. It is told what the application does and sees, knows nothing of the library's
// inside, and fails the test where a guarantee is broken.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "simulation/world.h"
#include "support/buffers.h"

namespace towline::simulation {

using test::Buffer;
// Counts the ledger's events, and so orders them.
using Tick = std::uint64_t;

struct Operation;

// One endpoint.
struct Link {
  Node owner = 0;
  Node peer = 0;
  WorkerId worker = WorkerId::kNone;  // The owner's.
  EndpointId id{};
  std::vector<Operation*> operations{};
  std::optional<Status> end{};
  bool has_handle = true;
};

// One region. Its first part is only read, and the rest is written once, a slot for each operation.
struct Area {
  Node owner = 0;
  RemoteKey key;
  MutableBytes memory;
  Buffer original;
  std::size_t readable = 0;
  std::size_t next_slot = 0;
  std::optional<Buffer> when_revoked{};
};

struct Operation {
  enum class Kind : std::uint8_t { kSend, kReceive, kPut, kGet, kAtomic, kFlush, kClose };

  bool is_message() const { return kind == Kind::kSend || notifies; }
  bool confirms() const { return kind == Kind::kFlush || kind == Kind::kClose; }
  bool synchronous() const { return options.mode == SendMode::kSynchronous; }
  bool interrupted(Duration now) const { return cancelled || now >= deadline; }

  Kind kind{};
  Node owner = 0;
  Link* link = nullptr;  // Null for a receive from anybody, or of a Message.
  std::size_t size = 0;
  // A message's, or a receive's filter. Active messages have a tag that no filter admits.
  TagMatch match = kAnyTag;
  SendOptions options{};
  bool notifies = false;
  // One-sided.
  Area* area = nullptr;
  std::size_t offset = 0;
  Buffer effect{};  // What it makes of its slot.

  bool cancelled = false;
  bool dropped_pending = false;
  Duration deadline = kForever;
  bool must_succeed = false;
  bool shut_down = false;  // Its worker is.

  // The rest is the ledger's. A message's immediate is its number.
  std::uint32_t number = 0;
  Buffer buffer{};
  Tick began = 0;
  Tick ended = 0;
  std::optional<Completion> outcome{};  // Never, if its request was dropped.
  const Operation* taker = nullptr;
  bool claimed = false;
  const Operation* blamed_for = nullptr;  // The message that a dropped receive may have taken.
};

inline constexpr Tag kActiveTag = Tag{1} << 40;
inline constexpr Tag kTagBits = (kActiveTag << 1) - 1;

class Ledger {
 public:
  explicit Ledger(World& world);

  Link& Open(Link link) { return links_.emplace_back(std::move(link)); }
  void Ended(Link& link, const Status& status);
  // Fills `memory`.
  Area& Expose(Node owner, MutableBytes memory);
  static void Revoked(Area& area);

  // Gives it its number and its buffer.
  Operation& Begin(Operation operation);
  // `receive` now stands for a Message that the application holds, and gets a buffer to fit.
  void Claimed(Operation& receive, const Envelope& envelope);
  void Completed(Operation& operation, const Completion& completion);
  // Its outcome will never be known, and its buffer is free.
  void Dropped(Operation& operation);

  // These excuse what would otherwise be a violation. Endpoints between the two may now end
  // cleanly,
  void Closing(Node one, Node other);
  // or fail,
  void Disturbed(Node one, Node other);
  // or be rejected,
  void Rejected(Node caller, Node listener);
  // and `receiver` may have thrown away what it held.
  void Discarded(Node receiver, Node sender);

  // Once every message that could be received has been, and so before the processes exit.
  void AuditMessages();
  // Once no worker is left.
  void AuditMemory();

  const std::deque<Operation>& operations() const { return operations_; }
  Tick tick() const { return tick_; }

 private:
  struct Relation {
    std::optional<Tick> closing;  // Since.
    bool disturbed = false;
    bool rejected = false;
    Tick last_discard = 0;
  };

  Relation& Between(Node from, Node to) { return relations_[(from * world_.nodes()) + to]; }
  void Retire(Operation& operation);
  Operation* Take(Operation& receive, const Envelope& envelope);
  void CheckReceive(Operation& receive, const Completion& completion);
  static void CheckAccess(const Operation& access, const Completion& completion);
  bool MayEndWith(Node one, Node other, Code code);
  bool MayFailWith(const Operation& operation, const Completion& completion);
  bool MayBeGone(const Operation& message);
  bool BlameDroppedReceive(const Operation& message, std::set<const Operation*>& tried);
  bool Confirms(const Operation& later, const Operation& message);
  bool MustPrecede(const Operation& message, const Operation& receive);
  void AuditOutcome(const Operation& message);
  void AuditOrder(const Operation& message, std::span<Operation* const> later_ones);
  static void AuditSlot(const Operation& access);

  World& world_;
  Tick tick_ = 0;
  std::deque<Operation> operations_;
  std::deque<Link> links_;
  std::deque<Area> areas_;
  std::vector<Relation> relations_;
};

}  // namespace towline::simulation
