#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "provider/completion_queue.h"
#include "towline/request.h"

namespace towline::provider {

// What a completion needs to know of its call.
struct Ticket {
  void* context = nullptr;
  std::uint64_t flags = 0;  // The direction, the kind, and FI_COMPLETION if success is reported.
  std::size_t length = 0;   // Of its buffers.
  void* buffer = nullptr;   // Of a message's part in a buffer of FI_MULTI_RECV.
  // Of what is transmitted.
  WorkerId peer = WorkerId::kNone;
  EndpointId endpoint = EndpointId::kNone;
  Tag tag = 0;
};

// Lets an operation run to its end, which is of no interest.
inline void Detach(Request request) {
  if (!request.done()) request.OnComplete([](const Completion&) {});
}

// An endpoint's pending operations. Their records are used again, and they are indexed by context
// only once something is cancelled, so that the usual operation allocates nothing.
class Operations {
 public:
  struct Operation;
  using Handle = std::list<Operation>::iterator;

  struct Operation {
    Ticket ticket;
    Request request;         // Of a read, write or atomic, the receive of its reply.
    Request access_request;  // Only of those.
    std::vector<std::byte> injected;
    std::optional<CompletionQueue::Reservation> room;
    std::optional<std::multimap<void*, Handle>::iterator> in_index;
  };

  // The record that the next Add will use, which then needs no memory.
  Operation& Next() { return spare_.empty() ? spare_.emplace_back() : spare_.front(); }
  Handle Add(const Ticket& ticket, Request request, CompletionQueue& queue);
  void Remove(Handle operation);

  // Whether an inject with the same destination and tag is pending.
  bool HasInjectLike(const Ticket& ticket) const;

  // Cancels one operation with that context, if nothing is lost by it.
  void TryCancel(void* context);
  // All that use the application's buffers.
  void CancelAll();

 private:
  void IndexFresh();

  std::list<Operation> spare_;
  std::list<Operation> fresh_;
  std::list<Operation> indexed_;
  std::multimap<void*, Handle> index_;
};

}  // namespace towline::provider
