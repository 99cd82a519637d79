#pragma once

#include <array>
#include <bit>

#include "provider/completion_queue.h"
#include "provider/counter.h"
#include "provider/operations.h"
#include "provider/peers.h"

namespace towline::provider {

// Where an endpoint's completions go. Each may be null.
struct Bindings {
  // Six flags in a row, each of which may have a counter.
  static constexpr std::uint64_t kCounted =
      FI_READ | FI_WRITE | FI_RECV | FI_SEND | FI_REMOTE_READ | FI_REMOTE_WRITE;
  static constexpr std::size_t kCounters = 6;
  static_assert(kCounted == FI_READ * ((1 << kCounters) - 1));

  static std::size_t CounterIndex(std::uint64_t flags) {
    return static_cast<std::size_t>(std::countr_zero((flags & kCounted) / FI_READ));
  }

  CompletionQueue* transmits = nullptr;
  CompletionQueue* receives = nullptr;
  std::array<Counter*, kCounters> counters{};
};

// Follows an endpoint's operations, and tells its queues and counters how they end.
class Completions {
 public:
  Completions(Peers& peers, std::uint64_t capabilities, const Bindings& bindings)
      : peers_(peers), reports_sources_((capabilities & FI_SOURCE) != 0), bindings_(bindings) {}

  Operations& operations() { return operations_; }
  // Null if it has none for an operation with those flags.
  CompletionQueue* QueueFor(std::uint64_t flags) const {
    return (flags & (FI_SEND | FI_READ | FI_WRITE)) != 0 ? bindings_.transmits : bindings_.receives;
  }

  // Gets the memory for one operation, and returns the record that it will have. No Progress may
  // come between this and its Track, Add or Report.
  Operations::Operation& Prepare(std::uint64_t flags) {
    QueueFor(flags)->MakeRoom();
    return operations_.Next();
  }
  void Track(Request request, const Ticket& ticket);
  // Returns whether it is pending.
  bool TrackSend(Request request, const Ticket& ticket, Peer& peer);
  // For a caller with a callback of its own, which ends with Finish.
  Operations::Handle Add(Request request, const Ticket& ticket) {
    return operations_.Add(ticket, std::move(request), *QueueFor(ticket.flags));
  }
  void Finish(Operations::Handle operation, const Completion& done);
  void Report(const Ticket& ticket, const Completion& done);
  // Of a peer's access. It goes to the queue only with FI_REMOTE_CQ_DATA, and may then throw.
  void ReportRemote(std::uint64_t flags, std::size_t length, const Envelope& request);

  // Gives the application's buffers back. Nothing is reported from then on.
  void Abandon();

 private:
  void Follow(Request request, const Ticket& ticket);
  void Count(std::uint64_t flags, bool succeeded, std::size_t bytes);
  void ReportTransmit(const Ticket& ticket, const Completion& done);
  void ReportReceive(const Ticket& ticket, const Completion& done);
  fi_addr_t SourceOf(const Envelope& envelope) const {
    return reports_sources_ ? peers_.IndexOf(envelope.sender) : FI_ADDR_NOTAVAIL;
  }

  Peers& peers_;
  const bool reports_sources_;
  Bindings bindings_;
  Operations operations_;
};

}  // namespace towline::provider
